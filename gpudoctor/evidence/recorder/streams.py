"""Find work on two streams that shares memory with no ordering between them.

A recording does not say whether a kernel reads or writes its arguments, nor show flags that kernels wait on. So what is
found here is reported as a fact about the recording, and decides no outcome.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpudoctor.evidence.recorder.files import CAPTURED, REFUSED, Kind, MemorySource, Record, Recording
from gpudoctor.evidence.recorder.matching import Candidate, Queue, queue_of
from gpudoctor.evidence.recorder.variables import pointers_of

_LEGACY_STREAM = 1
_WORK = (Kind.LAUNCH, Kind.COPY, Kind.MEMSET, Kind.REPLAY)
Clock = dict[Queue, int]  # for each stream, the position of its last work that is known to come first


class Unordered(NamedTuple):
    launch: Record
    other: Record
    address: int


class Order:
    """Which work comes before which, by the events and waits between them. In doubt, it takes work to be ordered.

    So a callback counts as a wait by the host, which it may be. CUDA orders the default stream with every stream but a
    non-blocking one. All of torch's are non-blocking.
    """

    def __init__(self, records: Sequence[Record], has_blocking_streams: bool) -> None:
        self.work: list[Record] = []
        self._clocks: dict[int, Clock] = {}
        streams: dict[Queue, Clock] = defaultdict(dict)
        events: dict[int, Clock] = {}
        host: Clock = {}
        for record in (each for each in records if not each.flags & (CAPTURED | REFUSED)):
            queue = queue_of(record)
            if record.kind in _WORK or record.kind in (Kind.EVENT, Kind.STREAM_WAIT):
                awaited = [events.get(record.target, {})] if record.kind == Kind.STREAM_WAIT else []
                if has_blocking_streams:
                    awaited += [clock for other, clock in streams.items() if _LEGACY_STREAM in (other[1], queue[1])]
                streams[queue] = _joined(streams[queue], host, {queue: record.position}, *awaited)
                if record.kind == Kind.EVENT:
                    events[record.target] = streams[queue]
                elif record.kind in _WORK:
                    self.work.append(record)
                    self._clocks[record.position] = streams[queue]
            elif record.kind in (Kind.SYNCHRONIZE, Kind.CALLBACK) and (record.target or record.stream):
                host = _joined(host, events.get(record.target, {}) if record.target else streams[queue])
            elif record.kind == Kind.SYNCHRONIZE or (record.kind == Kind.FREE and record.source != MemorySource.OTHER):
                host = _joined(host, *(clock for other, clock in streams.items() if other[0] == record.context))

    def is_unordered(self, one: Record, other: Record) -> bool:
        first, second = sorted((one, other), key=lambda record: record.position)
        clock = self._clocks.get(second.position)
        return clock is not None and clock.get(queue_of(first), 0) < first.position


def has_several_streams(recording: Recording) -> bool:
    return len({queue_of(each) for each in recording.records if each.kind in _WORK and not each.flags & CAPTURED}) > 1


def beside_launch(order: Order, launch: Candidate, tensors: Sequence[range]) -> Iterator[Unordered]:
    """For each of a launch's tensors, the nearest work on another stream that had it. A copy from it only reads."""
    queued = launch.replay or launch.record
    others = [each for each in order.work if each.kind != Kind.REPLAY and order.is_unordered(queued, each)]
    others.sort(key=lambda each: abs(each.position - queued.position))
    for tensor in tensors:
        other = next((each for each in others if _touches(each, tensor)), None)
        if other is not None:
            yield Unordered(launch.record, other, tensor.start)


def overwrites(order: Order, is_own: Callable[[Record], bool]) -> Iterator[Unordered]:
    """Copies and memsets, which are known to write, into memory that one of the program's kernels may be using."""
    uses: dict[int, dict[Queue, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for launch in (each for each in order.work if each.kind == Kind.LAUNCH and is_own(each)):
        for pointer in pointers_of([launch]):
            uses[pointer][queue_of(launch)].append(launch)
    pointers = sorted(uses)
    for write in (each for each in order.work if each.kind in (Kind.COPY, Kind.MEMSET)):
        first, end = (bisect.bisect_left(pointers, each) for each in (write.target, write.target + write.size))
        for pointer in pointers[first:end]:
            for launches in uses[pointer].values():
                # If the launches just before and after it are ordered with it, so are all the others on their stream.
                after = bisect.bisect(launches, write.position, key=lambda each: each.position)
                nearest = launches[max(after - 1, 0) : after + 1]
                yield from (Unordered(each, write, pointer) for each in nearest if order.is_unordered(each, write))


def _touches(work: Record, tensor: range) -> bool:
    if work.kind == Kind.LAUNCH:
        return any(pointer in tensor for pointer in pointers_of([work]))
    return work.target < tensor.stop and tensor.start < work.target + work.size


def _joined(*clocks: Clock) -> Clock:
    joined: Clock = {}
    for clock in clocks:
        joined.update({queue: position for queue, position in clock.items() if position > joined.get(queue, 0)})
    return joined
