"""Reads the text of compute-sanitizer, and of cuda-memcheck before it."""

import re
from collections.abc import Iterable

from gpudoctor.evidence.code import Allocation, Dim3, SourceLine
from gpudoctor.evidence.faults import SanitizerFinding, SanitizerReport
from gpudoctor.evidence.gaps import Gap
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.sanitizer.library_kernels import BY_GRAPH, RUNTIME_FILE
from gpudoctor.evidence.sanitizer.records import LONGEST_TEXT, MOST_FRAMES, DeviceFrame, FindingCollector, Record

_PREFIX = "========="
_HEX = r"0x[0-9a-fA-F]{1,16}"
_DIM = r"\((\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\)"
_COUNT = r"\d[\d,.]{0,26}"

_BANNER = re.compile(r"COMPUTE-SANITIZER|CUDA-MEMCHECK")
_SUMMARY = re.compile(
    r"(ERROR|RACECHECK|LEAK) SUMMARY: (?:.{0,40}\()?(\d{1,18}) (?:errors?|bytes)( were not| was not)?"
)
_SEVERITY = re.compile(r"(?i)(error|fatal|warn(?:ing)?|info) ?: ?")
_HEADLINE = re.compile(
    r"(?:Potential i|I)nvalid __|Uninitialized (?:__|access)|Unused (?:__|memory)|Program hit |Leaked (?:\d|an? )"
    r"|Race reported|(?:\(Warp Level Programming\) )?Potential \w+ hazard|Barrier error|Malloc/Free |Host API "
    r"|Use-(?:after-free|before-alloc)|Deadlock detected|CUDA API (?:Error|Warning)"
)
_EXCEPTION = re.compile(
    r"(?i)(?:warp|lane|device) (?:assert|illegal|misaligned|invalid|out.of|hardware|user stack|mmu)|trace/breakpoint"
    r"|out-of-range shared|misaligned shared|illegal instruction|hardware (?:exception|stack)|invalid pc"
)
_REFUSAL = re.compile(
    r"(?i)device not supported|before first instrumented|doesn't exist or is not|no attachable process"
    r"|launching target app|debugging features are not enabled|failed to handle a hardware"
    r"|CUDA initialized before the Sanitizer"
)
# Any program could print these, so they count only after the sanitizer's banner.
_VAGUE_REFUSAL = re.compile(
    r"(?i)(?:unable|failed) to (?:find|create|attach|initiali[sz]e|access|get connected)|could not (?:run|launch)"
    r"|missing executable|initialization failed|an error happened during connection"
)
_INCOMPLETE = re.compile(r"(?i)internal (?:sanitizer|memcheck) error|didn't terminate successfully|might be incorrect")

_ADDRESS = re.compile(rf"(?:Address|Access to) ({_HEX})(?: is (.{{1,200}}))?")
_NEAREST = re.compile(rf"nearest allocation at ({_HEX}) of size ({_COUNT})")
_THREAD = re.compile(rf"[Tt]hread {_DIM}")
_BLOCK = re.compile(rf"in block {_DIM}")
_DEVICE_FRAME = re.compile(rf"(?:at |Device Frame: ?|(?:Read|Write) Thread {_DIM} at )(?P<place>.+)")
_RACE = re.compile(r"Race reported between (\w+) access at (.+)")
_RACE_PARTNER = re.compile(r"and (\w+) access at (.+?)(?: \[\d+ hazards?\])?$")
_PYTHON_FRAME = re.compile(r"Host Frame: ?(\S+) in (.+\.py|<[^<>]+>):(\d{1,9})$")
_NATIVE_FILE = re.compile(r"(?:^|\] )in (?:/\S*/)?([^\s/:]+)$")
_GRAPH_LAUNCH = re.compile(r"Host Frame: ?(?:cu(?:da)?GraphLaunch|at::cuda::CUDAGraph::replay)")
_OFFSET_FIRST = re.compile(rf"({_HEX})(?: in (.+))?$")
_OFFSET_LAST = re.compile(rf"[+:]({_HEX})$| \[({_HEX})\]$")
_FILE_FIRST = re.compile(r"((?:[A-Za-z]:)?[^:()<>]+):(\d{1,9}):(.+)")
_FILE_LAST = re.compile(r"(.+):(\d{1,9})$")


def read_sanitizer_text(lines: Iterable[tuple[int, str]]) -> SanitizerReport | None:
    """Takes the numbered lines that start with nine equals signs. None if they are another program's rules."""
    reader = TextReader()
    for number, line in lines:
        reader.feed(number, line)
    return reader.report()


class TextReader:
    def __init__(self) -> None:
        self.finished = False  # the closing summary was seen
        self.unprinted = 0  # errors beyond the sanitizer's print limit
        self.untracked: str | None = None  # why some launches went unchecked
        self._findings = FindingCollector()
        self._record: Record | None = None
        self._known = False  # the open record starts with a wording that only the sanitizer uses
        self._recognised = False
        self._refusal: str | None = None
        self._gaps: dict[str, None] = {}
        self._counted: tuple[int, int] | None = None  # a summary's number of errors, and its line

    def feed(self, number: int, line: str) -> None:
        rest = line[len(_PREFIX) : LONGEST_TEXT].rstrip()
        if not line.startswith(_PREFIX) or rest[:1].strip() or rest.endswith("=="):
            return
        text = rest.strip()
        if not text:
            self._close()
        elif self._record and not _HEADLINE.match(text) and (rest.startswith("  ") or _is_detail(text)):
            _add_detail(self._record, text)
        else:
            self._close()
            self._start(number, text)

    def report(self) -> SanitizerReport | None:
        self._close()
        if not self._recognised:
            return None
        findings, gaps = self._findings.all(), (*self._gaps, *self._findings.gaps())
        if self.unprinted:
            gaps += (Gap("abridged", f"compute-sanitizer left {self.unprinted} more errors unprinted."),)
        if self._counted and not (findings or self._refusal or self.untracked):
            errors, line = self._counted
            message = f"compute-sanitizer counted {errors} error(s), whose records are not in this text"
            findings = (SanitizerFinding(Outcome.ERROR, message, errors, line=line),)
        # One child that never used CUDA, or one unsupported GPU, does not undo what was found elsewhere.
        if self._refusal and any(finding.kernel and finding.outcome for finding in findings):
            return SanitizerReport(
                findings, None, (*gaps, Gap("remark", f"compute-sanitizer also said: {self._refusal}"))
            )
        return SanitizerReport(findings, self._refusal, gaps)

    def _start(self, number: int, text: str) -> None:
        severity = _SEVERITY.match(text)
        headline = text[severity.end() :] if severity else text
        if summary := _SUMMARY.match(text):
            self._add_summary(number, summary)
        elif _HEADLINE.match(headline) or (self._recognised and _EXCEPTION.match(headline)):
            self._open(number, headline, severity, known=True)
        elif _REFUSAL.search(headline) or (self._recognised and _VAGUE_REFUSAL.match(headline)):
            self._refusal = self._refusal or headline
        elif _INCOMPLETE.search(headline):
            if headline.startswith("Internal"):
                self.untracked = self.untracked or headline
            if len(self._gaps) < 10:
                self._gaps[Gap("remark", f"compute-sanitizer said: {headline}")] = None
        elif not _BANNER.match(text):
            self._open(number, headline, severity, known=False)
            return
        self._recognised = True

    def _open(self, number: int, headline: str, severity: re.Match[str] | None, known: bool) -> None:
        self._known = known
        self._record = record = Record(headline, line=number, block=_dim(_BLOCK.search(headline)))
        record.warning = severity is not None and severity[1].lower() not in ("error", "fatal")
        record.exception = _EXCEPTION.match(headline) is not None
        if race := _RACE.match(headline):
            record.device_frames.append(_device_frame(race[2]))
            record.headline = f"Race on shared memory between a {race[1].lower()}"

    def _add_summary(self, number: int, summary: re.Match[str]) -> None:
        self.finished = True
        count = int(summary[2])
        if summary[3]:
            self.unprinted += count
        elif count and summary[1] != "LEAK":
            self._counted = count, number

    def _close(self) -> None:
        record, self._record = self._record, None
        # A wording from a newer release is still a finding if it names a thread.
        if record and (self._known or record.thread):
            self._recognised = True
            self._findings.add(record)


def _is_detail(text: str) -> bool:
    """Pasting into a web page drops the indentation."""
    return text.startswith(
        ("at ", "by ", "and ", "Address ", "Access to ", "Saved host", "Host Frame", "Device Frame", "in /")
    )


def _add_detail(record: Record, text: str) -> None:
    if text.startswith(("Host Frame", "in /")):  # before 2025 a native frame's file had a line of its own
        record.launched_by = record.launched_by or _launcher(text)
        if (frame := _PYTHON_FRAME.match(text)) and len(record.python_frames) < MOST_FRAMES:
            record.python_frames.append(SourceLine(frame[2], int(frame[3]), frame[1]))
    elif address := _ADDRESS.match(text):
        record.address, record.reason = int(address[1], 16), address[2]
    elif nearest := _NEAREST.search(text):
        record.nearest = Allocation(int(nearest[1], 16), int(re.sub(r"\D", "", nearest[2])))
    elif text.startswith("by "):
        record.thread, record.block = _dim(_THREAD.search(text)), _dim(_BLOCK.search(text))
    elif partner := _RACE_PARTNER.match(text):
        if " and a " not in record.headline:
            source = _device_frame(partner[2]).source
            record.headline += f" and a {partner[1].lower()}" + (f" at line {source.line}" if source else "")
    elif place := _DEVICE_FRAME.match(text):
        second_party = place[1] is not None and bool(record.device_frames)
        if not second_party and len(record.device_frames) < MOST_FRAMES:
            record.thread = record.thread or _dim(_THREAD.search(text))
            record.device_frames.append(_device_frame(place["place"]))


def _launcher(text: str) -> str | None:
    """None for a frame that only passes a launch on."""
    if _GRAPH_LAUNCH.match(text):
        return BY_GRAPH
    native = _NATIVE_FILE.search(text)
    return native[1] if native and not re.fullmatch(RUNTIME_FILE, native[1]) else None


def _device_frame(text: str) -> DeviceFrame:
    """Reads `f(int)+0x50 in a.cu:5`, and the older `0x50 in a.cu:5:f(int)` and `a.cu:5:f(int) [0x50]`."""
    if old := _OFFSET_FIRST.match(text):
        return _file_first(old[2] or "", int(old[1], 16))
    function, found, place = text.rpartition(" in ")
    last = _FILE_LAST.match(place) if found else None
    function = function if last else text
    offset = _OFFSET_LAST.search(function)
    function = function[: offset.start()] if offset else function
    position = int(offset[1] or offset[2], 16) if offset else None
    if last:
        return DeviceFrame(function, position, SourceLine(last[1], int(last[2])))
    return _file_first(function, position)


def _file_first(text: str, offset: int | None) -> DeviceFrame:
    match = _FILE_FIRST.match(text)
    # cuda-memcheck repeats the function in brackets: `f(int) (f(int) : 0x50)`.
    function = (match[3] if match else text).partition(") (")
    source = SourceLine(match[1], int(match[2])) if match else None
    return DeviceFrame(function[0] + function[1][:1], offset, source)


def _dim(match: re.Match[str] | None) -> Dim3 | None:
    return (int(match[1]), int(match[2]), int(match[3])) if match else None
