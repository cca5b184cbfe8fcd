"""Find the recorded launches that may be the one in a core dump."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpudoctor.evidence.demangle import demangle, short_name
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.recorder.data import Basis
from gpudoctor.evidence.recorder.files import (
    CAPTURED,
    ON_ONE_DEVICE,
    REFUSED,
    VIA_HOST,
    Graph,
    Kind,
    Record,
    Recording,
    Shape,
)

_PER_THREAD_STREAM = 2
_ASSERTION_ERRORS = (710, 719)  # the second is what comes back once the driver has begun a dump
Queue = tuple[int, int, int]  # a stream: its context, its handle, and its thread if each thread has its own


class Candidate(NamedTuple):
    """`record` is a launch, or a replay whose graph has no record of the kernel."""

    record: Record
    replay: Record | None = None
    is_replay_certain: bool = True

    @property
    def position(self) -> int:
        """In the ring, at the time when the host asked for it to run."""
        return (self.replay or self.record).position


def find_candidates(
    recording: Recording, dump: Dump | None, asserting: Collection[str] = ()
) -> tuple[Basis, list[Candidate]]:
    """The earliest first. They are all that the evidence leaves, so one candidate is the guilty launch.

    `asserting` has the function of each failed assertion in the job's output.
    """
    pending = unfinished(recording)
    if dump is None or dump.symbol is None:
        found = list(_launches(recording, pending, None))
        named = _of_assertions(found, asserting) if recording.header.error in _ASSERTION_ERRORS else []
        return ("assertion", named) if named else ("unfinished", found)
    if dump.grid_id is None:
        # A stray store does not hold its kernel up. Waits succeed until the driver notices, so none clears a launch.
        return "kernel", list(_launches(recording, _all_work(recording), dump))
    if _has_true_grid_ids(recording, dump.grid_id):
        if found := _by_grid_id(recording, pending, dump, dump.grid_id):
            return "grid-id", found
        # The launch has left the ring, or got past the recorder. Those that are known to have other ids are not it.
        pending = [each for each in pending if not (ids := _ids_of(recording, each)) and ids.start <= dump.grid_id]
    return "arguments", list(_launches(recording, pending, dump))


def between(recording: Recording, since: int, until: int) -> list[Candidate]:
    """The launches that the host asked for in a stretch of the recording, in graphs too."""
    return list(_launches(recording, [each for each in _all_work(recording) if since <= each.position < until], None))


def unfinished(recording: Recording) -> list[Record]:
    """Launches and replays that no later wait, and no mark from the GPU, shows to have ended."""
    done: dict[object, int] = {}  # by context or stream: the position before which all its work had ended
    events: dict[int, Record] = {}
    for record in recording.records:
        if record.kind == Kind.EVENT and not record.flags & (REFUSED | CAPTURED):
            events[record.target] = record
        elif record.kind == Kind.SYNCHRONIZE and not record.target:
            done[queue_of(record) if record.stream else record.context] = record.source
        elif record.kind == Kind.SYNCHRONIZE and (event := events.get(record.target)):
            if event.position < record.source:
                done[queue_of(event)] = max(event.position, done.get(queue_of(event), 0))
        elif record.kind == Kind.REPLAY and _is_marked(recording, record):
            done[queue_of(record)] = record.position + 1
    return [
        each
        for each in _all_work(recording)
        if each.position >= max(done.get(each.context, 0), done.get(queue_of(each), 0))
    ]


def _all_work(recording: Recording) -> list[Record]:
    """The launches and replays of the context that died."""
    return [
        record
        for record in recording.records
        if record.kind in (Kind.LAUNCH, Kind.REPLAY)
        and not record.flags & CAPTURED
        and (recording.header.error_context in (0, record.context) or not record.context)
    ]


def _of_assertions(candidates: Sequence[Candidate], functions: Collection[str]) -> list[Candidate]:
    """Nothing unless each function is one of the kernels: any other may be a device function, which any kernel calls.

    An assertion may leave the namespace out.
    """
    symbols = {each.record.shape.function.symbol for each in candidates if each.record.shape} if functions else set()
    names = {symbol: f"::{short_name(demangle(symbol))}" for symbol in symbols}
    matches = [{symbol for symbol, name in names.items() if name.endswith(f"::{each}")} for each in functions]
    if not matches or not all(matches):
        return []
    guilty = set.union(*matches)
    return [each for each in candidates if each.record.shape is None or each.record.shape.function.symbol in guilty]


def _has_true_grid_ids(recording: Recording, guilty_id: int) -> bool:
    """The recorder finds the driver's counter by how it behaves. One that counts uploads or skips launches is not.

    A thread's last launches show no skip if they came after the guilty one: they may be waiting in the driver still.
    """
    counted = [each for each in recording.records if each.grid_ids.start > 1 and not each.flags & REFUSED]
    uploads = [bool(each.grid_ids) for each in counted if each.flags & VIA_HOST and each.size]
    last_with_id = {each.thread: each.position for each in counted if each.grid_ids}
    misses_launches = any(
        each.grid_ids.start <= guilty_id or each.position < last_with_id.get(each.thread, 0)
        for each in counted
        if each.kind == Kind.LAUNCH and not each.grid_ids
    )
    return not (recording.header.grid_ids_in_doubt or misses_launches or (uploads and all(uploads)))


def queue_of(record: Record) -> Queue:
    return record.context, record.stream, record.thread if record.stream == _PER_THREAD_STREAM else 0


def _is_marked(recording: Recording, replay: Record) -> bool:
    """Each slot holds the latest mark that fell on it, which may be a later replay's."""
    return 0 < replay.source <= recording.header.replay_mark(replay.source)


def _ids_of(recording: Recording, record: Record) -> range:
    return recording.graphs[record.target].grid_ids if record.kind == Kind.REPLAY else record.grid_ids


def _by_grid_id(recording: Recording, pending: Sequence[Record], dump: Dump, grid_id: int) -> list[Candidate]:
    found = [
        Candidate(record)
        for record in recording.records
        if grid_id in record.grid_ids and record.shape and _is_like(record.shape, dump)
    ]
    replays = [each for each in pending if each.kind == Kind.REPLAY and grid_id in _ids_of(recording, each)]
    for replay, is_certain in _first_of_each_graph(recording, replays, is_running=True):
        graph = recording.graphs[replay.target]
        nodes = [each for each in _nodes_with_id(graph, grid_id) if each.shape and _is_like(each.shape, dump)]
        found += [Candidate(node, replay, is_certain) for node in nodes or [replay]]
    return [each for each in found if each.record.context == recording.header.error_context] or found


def _first_of_each_graph(
    recording: Recording, replays: Sequence[Record], is_running: bool
) -> Iterator[tuple[Record, bool]]:
    """Replays of one graph run in order. If the dump caught the kernel running, the first without its mark is it."""
    by_graph: dict[int, list[Record]] = {}
    for replay in replays:
        if not replay.flags & REFUSED:
            by_graph.setdefault(replay.target, []).append(replay)
    for queued in by_graph.values():
        if len(queued) == 1 or (is_running and recording.header.has_snapshot and queued[0].source):
            yield queued[0], True
        else:
            yield from ((replay, False) for replay in {each.stack: each for each in queued}.values())


def _nodes_with_id(graph: Graph, grid_id: int) -> list[Record]:
    """Kernels get their ids in the order of capture, with other ids between them.

    In a graph of one stream on driver 580, the graph itself may take the first id, and each memset and each copy within
    the device takes one. Where the count does not bear that out, every kernel within reach of the id remains.
    """
    kernels = [each for each in graph.records if each.kind == Kind.LAUNCH]
    numbered = [each for each in graph.records if each.kind in (Kind.LAUNCH, Kind.MEMSET) or each.flags & ON_ONE_DEVICE]
    before_last = graph.grid_ids[-1] - grid_id
    streams = {each.stream for each in numbered}  # a graph that was built by hand has none, and may branch
    if len(streams) == 1 and 0 not in streams and len(graph.grid_ids) - len(numbered) in (0, 1):
        return [numbered[-1 - before_last]] if before_last < len(numbered) else []
    index, others = grid_id - graph.grid_ids[0], len(graph.grid_ids) - len(kernels)
    return kernels[max(index - others, 0) : index + 1] if others >= 0 else kernels


def _launches(recording: Recording, pending: Sequence[Record], dump: Dump | None) -> Iterator[Candidate]:
    """A launch that the driver refused never ran, but under launch blocking its refusal may be its own fault."""
    started = [each for each in pending if each.kind == Kind.LAUNCH and (not each.flags & REFUSED or each.grid_ids)]
    found = [Candidate(each) for each in started]
    replays, was_running = [each for each in pending if each.kind == Kind.REPLAY], bool(dump and dump.grid_id)
    for replay, is_certain in _first_of_each_graph(recording, replays, was_running):
        nodes = [each for each in recording.graphs[replay.target].records if each.kind == Kind.LAUNCH]
        found += [Candidate(node, replay, is_certain) for node in nodes or [replay]]
    for each in sorted(found, key=lambda each: each.position):
        if dump is None or each.record.shape is None or _is_like(each.record.shape, dump):
            yield each


def _is_like(shape: Shape, dump: Dump) -> bool:
    kernel = dump.kernel
    if shape.function.symbol != dump.symbol or kernel is None or kernel.grid not in (None, shape.grid):
        return False
    recorded = (argument.value for _, argument in shape.words())
    return all(each.value == value for each, value in zip(kernel.arguments, recorded, strict=False))
