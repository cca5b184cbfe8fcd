"""Read the files that the recorder leaves for one process. probe/native/recorder/recorder.h has their structs."""

import enum
import functools
import logging
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpudoctor.errors import ignoring
from gpudoctor.evidence.code import Argument, Dim3, SourceLine, Stack
from gpudoctor.evidence.recorder.header import HEADER, Header, read_header
from gpudoctor.probe import protocol

log = logging.getLogger(__name__)
_RECORD = struct.Struct("<QIBBHII5Q")
_LAUNCH = struct.Struct("<Q7I3Bx")
_OPERATION = struct.Struct("<3Q")
_GRAPH = struct.Struct("<QII")
_ALLOCATION = struct.Struct("<4Q64s")
_ALIGNMENT = 64
_SHORTEST_RECORD = 128
_ESCAPE = re.compile(r"\\U(000[0-9a-f]{5}|0010[0-9a-f]{4})")


class Kind(enum.IntEnum):
    LAUNCH = 1
    COPY = 2
    MEMSET = 3
    ALLOCATE = 4
    FREE = 5
    EVENT = 6
    STREAM_WAIT = 7
    SYNCHRONIZE = 8
    REPLAY = 9
    CALLBACK = 10


class MemorySource(enum.IntEnum):
    PLAIN = 1  # cuMemAlloc
    MAPPED = 2  # cuMemMap
    OTHER = 3  # managed, or from a stream-ordered pool
    HOST = 4


REFUSED, COOPERATIVE, ON_ONE_DEVICE, IN_BACKWARD, CAPTURED, VIA_HOST = 1, 2, 4, 8, 16, 32


class Function(NamedTuple):
    symbol: str
    handle: int = 0
    parameters: tuple[tuple[int, int], ...] = ()  # offset and size


class Shape(NamedTuple):
    """How a kernel was launched."""

    function: Function
    grid: Dim3
    block: Dim3
    shared: int
    cluster: Dim3
    arguments: bytes

    def words(self) -> Iterator[tuple[int, Argument]]:
        """The arguments as a dump gives them, each with its offset."""
        for position, (offset, size) in enumerate(self.function.parameters):
            for start in range(offset, offset + size, 8):
                word = self.arguments[start : min(start + 8, offset + size)]
                yield start, Argument(position, int.from_bytes(word, "little"), len(word))


class Record(NamedTuple):
    position: int
    kind: int
    flags: int
    context: int
    thread: int
    grid_ids: range
    stack: int
    stream: int
    owner: int
    sequence: int
    shape: Shape | None = None  # of a launch. The other kinds have the next three
    target: int = 0
    source: int = 0
    size: int = 0


class Graph(NamedTuple):
    grid_ids: range
    context: int
    records: list[Record]


class DriverAllocation(NamedTuple):
    address: int
    size: int
    stack: int
    source: int
    ipc_handle: bytes

    @property
    def end(self) -> int:
        return self.address + self.size


@dataclass(frozen=True)
class Recording:
    """Damaged or missing parts read as empty: the process may have been killed at any point."""

    folder: Path
    pid: int
    ring: bytes
    header: Header
    tail_bytes: int | None = None  # only the latest records are read, since a full ring takes most of a second

    @functools.cached_property
    def records(self) -> list[Record]:
        """The oldest first."""
        found = []
        position = max(self.header.head - self.header.ring_bytes, self.header.ring_bytes)
        position = max(position, self.header.head - (self.tail_bytes or self.header.head))
        while position < self.header.head:
            parsed = self._record_at(self.ring, HEADER.size + position % self.header.ring_bytes, position)
            if parsed is not None:
                found.append(parsed[0])
            position += parsed[1] if parsed else _ALIGNMENT
        return found

    @functools.cached_property
    def allocations(self) -> list[DriverAllocation]:
        """Those that were live at the error, by address."""
        data = self._read(protocol.ALLOCATIONS_SUFFIX)
        rows = _ALLOCATION.iter_unpack(data[: len(data) - len(data) % _ALLOCATION.size])
        return sorted(map(DriverAllocation._make, rows))

    @functools.cached_property
    def graphs(self) -> dict[int, Graph]:
        """Those that a replay in the ring refers to, by number."""
        graphs = {}
        for number in {record.target for record in self.records if record.kind == Kind.REPLAY}:
            data, records, at = self._read(f"{number}.{protocol.GRAPH_SUFFIX}"), [], _GRAPH.size
            while parsed := self._record_at(data, at, None):
                records.append(parsed[0])
                at += parsed[1]
            last, count, context = _GRAPH.unpack_from(data.ljust(_GRAPH.size, b"\0"))
            graphs[number] = Graph(range(last + 1, last + 1 + count), context, records)
        return graphs

    def functions(self) -> list[Function]:
        """Every kernel that was launched, even if its records have left the ring."""
        found = (self._function(key) for kind, key in self._definitions if kind == "name")
        return [each for each in found if each.symbol]

    def may_copy_in_bulk(self) -> set[str]:
        """The symbols of the kernels that the recorder marked so, where it was asked to."""
        return {self._function(key).symbol for kind, key in self._definitions if kind == "bulk"}

    @property
    def has_python_stacks(self) -> bool:
        return any(kind == "stack" for kind, _ in self._definitions)

    def stack(self, key: int) -> Stack:
        frames = []
        for frame in reversed(self._definitions.get(("stack", key), [])):
            with ignoring(log, "read a recorded frame", KeyError, ValueError):
                file, place = self._definitions["name", int(frame, 16)]
                function, _, line = place.rpartition(" ")
                frames.append(SourceLine(_unescaped(file), int(line), _unescaped(function)))
        return tuple(frames)

    def name(self, key: int) -> str | None:
        return self._definitions.get(("name", key), [None])[0]

    @functools.cached_property
    def _definitions(self) -> dict[tuple[str, int], list[str]]:
        found = {}
        for line in self._read(protocol.NAMES_SUFFIX).decode(errors="replace").split("\n")[:-1]:
            with ignoring(log, "read a recorded definition", ValueError):
                kind, key, *fields = line.split("\t")
                found[kind, int(key, 16)] = fields or [""]
        return found

    @functools.cached_property
    def _first_keys(self) -> dict[int, int]:
        """Stacks with the same lines can be recorded under several keys. Records get the first, so keys compare."""
        first: dict[tuple[str, ...], int] = {}
        stacks = ((key, tuple(frames)) for (kind, key), frames in self._definitions.items() if kind == "stack")
        return {key: first.setdefault(frames, key) for key, frames in stacks}

    @functools.cached_property
    def _functions(self) -> dict[int, Function]:
        return {}

    def _function(self, key: int) -> Function:
        if key not in self._functions:
            self._functions[key] = Function("")
            with ignoring(log, "read a recorded kernel", KeyError, ValueError):
                symbol, details = self._definitions["name", key]
                handle, *parameters = details.split()
                layout = tuple((int(offset), int(size)) for offset, size in (each.split(":") for each in parameters))
                self._functions[key] = Function(symbol, int(handle, 16), layout)
        return self._functions[key]

    def _record_at(self, data: bytes, at: int, expected: int | None) -> tuple[Record, int] | None:
        if at + _SHORTEST_RECORD > len(data):
            return None
        position, length, kind, flags, context, thread, count, last, *rest = _RECORD.unpack_from(data, at)
        if expected not in (None, position) or length < _SHORTEST_RECORD or length % _ALIGNMENT:
            return None
        key, stream, owner, sequence = rest
        stack = self._first_keys.get(key, key)
        ids = range(last + 1, last + 1 + count)
        record = Record(position, kind, flags, context, thread, ids, stack, stream, owner, sequence)
        if kind != Kind.LAUNCH:
            target, source, size = _OPERATION.unpack_from(data, at + _RECORD.size)
            return record._replace(target=target, source=source, size=size), length
        name, gx, gy, gz, bx, by, bz, shared, cx, cy, cz = _LAUNCH.unpack_from(data, at + _RECORD.size)
        function, start = self._function(name), at + _RECORD.size + _LAUNCH.size
        end = start + (sum(function.parameters[-1]) if function.parameters else 0)
        shape = Shape(function, (gx, gy, gz), (bx, by, bz), shared, (cx, cy, cz), data[start : min(end, at + length)])
        return record._replace(shape=shape), length

    def _read(self, suffix: str) -> bytes:
        return _read(self.folder / f"{self.pid}.{suffix}")


def read_recording(folder: Path, pid: int) -> Recording | None:
    header, ring = read_header(folder, pid), _read(folder / f"{pid}.{protocol.RING_SUFFIX}")
    return Recording(folder, pid, ring, header) if header and 0 < header.ring_bytes <= len(ring) else None


def _read(path: Path) -> bytes:
    with ignoring(log, f"read {path.name}", OSError):
        return path.read_bytes()
    return b""


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
