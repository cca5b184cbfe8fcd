"""Add to a diagnosis what the flight recording and the replay say: the launch, its tensors, and the bad value."""

from collections.abc import Sequence
from dataclasses import replace

from gpudoctor.diagnose import memory
from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.frames import own_frame, own_frames, place
from gpudoctor.evidence.code import Kernel, Stack
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder.data import MOST_LAUNCHES, LaunchMatch, RecordedLaunch, Unrecorded
from gpudoctor.evidence.replay import Replay
from gpudoctor.evidence.run import Attempt

_UNRECORDED: dict[Unrecorded, str] = {
    "no-driver": "gpudoctor's own environment has no NVIDIA driver",
    "old-driver": "that needs a driver for CUDA 12.4 or later",
    "no-compiler": "the recorder could not be compiled. Install gcc or clang, or name a C compiler in CC",
    "platform": "the recorder needs glibc on x86-64 or Arm",
    "unusable-cache": "no library can be loaded from gpudoctor's cache. Set XDG_CACHE_HOME to another folder",
    "sanitizer": "the recorder stands aside for compute-sanitizer",
    "bypassed": (
        "the program did not load the driver through the recorder. "
        "If it sets LD_LIBRARY_PATH, put $LD_LIBRARY_PATH first there"
    ),
}
# With no dump, all that speaks for a launch is that no other was left unfinished, or was given the tensor.
_WITHOUT_DUMP = ("unfinished", "given")
# With a value proved bad, the others are explained by it, and would mislead.
_CAUSES_BESIDE_A_BAD_VALUE = ("failed-assertion",)


def guilty_launch(process: Process) -> RecordedLaunch | None:
    """The one launch that the recording leaves, if it leaves one."""
    match = process.recorded
    return match.launches[0] if match and len(match.launches) == 1 and not match.left_out else None


def completed_dump(dump: Dump, process: Process, replay: Replay | None) -> Dump:
    """A kernel that had ended gets its grid and arguments back, and the access its exact address and thread."""
    kernel, launch = dump.kernel, process.recorded.common if process.recorded else None
    if kernel is not None and launch is not None and launch.kernel.full_name == kernel.full_name:
        names = {each.position: each.name for each in (*kernel.arguments, *launch.kernel.arguments) if each.name}
        arguments = (
            replace(each, name=names.get(each.position)) for each in kernel.arguments or launch.kernel.arguments
        )
        kernel = replace(kernel, arguments=tuple(arguments))
        if kernel.grid is None:
            kernel = replace(kernel, grid=launch.kernel.grid, block_size=launch.kernel.block_size)
            dump = replace(dump, gaps=tuple(gap for gap in dump.gaps if "grid and arguments are gone" not in gap))
    finding = replay.finding if replay and replay.reproduced and replay.pid == process.pid else None
    if kernel is None or finding is None or finding.kernel is None or finding.access is None or dump.access is None:
        return replace(dump, kernel=kernel)
    is_elsewhere = (
        dump.access.kind not in (None, finding.access.kind) or dump.access.misaligned != finding.access.misaligned
    )
    if is_elsewhere and not kernel.inferred:  # the kernel has more than one bad access
        return replace(dump, kernel=kernel)
    kernel = replace(kernel, block=finding.kernel.block, thread=finding.kernel.thread)
    return replace(dump, kernel=kernel, access=finding.access, addresses=finding.addresses)


def with_recorded_launch(diagnosis: Diagnosis, process: Process) -> Diagnosis:
    match = process.recorded
    if match is None:
        return diagnosis
    if match.stacks_lost and not any(each.stack for each in match.launches):
        note = (
            "The recording has no Python stacks: this build of Python's frames cannot be read, or they were too many."
        )
        diagnosis = replace(diagnosis, notes=(*diagnosis.notes, note))
    if not match.launches:
        note = "The guilty launch is not in the recording: the ring had moved on, or it got past the recorder."
        return replace(diagnosis, notes=(*diagnosis.notes, note)) if diagnosis.kernel else diagnosis
    if (common := match.common) is not None:
        miss = diagnosis.miss and replace(
            diagnosis.miss, tensor=memory.with_name(diagnosis.miss.tensor, common.variables)
        )
        diagnosis = replace(
            diagnosis, tensors=memory.named(diagnosis.tensors, diagnosis.kernel, common.variables), miss=miss
        )
    if (launch := guilty_launch(process)) is None:
        if not diagnosis.launched_at and (shared := _common_stack(match)):
            diagnosis = replace(diagnosis, launched_at=shared, launch_inferred=match.basis == "assertion")
        return replace(diagnosis, candidates=match)
    inferred = match.basis in _WITHOUT_DUMP
    return replace(
        diagnosis,
        kernel=diagnosis.kernel or _as_inferred(launch.kernel),
        launched_at=launch.stack or (launch.replay.stack if launch.replay else ()),
        launch_inferred=inferred and diagnosis.kernel is None,
        module=launch.module,
        graph_replay=launch.replay,
        autograd_node=launch.node,
        generated_from=launch.generated_from,
    )


def with_site(diagnosis: Diagnosis, sites: Sequence[RecordedLaunch]) -> Diagnosis:
    """racecheck names a kernel and no launch, and the recorder cannot run beside it. `sites` are from a plain run."""
    if diagnosis.launched_at or diagnosis.kernel is None or not diagnosis.findings:
        return diagnosis
    name = diagnosis.kernel.name.rpartition("::")[2]  # the sanitizer may leave the namespace out
    paths = {own_frames(each.stack): each for each in sites if each.kernel.name.rpartition("::")[2] == name}
    if not any(paths):
        return diagnosis
    if len(paths) == 1:
        return replace(diagnosis, launched_at=next(iter(paths)), launch_inferred=True)
    launches = tuple(paths.values())
    shared = _common_stack(LaunchMatch("kernel", launches))
    match = LaunchMatch("kernel", launches[:MOST_LAUNCHES], len(launches[MOST_LAUNCHES:]))
    return replace(diagnosis, candidates=match, launched_at=shared, launch_inferred=bool(shared))


def with_replay(diagnosis: Diagnosis, replay: Replay | None) -> Diagnosis:
    if replay is None or replay.pid != diagnosis.pid:
        return diagnosis
    diagnosis = replace(diagnosis, replay=replay)
    bad = next((each for each in replay.bad_values if each.confirmed), None)
    if bad is None:
        return diagnosis
    access, miss = diagnosis.access, diagnosis.miss
    target = next((each for each in diagnosis.tensors if each.pointer == bad.target_pointer), None)
    if target is not None and access is not None and access.address is not None:
        miss = memory.miss_of(target, access.address, access.address + (access.size or 1), target.is_inferred)
    causes = tuple(each for each in diagnosis.causes if each.kind in _CAUSES_BESIDE_A_BAD_VALUE)
    return replace(diagnosis, miss=miss, causes=causes)


def with_reason_if_unrecorded(diagnosis: Diagnosis, attempt: Attempt, process: Process) -> Diagnosis:
    if process.recorded is not None or not attempt.settings.record or diagnosis.launched_at:
        return diagnosis
    note = f"Launches were not recorded: {_UNRECORDED[attempt.unrecorded or 'bypassed']}."
    return replace(diagnosis, notes=(*diagnosis.notes, note))


def _as_inferred(kernel: Kernel) -> Kernel | None:
    return replace(kernel, inferred=True) if kernel.full_name else None


def _common_stack(match: LaunchMatch) -> Stack:
    """The user's line that all the candidates share, where something names their kernel."""
    stacks = [each.stack for each in match.launches]
    if match.basis in _WITHOUT_DUMP or match.left_out or len({place(own_frame(stack)) for stack in stacks}) != 1:
        return ()
    frame = own_frame(stacks[0])
    return (frame,) if frame else ()
