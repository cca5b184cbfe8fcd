"""Turn a recording into what a saved run keeps: the launches that may be guilty, and the memory they were given."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from gpudoctor.evidence.allocations import LOWEST_POINTER, relevant
from gpudoctor.evidence.code import Allocation, Kernel, SourceLine, Stack
from gpudoctor.evidence.demangle import demangle, short_name
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.guard_summary import GuardSummary
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder import origins
from gpudoctor.evidence.recorder.data import MOST_LAUNCHES, Basis, GraphReplay, LaunchMatch, RecordedLaunch
from gpudoctor.evidence.recorder.files import (
    IN_BACKWARD,
    REFUSED,
    Kind,
    MemorySource,
    Record,
    Recording,
    Shape,
    read_recording,
)
from gpudoctor.evidence.recorder.matching import Candidate, between, find_candidates
from gpudoctor.evidence.recorder.program import Program, TritonKernel, read_program
from gpudoctor.evidence.recorder.races import races_of_launch
from gpudoctor.evidence.recorder.variables import LaterUse, name_pointers, pointers_of
from gpudoctor.evidence.sanitizer.library_kernels import is_library_kernel, is_library_symbol
from gpudoctor.evidence.source_text import with_text

_MOST_SITES = 64  # each has a whole stack, and all are saved with the run
_TAIL_BYTES = 512 << 10  # some 4,000 calls
_LIBRARY_FRAMES = ("/site-packages/", "/dist-packages/")


def with_recording(
    process: Process,
    folder: Path,
    known: Sequence[Allocation],
    addresses: Sequence[int],
    asserting: Collection[str] = (),
) -> Process:
    """`known` is the guard allocator's table or torch's blocks, and `addresses` are those that the dump has."""
    recording, program = read_recording(folder, process.pid), read_program(folder, process.pid)
    if recording is None:
        return process
    basis, candidates = find_candidates(recording, process.dump, asserting)
    match = describe_candidates(recording, basis, candidates, program)
    launches = [match.common] if match.common else []
    if not process.guarded:
        # A variable's storage comes first: it is certain more often than the block of the same size behind it.
        storages = [
            Allocation(each.storage_address, each.storage_size, element_size=each.element_size, inferred=each.inferred)
            for launch in launches
            for each in launch.variables
        ]
        known = [*storages, *_allocations_at_launch(recording, candidates, program, known)]
    else:
        known = _as_at_launch(recording, candidates, known)
    pointers = [each.value for launch in launches for each in launch.kernel.arguments if each.value >= LOWEST_POINTER]
    allocations = relevant(known, [*addresses, *pointers])
    if process.dump and process.dump.outcome and len(match.launches) == 1 and match.common:
        races = races_of_launch(recording, candidates[-1], match.common.kernel, allocations)
        process = replace(process, stream_races=races)
    return replace(process, recorded=match, recorded_error=recording.header.error or None, allocations=allocations)


def match_launches(recording: Recording, dump: Dump | None, program: Program) -> LaunchMatch:
    return describe_candidates(recording, *find_candidates(recording, dump), program)


def last_launch(folder: Path, pid: int) -> RecordedLaunch | None:
    """The latest launch or replay that has a line. A library's own threads, such as NCCL's, have no Python stack."""
    whole = read_recording(folder, pid)
    for recording in (replace(whole, tail_bytes=_TAIL_BYTES), whole) if whole else ():
        work = (each for each in reversed(recording.records) if each.kind in (Kind.LAUNCH, Kind.REPLAY))
        last = next(
            (each for each in work if not each.flags & REFUSED and (each.stack or each.flags & IN_BACKWARD)), None
        )
        if last is not None:
            launch = _launch(recording, [Candidate(last, last if last.kind == Kind.REPLAY else None)], Program())
            if launch.stack or launch.replay or recording is whole:  # a backward pass may have begun before the tail
                return replace(launch, kernel=replace(launch.kernel, arguments=()))
    return None


def launch_sites(recording: Recording) -> tuple[RecordedLaunch, ...]:
    """A launch from each place that launched one of the program's own kernels.

    A kernel has all of its places or none, since any that is missing may be the guilty one.
    """
    if recording.header.has_wrapped:
        return ()
    sites: dict[str, dict[int, Candidate]] = {}
    for each in between(recording, 0, recording.header.head):
        if each.record.shape and not is_library_symbol(symbol := each.record.shape.function.symbol):
            sites.setdefault(symbol, {}).setdefault(each.record.stack, each)
    kernels: dict[str, list[Candidate]] = {}  # a template's instances go by one name
    for symbol, places in sites.items():
        kernels.setdefault(short_name(demangle(symbol)), []).extend(places.values())
    found: list[RecordedLaunch] = []
    for name, launches in sorted(kernels.items(), key=lambda item: len(item[1])):
        if len(found) + len(launches) <= _MOST_SITES:
            found += [RecordedLaunch(Kernel(name), _launch(recording, [each], Program()).stack) for each in launches]
    return tuple(found)


def stray_suspects(folder: Path, pid: int, summary: GuardSummary) -> LaunchMatch | None:
    """The program's own kernels that were given the tensor of the first stray write. torch's seldom overrun."""
    recording, stray = read_recording(folder, pid), summary.stray_writes[0]
    if recording is None or any(
        each.kind in (Kind.COPY, Kind.MEMSET)
        and stray.since <= each.position < stray.until
        and each.target <= stray.address < each.target + each.size
        for each in recording.records
    ):
        return None
    program, tensor = read_program(folder, pid), stray.tensor
    suspects = [
        each
        for each in between(recording, stray.since, stray.until)
        if each.record.shape and any(tensor.address <= pointer < tensor.end for pointer in pointers_of([each.record]))
        if not is_library_kernel(kernel_of(each.record.shape, program))
    ]
    return describe_candidates(recording, "given", suspects, program) if suspects else None


def describe_candidates(
    recording: Recording, basis: Basis, candidates: Sequence[Candidate], program: Program
) -> LaunchMatch:
    places: dict[object, list[Candidate]] = {}
    for each in candidates:
        symbol = each.record.shape and each.record.shape.function.symbol
        node = each.record.sequence if each.record.flags & IN_BACKWARD else None
        places.setdefault((each.record.stack, symbol, node, each.replay and each.replay.stack), []).append(each)
    # With nothing to go on but their order, the latest are kept: the error comes soon after the fault.
    groups = list(places.values())
    kept = groups[-MOST_LAUNCHES:] if basis in ("unfinished", "kernel") else groups[:MOST_LAUNCHES]
    launches = tuple(_launch(recording, group, program) for group in kept)
    return LaunchMatch(basis, launches, len(groups) - len(kept), bool(recording.header.stacks_lost))


def _as_at_launch(
    recording: Recording, candidates: Sequence[Candidate], table: Sequence[Allocation]
) -> list[Allocation]:
    """Waits succeed for a moment after a stray store, so the program may free its tensors before the fault is seen."""
    launched = max((each.position for each in candidates), default=math.inf)
    later = [each for each in recording.records if each.kind == Kind.FREE and each.position > launched]
    return [
        replace(tensor, state="freed")
        if tensor.state == "unmapped" and any(0 <= tensor.address - each.target < each.size for each in later)
        else tensor
        for tensor in table
    ]


def _allocations_at_launch(
    recording: Recording, candidates: Sequence[Candidate], program: Program, blocks: Sequence[Allocation]
) -> list[Allocation]:
    """`blocks` are those of torch's allocator after the error. With no such pool, the driver's are the tensors."""
    later = LaterUse(recording, candidates[0]) if candidates else None
    if blocks:
        return [replace(each, inferred=later is None or later.touches(each.address, each.size)) for each in blocks]
    if program.pools_memory and any(each.stack for each in recording.records):
        return []
    start = candidates[0].position if candidates else 0
    newer = {each.target for each in recording.records if each.kind == Kind.ALLOCATE and each.position > start}
    return [
        Allocation(each.address, each.size, _users_frame(recording.stack(each.stack)), inferred=each.address in newer)
        for each in recording.allocations
        if each.source != MemorySource.MAPPED
    ]


def stack_of(recording: Recording, record: Record) -> Stack:
    return tuple(map(with_text, recording.stack(record.stack)))


def kernel_of(shape: Shape, program: Program) -> Kernel:
    full_name = demangle(shape.function.symbol)
    arguments = tuple(argument for _, argument in shape.words())
    if triton := triton_kernel_of(shape, program):
        names = dict(enumerate(name for name, kind in triton.signature.items() if kind != "constexpr"))
        arguments = tuple(replace(each, name=names.get(each.position)) for each in arguments)
    return Kernel(short_name(full_name), full_name, grid=shape.grid, block_size=shape.block, arguments=arguments)


def triton_kernel_of(shape: Shape, program: Program) -> TritonKernel | None:
    """None too where tuples or descriptors make its parameters differ from those of the compiled kernel."""
    wanted = shape.function.handle, shape.function.symbol
    kernel = next((each for each in program.triton_kernels if (each.handle, each.name) == wanted), None)
    return (
        kernel
        if kernel and not any(kind.startswith(("(", "tensordesc")) for kind in kernel.signature.values())
        else None
    )


def _launch(recording: Recording, group: Sequence[Candidate], program: Program) -> RecordedLaunch:
    """From candidates that came from the same place. What they differ in is left out."""
    first = group[0]
    record, replay = first.record, None
    if first.replay is not None:
        is_certain = first.is_replay_certain and len({each.replay for each in group}) == 1
        replay = GraphReplay(stack_of(recording, first.replay), first.replay.size if is_certain else None)
    if record.shape is None:
        return RecordedLaunch(Kernel("a CUDA graph"), replay=replay)
    kernel, stack, node, module = kernel_of(record.shape, program), stack_of(recording, record), None, None
    for other in {each.record.shape for each in group[1:] if each.record.shape}:
        same = (
            each for each, (_, word) in zip(kernel.arguments, other.words(), strict=False) if each.value == word.value
        )
        kernel = replace(kernel, arguments=tuple(same), grid=kernel.grid if kernel.grid == other.grid else None)
    if record.flags & IN_BACKWARD:
        records = recording.graphs[first.replay.target].records if first.replay else recording.records
        earlier = [each for each in records if each.position < record.position]
        node = origins.autograd_node(recording, earlier, record)
        node = replace(node, forward_stack=tuple(map(with_text, node.forward_stack)))
        stack = (*map(with_text, origins.backward_call(recording, earlier, record)), *stack)
    elif len({each.record.owner for each in group}) == 1:
        module = program.modules.get(str(record.owner))
    generated = _users_frame(origins.generating_lines(stack, program.graphs))
    mentions = (*(node.forward_stack if node else ()), *stack, *([generated] if generated else []))
    later, host_stack = LaterUse(recording, first), replay.stack if replay else stack
    variables = tuple(name_pointers(kernel.arguments, mentions, program, later, host_stack))
    return RecordedLaunch(kernel, origins.without_rewritten_frames(stack), module, replay, node, generated, variables)


def _users_frame(stack: Stack) -> SourceLine | None:
    """The innermost frame outside installed packages, or else outside torch."""
    outside_torch = [frame for frame in stack if "/torch/" not in frame.file]
    own = [frame for frame in outside_torch if not any(part in frame.file for part in _LIBRARY_FRAMES)]
    return next(map(with_text, reversed(own or outside_torch)), None)
