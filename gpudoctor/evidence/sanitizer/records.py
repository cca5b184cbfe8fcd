"""What compute-sanitizer's records mean, whether they came as text or as XML, and how they fold into findings."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

from gpudoctor.evidence.code import Access, Allocation, Dim3, Kernel, SourceLine
from gpudoctor.evidence.coredump.cubin_source import is_helper_file
from gpudoctor.evidence.cuda_errors import by_number, by_old_number
from gpudoctor.evidence.demangle import demangle, short_name
from gpudoctor.evidence.faults import SanitizerFinding
from gpudoctor.evidence.gaps import Gap
from gpudoctor.evidence.outcome import Outcome

MOST_FINDINGS = 200  # of those that fail a run, and as many of those that do not
MOST_FRAMES = 200
LONGEST_TEXT = 8192

_ACCESS = re.compile(r"(?:__(\w{1,16})__ )(?:memory )?(read|write|atomic)(?: access)? of size (\d{1,9})")
_KINDS: dict[str, Literal["read", "write", "atomic"]] = {"read": "read", "write": "write", "atomic": "atomic"}
_API_ERROR = re.compile(r"Program hit .{0,200}?\(?error (\d{1,5})")
_INVALID_ACCESS = re.compile(r"(?:Potential i|I)nvalid (?:__\w+__|managed)|Use-(?:after-free|before-alloc)")
_HARMLESS = re.compile(r"(?i)warn|info\b|leaked |unused |cuda api (?:error|warning)")

# Hardware exceptions, by their wording.
_FATAL = [
    (re.compile(wording, re.IGNORECASE), outcome, number)
    for wording, outcome, number in [
        (r"assert", Outcome.DEVICE_ASSERT, 710),
        (r"misaligned.?address", Outcome.ILLEGAL_ACCESS, 716),
        (r"(?:invalid|illegal).?address.?space", Outcome.ILLEGAL_ACCESS, 717),
        (r"illegal.?address|out.of.range|mmu fault", Outcome.ILLEGAL_ACCESS, 700),
        (r"stack.?overflow", Outcome.CONTEXT_CORRUPTION, 714),
        (r"illegal.?instruction", Outcome.CONTEXT_CORRUPTION, 715),
        (r"(?:invalid|misaligned).?pc\b", Outcome.CONTEXT_CORRUPTION, 718),
        (r"\btrap\b", Outcome.CONTEXT_CORRUPTION, 719),
    ]
]


@dataclass(frozen=True)
class DeviceFrame:
    function: str
    offset: int | None = None
    source: SourceLine | None = None


@dataclass
class Record:
    """One report of one thread, filled in as it is read."""

    headline: str
    reason: str | None = None  # "out of bounds", "misaligned"
    warning: bool = False
    exception: bool = False  # raised by the hardware, and not by one of the sanitizer's checks
    address: int | None = None
    nearest: Allocation | None = None
    thread: Dim3 | None = None
    block: Dim3 | None = None
    device_frames: list[DeviceFrame] = field(default_factory=list)  # innermost first
    python_frames: list[SourceLine] = field(default_factory=list)  # innermost first
    line: int | None = None
    launched_by: str | None = None


class FindingCollector:
    """Folds records as they come, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self._found: dict[Hashable, SanitizerFinding] = {}
        self._kept = {True: 0, False: 0}
        self._dropped = 0
        self._context_dead = False

    def add(self, record: Record) -> None:
        place = record.device_frames[0] if record.device_frames else DeviceFrame("")
        key = (
            re.sub(r"0x[0-9a-f]+|\(\d+,\d+,\d+\)|(?<=Leaked )[\d,]+", "", record.headline),
            record.reason,
            record.warning,
            place.source or place.offset,
            tuple((frame.function, frame.source) for frame in record.device_frames),
        )
        if key in self._found:
            self._found[key] = _folded(self._found[key], record)
            return
        finding = _finding(record, self._context_dead)
        self._context_dead |= finding.fatal
        fails = finding.outcome is not None
        if self._kept[fails] < MOST_FINDINGS:
            self._kept[fails] += 1
            self._found[key] = finding
        else:
            self._dropped += 1

    def all(self) -> tuple[SanitizerFinding, ...]:
        return tuple(self._found.values())

    def gaps(self) -> tuple[str, ...]:
        if not self._dropped:
            return ()
        text = f"Only the first {MOST_FINDINGS} distinct findings were kept; {self._dropped} records were not."
        return (Gap("abridged", text),)


def _folded(finding: SanitizerFinding, record: Record) -> SanitizerFinding:
    """Threads report in any order, so the range of addresses is kept, and not the first one."""
    finding = replace(finding, count=finding.count + 1)
    if finding.access is None or record.address is None:
        return finding
    if finding.access.address is None or record.address < finding.access.address:
        access = replace(finding.access, address=record.address)
        finding = replace(finding, access=access, nearest=record.nearest or finding.nearest)
    return replace(finding, highest_address=max(finding.highest_address or 0, record.address))


def _finding(record: Record, context_dead: bool) -> SanitizerFinding:
    outcome, cuda_error, fatal = _meaning(record, context_dead)
    access = _access(record)
    return SanitizerFinding(
        outcome=outcome,
        message=record.headline.rstrip(" .:") + (f": {record.reason}" if record.reason else ""),
        kernel=_kernel(record),
        access=access,
        nearest=record.nearest,
        launch_stack=tuple(reversed(record.python_frames)),
        cuda_error=cuda_error,
        fatal=fatal,
        line=record.line,
        launched_by=record.launched_by,
        highest_address=access.address if access else None,
    )


def _meaning(record: Record, context_dead: bool) -> tuple[Outcome | None, int | None, bool]:
    """The outcome, the CUDA error, and whether the context ends."""
    headline = record.headline
    if api := _API_ERROR.match(headline):
        # Before CUDA 10.1 the runtime numbered its errors differently.
        old = by_old_number(int(api[1]))
        error = old if old and (old.name in headline or old.text in headline) else by_number(int(api[1]))
        # Once the context has ended, every later call fails, and is no cause of anything.
        if error and error.sticky and not context_dead:
            return error.outcome, error.number, True
        return None, error.number if error else int(api[1]), False
    if record.warning or _HARMLESS.match(headline):
        return None, None, False
    if _INVALID_ACCESS.match(headline):
        return Outcome.ILLEGAL_ACCESS, None, headline.startswith("Invalid")
    for wording, outcome, number in _FATAL:
        if wording.search(headline):
            return outcome, number, True
    if record.exception:
        return Outcome.CONTEXT_CORRUPTION, None, True
    return Outcome.ERROR, None, headline.startswith("Barrier error")


def _access(record: Record) -> Access | None:
    match = _ACCESS.search(record.headline)
    if match is None:
        return None
    return Access(_KINDS[match[2]], record.address, int(match[3]), match[1], record.reason == "misaligned")


def _kernel(record: Record) -> Kernel | None:
    """The outermost frame is the kernel. After a failed assertion the stack can end inside CUDA's own routines."""
    own = [frame for frame in record.device_frames if not _is_cuda_routine(frame)]
    if not own:
        return None
    sources = [frame.source for frame in own if frame.source]
    source = next((line for line in sources if not is_helper_file(line.file)), sources[0] if sources else None)
    full_name = demangle(own[-1].function)
    return Kernel(short_name(full_name), full_name, source, block=record.block, thread=record.thread)


def _is_cuda_routine(frame: DeviceFrame) -> bool:
    name = frame.function
    return not name or name.startswith(("__assert", "__cuda_", "__syncwarp", "$__internal", "NVIDIA Internal"))
