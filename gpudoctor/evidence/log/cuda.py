"""Finds the CUDA error that a line names, by name, text or number, and reads device assertions and Xids."""

import re
from dataclasses import dataclass, replace
from functools import cache

from gpudoctor.evidence import cuda_errors, xids
from gpudoctor.evidence.code import Dim3, Kernel, SourceLine
from gpudoctor.evidence.cuda_errors import CudaError
from gpudoctor.evidence.demangle import short_name
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.outcome import Outcome

_DEVICE_ASSERT = 710
# Other wordings: the driver's, older runtimes', and the frameworks' own.
_OTHER_TEXTS = {
    35: ("cuda driver version is insufficient", "nvidia driver on your system is too old"),
    46: ("all cuda-capable devices are busy or unavailable",),
    209: ("no kernel image is available",),
    214: ("uncorrectable ecc error",),
    220: ("uncorrectable nvlink error",),
    700: ("illegal memory access", "illegal address"),
    702: ("launch timed out",),
    710: ("device-side assert triggered", "device side assert triggered"),
    715: ("illegal instruction",),
    718: ("invalid pc",),
}
# The operating system and other libraries use these words too, so they count only beside a sign of CUDA.
_FEW_SPACES = 3
_COMMON_TEXTS = frozenset({"out of memory", "operation not permitted", "operation not supported"})
_UNMISTAKABLE_TEXTS = (
    *("illegal memory access", "unspecified launch failure", "device-side assert triggered", "misaligned address"),
    *("invalid configuration argument", "invalid device function", "invalid device ordinal", "hardware stack error"),
    *("uncorrectable nvlink error", "invalid program counter"),
)
_CUDA_REPORT = re.compile(
    r"cuda[a-z]{0,30}(?:[^\w/]{0,3}| (?:\w+ ){1,3})(?:err|fail|warn|assert|exception|status|call|success)"
    r"|gpuassert|\.cuh?\b|cuda\]|cuda: |cuda_(?:safe_call|check|error|success)\b|cuda runtime"
    r"|\bcu(?:da)?(?:mem|malloc|launch|ctx|stream|module|init|event|device|get|set|free|func|graph|host)"
    r"|(?:error|failed)\W{1,3}(?:\w+ ){0,2}cuda\b(?!:\d)|\bkernel\b[\w ]{0,40}(?:failed|error): "
)
_HOST_ADDRESS = re.compile(r"misaligned address:? (?:0x|\d)")  # UBSan's, and the kernel's on some processors
_OS_ERROR = re.compile(r"\[(?:errno|winerror) \d")
_NAME = re.compile(r"\b(?:cudaError[A-Z]\w+|CUDA_ERROR_\w+)")
_NUMBER = re.compile(
    r"(?:cuda ?(?:runtime |driver |api |kernel )*(?:error|failure|err|status|result)(?:_t)?|curesult|cudaapierror)"
    r"(?: with| no\.?| number)?\W{0,3}(?:(?:error[ _]?)?code\W{0,3})?(\d{1,3})(?![.%/]\w|\w)"
    r"|(?:\berr |\[)(\d{1,3})(?: != cuda_success|\] call to cu)"
    r"|\b(?:cuda(?!:\d)|cu(?=ctx|mem|launch|stream|module|init|event))\w{0,40}\b[^|]{0,100}?"
    r"(?:(?:failed with|returned)(?: error| status)?(?: code)?|failed\W{1,3}error|(?<!exit )\bcode)[ :=(]{1,3}"
    r"(\d{1,3})(?![.%/]\w|\w)"
    r"|error code \d+: (?:myelin|cask|cuda \w+) \(.{0,120}?failed \((\d{3})\)"  # TensorRT's own code comes first
    r"|(?:initialize the tma descriptor|myelin \(error) (7\d\d)\b"  # CUTLASS, TensorRT
)
# Numbers from before CUDA 10.1 that mean nothing else today.
_RETIRED_NUMBERS = frozenset({11, 30, 33, 38, 39, 48, 59, *range(70, 83)})

_TRIPLE = r"\[(\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\]"
_ASSERTION = re.compile(rf"block: {_TRIPLE}, thread: {_TRIPLE}:? Assertion(?: [`']?(.*?)(?:[`']? failed|$))?")
_ASSERTION_PLACE = re.compile(r"((?:[A-Za-z]:)?[^\s:]{1,400}):(\d{1,9}): (.*): $")
_DEBUGGER_KERNEL = re.compile(
    r"(?:triggered at PC 0x\w+ +(?=[A-Za-z_])|^#\d+ +(?:0x\w+ +in )?(?=.*<<<)|^coredump:\s+#\d+\s+0x\w+\s+)"
    r"(.+?)(?:<<<.*?)?(?: at (\S+):(\d{1,9}))?$"
)
_DEBUGGER_FOCUS = re.compile(
    r"CUDA kernel \d+, grid \d+, .{0,40}?block \((\d+),(\d+),(\d+)\), thread \((\d+),(\d+),(\d+)\)"
)
_FAILED_FUNCTION = re.compile(r"current device: -?\d+, in function (\S+) at (\S+):(\d{1,9})$")  # llama.cpp
_XID = re.compile(r"\bXid \([^)]{0,60}\): ?(\d{1,3})\b|\bNVRM: Xid\W{1,3}(\d{1,3})\b")
_EARLIER_XID = re.compile(r"caused by previous Xid (\d{1,3})\b")
_BAD_ADDRESS = re.compile(r"out of range addr|misaligned addr|illegal addr|mmu (?:fault|nack)|invalid addr", re.I)


@dataclass(frozen=True)
class NamedError:
    error: CudaError
    start: int


def find_cuda_error(text: str) -> NamedError | None:
    """A name is trusted before a text, and a text before a number, because the numbers changed in CUDA 10.1."""
    lowered = text.lower()
    named = [found for found in (_by_name(text), _by_text(lowered), _by_number(lowered)) if found]
    # Wrappers pass on a fault that they have no name for as "unknown".
    return next((found for found in named if found.error.number != 999), named[0] if named else None)


@cache
def _names() -> dict[str, CudaError]:
    return {name: error for error in cuda_errors.all_errors() for name in (error.name, error.driver_name) if name}


@cache
def _texts() -> tuple[tuple[str, CudaError], ...]:
    errors = {error.number: error for error in cuda_errors.all_errors()}
    texts = {error.text.lower().rstrip("."): error for error in reversed(errors.values())}
    texts.update({text: errors[number] for number, others in _OTHER_TEXTS.items() for text in others})
    return tuple(sorted(texts.items(), key=lambda pair: -len(pair[0])))


def _by_name(text: str) -> NamedError | None:
    known = (NamedError(_names()[name[0]], name.start()) for name in _NAME.finditer(text) if name[0] in _names())
    return next(known, None)


def _by_text(lowered: str) -> NamedError | None:
    for text, error in _texts():
        if text in lowered and not _HOST_ADDRESS.match(lowered, lowered.index(text)):
            distinct = text in _UNMISTAKABLE_TEXTS or (text.count(" ") >= _FEW_SPACES and text not in _COMMON_TEXTS)
            start = lowered.index(text)
            if distinct or (
                _CUDA_REPORT.search(lowered, max(0, start - 250), start + 150) and not _OS_ERROR.search(lowered)
            ):
                return NamedError(error, start)
    return None


def _by_number(lowered: str) -> NamedError | None:
    found = _NUMBER.search(lowered) if "cu" in lowered or "error code" in lowered or "tma" in lowered else None
    if not found:
        return None
    number = int(found[found.lastindex or 0])
    if found.lastindex == 3 and number < 100 and number not in (2, 35, 59, 77):
        return None  # a small number far from the word CUDA is more often an exit status
    error = cuda_errors.by_old_number(number) if number in _RETIRED_NUMBERS else cuda_errors.by_number(number)
    return NamedError(error, found.start()) if error else None


def read_assertion(text: str) -> LogEvent | None:
    if "thread: [" not in text:
        return None
    if not (found := _ASSERTION.search(text)):
        # A process writes an assertion in pieces, so those of several ranks may be shuffled together.
        return LogEvent(0, text, Outcome.DEVICE_ASSERT, _DEVICE_ASSERT, True) if "] Assertion `" in text else None
    kernel = None
    place = _ASSERTION_PLACE.search(text[: found.start()])
    if place and (place[3] != "unknown" or int(place[2])):
        name = place[3] if place[3] == "operator()" else short_name(place[3].split(" [with ")[0])
        kernel = Kernel(
            name=name,
            full_name=place[3] if place[3] != name else None,
            source=SourceLine(place[1], int(place[2])) if int(place[2]) else None,
            block=_triple(found, 1),
            thread=_triple(found, 4),
        )
    return LogEvent(0, text, Outcome.DEVICE_ASSERT, _DEVICE_ASSERT, True, kernel=kernel, assertion=found[7] or None)


def with_place(event: LogEvent, text: str) -> LogEvent:
    """Adds what a line below a CUDA error says of where it happened: cuda-gdb's kernel, or the function that failed."""
    if event.sticky and (found := _DEBUGGER_KERNEL.search(text)):
        kernel = event.kernel or Kernel("")
        source = kernel.source or (SourceLine(found[2], int(found[3])) if found[2] else None)
        return replace(event, kernel=replace(kernel, name=short_name(found[1]), full_name=found[1], source=source))
    if event.kernel and (focus := _DEBUGGER_FOCUS.search(text)):
        return replace(event, kernel=replace(event.kernel, block=_triple(focus, 1), thread=_triple(focus, 4)))
    found = None if event.stack else _FAILED_FUNCTION.search(text)
    return replace(event, stack=(SourceLine(found[2], int(found[3]), found[1]),)) if found else event


def _triple(found: re.Match[str], first: int) -> Dim3:
    return int(found[first]), int(found[first + 1]), int(found[first + 2])


def read_xid(text: str) -> LogEvent | None:
    found = _XID.search(text) if "Xid" in text else None
    if not found:
        return None
    event = _xid_event(int(found[1] or found[2]), text)
    if event.role == "handled" and (earlier := _EARLIER_XID.search(text)):
        # The clean-up floods the kernel's ring buffer, and is often all that is left of the Xid that it names.
        cause = _xid_event(int(earlier[1]), text)
        return event if cause.role == "handled" else replace(cause, role="ending")
    return event


def _xid_event(number: int, text: str) -> LogEvent:
    xid = xids.by_number(number)
    outcome = xid.outcome if xid else None
    if number == 13 and _BAD_ADDRESS.search(text):
        outcome = Outcome.ILLEGAL_ACCESS
    if number == 43:  # a trap or an assertion leaves this and nothing else
        return LogEvent(0, text, Outcome.CONTEXT_CORRUPTION, sticky=True, xid=number, role="ending")
    if outcome is None or "nonfatal" in text.lower().replace("-", ""):
        return LogEvent(0, text, Outcome.ERROR, xid=number, role="handled")
    kills_context = outcome in (Outcome.ILLEGAL_ACCESS, Outcome.CONTEXT_CORRUPTION)
    return LogEvent(0, text, outcome, sticky=True if kills_context else None, xid=number)
