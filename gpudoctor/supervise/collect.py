"""Gather what an attempt's processes left behind into plain evidence."""

import logging
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpudoctor.errors import ignoring
from gpudoctor.evidence.allocations import read_guard_summary
from gpudoctor.evidence.faults import SanitizerFinding, SanitizerReport
from gpudoctor.evidence.probe_evidence import with_dump, with_probe_events, with_unprobed, worth_keeping
from gpudoctor.evidence.probe_files import ProbeFiles, read_probe_folder
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder.header import faulted_processes
from gpudoctor.evidence.run import Attempt
from gpudoctor.evidence.source_text import with_text
from gpudoctor.probe import protocol
from gpudoctor.supervise.monitor.monitor import Monitor
from gpudoctor.system.toolkit import find_tool

log = logging.getLogger(__name__)


def with_evidence(
    attempt: Attempt,
    monitor: Monitor,
    probe_folder: Path,
    local_folder: Path,
    dumps: Mapping[int, Path],
    cut_off: float | None,
    report: SanitizerReport | None,
    recorder_folder: Path | None = None,
) -> Attempt:
    """For an attempt that has just ended. What happened after `cut_off` was the supervisor's doing."""
    vitals = monitor.vitals
    faulted = faulted_processes(recorder_folder) if recorder_folder and cut_off is None else set()
    guarded = {int(path.stem) for path in local_folder.glob(f"*.{protocol.GUARD_TABLE_SUFFIX}") if path.stem.isdigit()}
    unprobed = {*dumps, *vitals.unprobed, *faulted, *guarded}
    probes = with_unprobed(read_probe_folder(probe_folder, cut_off), probe_folder, unprobed)
    gpu_users = {*vitals.gpu_users, *vitals.unprobed, *dumps, *guarded}
    findings, libraries = report.findings if report else (), vitals.libraries
    printed = attempt.log.events if attempt.log else ()
    asserting = {each.kernel.name if each.kernel else "" for each in printed if each.assertion}
    processes = [
        replace(
            read_process(
                files,
                dumps.get(files.pid),
                libraries.get(files.pid, ()),
                findings,
                local_folder,
                recorder_folder,
                asserting,
            ),
            stack_at_dump=monitor.stacks_at_dump.get(files.pid, ()) if files.pid in dumps else (),
            used_gpu=files.pid in gpu_users or bool(files.of(protocol.Closing)),
        )
        for files in probes
    ]
    ends = vitals.exits.close()
    if cut_off is None and attempt.status == 0:  # any other status speaks for itself
        processes = [_with_end(each, ends[each.pid]) if each.pid in ends else each for each in processes]
    if cut_off is not None:  # the dump that names a stuck kernel ends its context
        processes = [replace(each, recorded_error=None) for each in processes]
    if recorder_folder and attempt.settings.looks_for_races and attempt.status == 0:
        processes = [_with_healthy_recording(each, recorder_folder) for each in processes]
    stall = attempt.stall
    if stall is not None:
        stall = replace(stall, processes=tuple(replace(each, host=socket.gethostname()) for each in stall.processes))
    attempt = replace(
        attempt,
        sanitizer=report,
        stall=stall,
        processes=worth_keeping(processes, vitals.last_seen),
        unprobed=vitals.saw_unprobed or not processes or not all(process.probed for process in processes),
        monitoring=monitor.summary(),
    )
    return with_probe_events(attempt, probes, used_gpu=bool(attempt.samples or guarded))


def read_process(
    files: ProbeFiles,
    dump_file: Path | None,
    libraries: Sequence[Path],
    findings: Sequence[SanitizerFinding] = (),
    local_folder: Path | None = None,
    recorder_folder: Path | None = None,
    asserting: Collection[str] = (),
) -> Process:
    process = replace(files.process(), host=socket.gethostname(), trace=files.trace())
    if local_folder is not None:
        process = _with_guard_summary(process, local_folder)
    if dump_file is not None:
        with ignoring(log, f"make {dump_file} private", OSError):
            dump_file.chmod(0o600)
    nvdisasm = find_tool("nvdisasm") if dump_file else None
    return with_dump(process, files, dump_file, nvdisasm, libraries, findings, local_folder, recorder_folder, asserting)


def _with_end(process: Process, seen: Process) -> Process:
    """What a probe would have recorded of its start and its end."""
    fields = ("name", "command_hash", "ancestors", "started_at", "ended_at", "finished", "exit_status", "crash")
    return process if process.probed else replace(process, **{name: getattr(seen, name) for name in fields})


def _with_healthy_recording(process: Process, recorder_folder: Path) -> Process:
    from gpudoctor.evidence.recorder.files import read_recording
    from gpudoctor.evidence.recorder.races import silent_races
    from gpudoctor.evidence.recorder.read import launch_sites

    recording = None if process.recorded else read_recording(recorder_folder, process.pid)
    if recording is None:
        return process
    return replace(process, stream_races=silent_races(recording), sites=launch_sites(recording))


def _with_guard_summary(process: Process, local_folder: Path) -> Process:
    """Importing torch guards nothing: a program may then get all its memory from the GPU in some other way."""
    summary = read_guard_summary(local_folder, process.pid)
    if summary is None:
        return replace(process, guarded=process.guarded and not process.closings)
    return replace(process, guarded=summary.paged > 0, guard_obstacles=summary.obstacles, guard_summary=summary)


def with_source_text(report: SanitizerReport) -> SanitizerReport:
    """The sanitizer gives files and lines. Their text is read now, for the run may be judged on another machine."""

    def completed(finding: SanitizerFinding) -> SanitizerFinding:
        kernel = finding.kernel
        if kernel and kernel.source:
            kernel = replace(kernel, source=with_text(kernel.source))
        return replace(finding, kernel=kernel, launch_stack=tuple(map(with_text, finding.launch_stack)))

    return replace(report, findings=tuple(map(completed, report.findings)))


def out_of_memory_kills() -> int | None:
    """How many processes the kernel has killed for memory: in this control group if it has one, or on the machine."""
    files = [Path("/sys/fs/cgroup/memory/memory.oom_control"), Path("/proc/vmstat")]
    with ignoring(log, "find this process's control group", OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                files.insert(0, Path(f"/sys/fs/cgroup{line[3:]}/memory.events"))
    for file in files:
        with ignoring(log, f"read {file}", OSError, ValueError):
            for line in file.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return None
