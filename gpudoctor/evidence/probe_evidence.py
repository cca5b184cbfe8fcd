"""Fill in an attempt from its probe's files and its core dumps, whether it has just ended or was killed long ago."""

import logging
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from gpudoctor.errors import DoctorError, ignoring
from gpudoctor.evidence.allocations import LOWEST_POINTER, relevant
from gpudoctor.evidence.code import Access, Kernel, Variable
from gpudoctor.evidence.faults import SanitizerFinding
from gpudoctor.evidence.probe_files import ProbeFiles, read_probe_folder
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder.header import read_header
from gpudoctor.evidence.run import Attempt, Backend
from gpudoctor.probe import protocol

log = logging.getLogger(__name__)


def with_probe_evidence(
    attempt: Attempt,
    probe_folder: Path,
    dumps: Mapping[int, Path],
    nvdisasm: Path | None = None,
    host: str | None = None,
) -> Attempt:
    """For an attempt that was cut short, perhaps on another machine. `dumps` are its core dumps by pid."""
    probes = with_unprobed(read_probe_folder(probe_folder), probe_folder, dumps.keys())
    processes = [
        with_dump(replace(files.process(with_source=False), host=host), files, dumps.get(files.pid), nvdisasm)
        for files in probes
    ]
    unprobed = attempt.unprobed or not any(process.probed for process in processes)
    attempt = replace(attempt, processes=worth_keeping(processes, {}), unprobed=unprobed)
    return with_probe_events(attempt, probes, used_gpu=bool(attempt.samples))


def with_unprobed(probes: Sequence[ProbeFiles], folder: Path, pids: Set[int]) -> list[ProbeFiles]:
    """Adds empty records for those of `pids` that have none."""
    return [*probes, *(ProbeFiles(folder, pid, {}) for pid in sorted(pids - {files.pid for files in probes}))]


def with_dump(
    process: Process,
    files: ProbeFiles,
    dump_file: Path | None,
    nvdisasm: Path | None,
    libraries: Sequence[Path] = (),
    findings: Sequence[SanitizerFinding] = (),
    local_folder: Path | None = None,
    recorder_folder: Path | None = None,
    asserting: Collection[str] = (),
) -> Process:
    """Adds the dump, the recorded launch, and the allocations that bear on those or on the sanitizer's findings."""
    addresses = [value for finding in findings for value in _addresses(finding.kernel, finding.access)]
    if findings and local_folder:
        process = replace(process, variables=_variables_at(findings, local_folder, process.pid))
    if dump_file is not None:
        from gpudoctor.evidence.coredump.reader import read_dump  # too slow an import for a healthy run

        with ignoring(log, f"read {dump_file}", OSError, DoctorError):
            dump = read_dump(dump_file, nvdisasm, libraries)
            process = replace(process, dump=dump, dumped_at=dump_file.stat().st_mtime)
            addresses += [*_addresses(dump.kernel, dump.access), *dump.addresses[:1], *dump.addresses[-1:]]
    header = read_header(recorder_folder, process.pid) if recorder_folder else None
    if recorder_folder and header and (header.error or process.dump):
        from gpudoctor.evidence.recorder.read import with_recording

        return with_recording(process, recorder_folder, files.allocations(local_folder), addresses, asserting)
    if recorder_folder and header and process.guard_summary and process.guard_summary.stray_writes:
        from gpudoctor.evidence.recorder.read import stray_suspects

        return replace(process, recorded=stray_suspects(recorder_folder, process.pid, process.guard_summary))
    if not addresses:
        return process
    # torch's blocks are read after the error, and with no recording nothing says that they are the launch's.
    known = [replace(each, inferred=not process.guarded) for each in files.allocations(local_folder)]
    return replace(process, allocations=relevant(known, addresses))


def with_probe_events(attempt: Attempt, probes: Sequence[ProbeFiles], used_gpu: bool) -> Attempt:
    """Adds what the events say of the attempt as a whole."""
    backend: Backend | None = None
    if any(files.of(protocol.Interpreted) for files in probes):
        backend = "cpu"
    elif used_gpu or any(files.of(protocol.Closing) for files in probes) or any(p.dump for p in attempt.processes):
        backend = "cuda"
    notes = [note.text for files in probes for note in files.of(protocol.Note)]
    return replace(
        attempt,
        backend=backend,
        uses_tma=any(any(each.by_kernel.values()) for files in probes for each in files.of(protocol.BulkCopies)),
        skipped=next((each.reason for files in probes for each in files.of(protocol.Skipped)), None),
        unable=next((each.reason for files in probes for each in files.of(protocol.Unable)), None),
        wrong_result=next((each.message for files in probes for each in files.of(protocol.WrongResult)), None),
        notes=tuple(dict.fromkeys((*attempt.notes, *notes, *_losses(probes)))),
    )


def worth_keeping(processes: Sequence[Process], last_seen: Mapping[int, float]) -> tuple[Process, ...]:
    """Leaves out helpers with nothing to tell. `last_seen` has the times of the ranks and the users of a GPU."""
    launchers = {above.pid for each in processes if each.rank is not None for above in each.ancestors or ()}
    return tuple(
        replace(
            process,
            ended_at=process.ended_at or last_seen.get(process.pid),
            # A scheduler may give a whole node a rank, which the launcher there inherits.
            rank=None if process.pid in launchers and process.world_size is None else process.rank,
        )
        for index, process in enumerate(processes)
        if index == 0 or process.pid in last_seen or is_worth_keeping(process)
    )


def is_worth_keeping(process: Process) -> bool:
    """A program that no Python of the job started is kept even if all went well: it may be a shell's second try."""
    is_top_level = process.ancestors is not None and not any(above.probed for above in process.ancestors)
    failures = (
        process.cuda_errors,
        process.uncaught,
        process.crash,
        process.dump,
        process.interpreted_fault,
        process.recorded_error,
        process.memory,
        process.guard_summary,
        process.stream_races,
    )
    facts = (process.used_gpu, process.guarded, process.closings, process.found_no_gpu, process.rank is not None)
    return is_top_level or any(failures) or any(facts)


def _losses(probes: Sequence[ProbeFiles]) -> list[str]:
    notes = []
    if damaged := [files for files in probes if files.unreadable]:
        count, pids = sum(len(files.unreadable) for files in damaged), ", ".join(str(f.pid) for f in damaged[:5])
        notes.append(f"{count} of the probe's records could not be read (process {pids}), so evidence may be missing.")
    if probes and (discarded := probes[0].folder / protocol.DISCARDED_FILE).is_file():
        with ignoring(log, f"read {discarded}", OSError, ValueError):
            notes.append(f"{int(discarded.read_text())} more processes failed. Only the first and the last are kept.")
    return notes


def _variables_at(findings: Sequence[SanitizerFinding], folder: Path, pid: int) -> tuple[Variable, ...]:
    """They were read later than the access, when the memory may have changed hands. The widest view comes first."""
    from gpudoctor.evidence.recorder.program import read_program

    places = {(each.nearest or each.access or Access()).address for each in findings}
    held = sorted((each.variable for each in read_program(folder, pid).tensors), key=lambda each: -each.size)
    found = (
        next((each for each in held if 0 <= place - each.storage_address < each.storage_size), None)
        for place in sorted(filter(None, places))
    )
    return tuple(replace(each, pointer=each.storage_address, inferred=True) for each in dict.fromkeys(found) if each)


def _addresses(kernel: Kernel | None, access: Access | None) -> list[int]:
    values = [argument.value for argument in kernel.arguments] if kernel else []
    if access is not None and access.address is not None:
        values.append(access.address)
    return [value for value in values if value >= LOWEST_POINTER]
