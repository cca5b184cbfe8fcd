"""Describe what `streams` finds as a saved run keeps it, with the lines of both pieces of work."""

from collections.abc import Iterable, Sequence

from gpudoctor.evidence.allocations import LOWEST_POINTER
from gpudoctor.evidence.code import Allocation, Kernel
from gpudoctor.evidence.demangle import demangle, short_name
from gpudoctor.evidence.recorder import streams
from gpudoctor.evidence.recorder.data import StreamRace
from gpudoctor.evidence.recorder.files import Kind, Record, Recording
from gpudoctor.evidence.recorder.matching import Candidate
from gpudoctor.evidence.sanitizer.library_kernels import is_library_symbol
from gpudoctor.evidence.source_text import with_text

_MOST_RACES = 3


def races_of_launch(
    recording: Recording, launch: Candidate, kernel: Kernel, allocations: Sequence[Allocation]
) -> tuple[StreamRace, ...]:
    """For the guilty launch. Where a tensor's extent is not known, only its first byte is looked for."""
    if not streams.has_several_streams(recording):
        return ()
    pointers = dict.fromkeys(each.value for each in kernel.arguments if each.value >= LOWEST_POINTER)
    extents = [range(each.address, each.end) for each in allocations if each.state != "cached"]
    tensors = [next((each for each in extents if pointer in each), range(pointer, pointer + 1)) for pointer in pointers]
    return _described(recording, streams.beside_launch(_order(recording), launch, tensors))


def silent_races(recording: Recording) -> tuple[StreamRace, ...]:
    """For a program that ended well. Libraries' kernels are left out: their structs hold addresses that go unused."""

    def is_own(record: Record) -> bool:
        return not is_library_symbol(record.shape.function.symbol) if record.shape else False

    if not streams.has_several_streams(recording):
        return ()
    return _described(recording, streams.overwrites(_order(recording), is_own))


def _order(recording: Recording) -> streams.Order:
    symbols = {each.shape.function.symbol for each in recording.records if each.shape}
    return streams.Order(recording.records, not any(symbol.startswith("_ZN2at") for symbol in symbols))


def _described(recording: Recording, found: Iterable[streams.Unordered]) -> tuple[StreamRace, ...]:
    races: dict[tuple[int, int], StreamRace] = {}
    for launch, other, address in found:
        if (launch.stack, other.stack) not in races:
            stacks = (tuple(map(with_text, recording.stack(each.stack))) for each in (launch, other))
            races[launch.stack, other.stack] = StreamRace(
                _name(launch), next(stacks), _name(other), next(stacks), address, other.position < launch.position
            )
        if len(races) == _MOST_RACES:
            break
    return tuple(races.values())


def _name(record: Record) -> str:
    if record.shape:
        return short_name(demangle(record.shape.function.symbol))
    return "a copy" if record.kind == Kind.COPY else "a memset"
