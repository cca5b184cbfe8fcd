"""Picks the cause out of a log's errors. The first one printed is often only the first to be noticed."""

import logging
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gpudoctor.diagnose.collectives import compare_collectives, truncated_message, without_false_timeouts
from gpudoctor.evidence.cures import cure_for
from gpudoctor.evidence.log.events import Log, LogEvent
from gpudoctor.evidence.outcome import Outcome

_NO_DEVICE, _NVLINK_ERROR, _PEER_ACCESS_ERROR, _LAUNCH_FAILURE = 100, 220, 226, 719
_LINK_XIDS = (74, *range(144, 151))
_EXPLANATION_REACH = 60  # lines between a warning and the library error that it explains
_LAST_LINES = 3
_LASTING = 5  # repeats of a notice. vLLM prints one a minute, also while it compiles
_XLA_STALL = "This thread has been waiting"  # XLA also reports the end of the wait, so one open notice is enough
_CHAINED = "above exception"  # Python's words between two tracebacks of one process
_MAY_BE_A_SYMPTOM = re.compile(r"\b(?:cuda|gpus?|after \d+ (?:attempts|retries|tries))\b", re.IGNORECASE)
# Words of an error, and of the caught one that it follows from. DDP cannot go on from a step that was cut short.
_AFTERMATHS = {"finished reduction in the prior": "out of memory", "ExecutionProvider": "libonnxruntime_providers"}
_FIRMWARE_TIMEOUT = re.compile(r"GSP Timeout|waiting for RPC response")
_ABSURD_SIZE = "more than 1EB"
_REFUSALS = (Outcome.OUT_OF_MEMORY, Outcome.LAUNCH_ERROR, Outcome.ENVIRONMENT)


def first_cause(log: Log) -> tuple[LogEvent | None, tuple[LogEvent, ...]]:
    """The cause and its victims. No cause means that the text shows no failure."""
    reasons = [e for e in log.events if e.role == "failure" and not e.outlived and e.cuda_error != _PEER_ACCESS_ERROR]
    events = [event for event in log.events if event.role != "handled" and not _lost_a_peer(event, reasons)]
    events = [event for event in without_false_timeouts(events) if not _is_deepeps_trap(event, events)]
    last_waits = {event.rank: event.line for event in events if event.outcome is Outcome.HANG}
    current = [event for event in events if not _was_left_behind(event, last_waits.get(event.rank, 0))]
    last_words = log.last_words if log.last_words and log.last_words.role != "handled" else None
    lasting = current if last_words else events
    cause = _gpu_fault(log, events) or _other_cause(log, current) or _other_cause(log, lasting) or _last_warning(log)
    if cause is None:
        return last_words, ()
    cause = _before_buffered_output(log, cause, events) or cause
    mismatch = compare_collectives(events) if cause.outcome is Outcome.HANG else None
    odd = mismatch.odd if mismatch else None
    logging.getLogger(__name__).debug("of %d errors, line %d is the cause", len(events), (odd or cause).line)
    apart = {odd or cause, *separate_failures(log, odd or cause)}
    victims = tuple(event for event in log.events if event not in apart and _is_victim(event, odd or cause))
    return odd or _completed(cause, events), victims


def separate_failures(log: Log, cause: LogEvent) -> list[LogEvent]:
    """The new errors with which a script ends again, after the cause has ended it once.

    They may be of a later run in the same file, or of a stage that the cause doomed. The text does not say.
    Another rank is of the same run, until a launcher has reported that run's end.
    """
    raised = [event for event in log.events if event.stack and event.line >= cause.line and event.role != "handled"]
    end = next((event for event in raised if _CHAINED not in event.detail), None)
    if end is None or (script := _script_ended_by(end)) is None:
        return []
    known = {_identity(event) for event in raised if event.line <= end.line}
    exits = (event.line for event in log.events if event.role == "ending" and event.exit_status)
    over_at = next((line for line in exits if line > end.line), log.lines)
    later = (event for event in raised if event.rank == end.rank or event.line > over_at)
    new = [event for event in later if _is_own_error(event) and _identity(event) not in known]
    return new if script in map(_script_ended_by, new) else []


def _is_own_error(event: LogEvent) -> bool:
    return event.exception == "KeyboardInterrupt" or (event.role == "failure" and event.outcome is not Outcome.HANG)


def _script_ended_by(event: LogEvent) -> str | None:
    scripts = (frame.file for frame in event.stack if frame.function == "<module>")
    return next(scripts, None) if _ended_its_process(event) else None


def _identity(event: LogEvent) -> Hashable:
    """One GPU error surfaces at any line, but two plain errors of one type are told apart by theirs."""
    return _kind(event), event.stack[-1] if event.outcome is Outcome.ERROR and not event.cuda_error else None


def _before_buffered_output(log: Log, ending: LogEvent, events: Sequence[LogEvent]) -> LogEvent | None:
    """Processes flush their output as they end, so progress may stand between a traceback and the exit status."""
    if (ending.role, ending.outcome) != ("ending", Outcome.ERROR) or ending.stack or cure_for(ending):
        return None
    uncaught = [event for event in events if event.outlived and _ended_its_process(event)]
    return _other_cause(log, [event for event in uncaught if ending.rank is None or event.rank in (None, ending.rank)])


def _ended_its_process(event: LogEvent) -> bool:
    return bool(event.stack) and not (event.was_caught or event.ended_a_side_thread)


def _completed(cause: LogEvent, events: Sequence[LogEvent]) -> LogEvent:
    """With a rank only if no other fails alike and it was not merely waiting, and with the stack of a repeat."""
    ranks = {event.rank for event in (cause, *events) if _kind(event) == _kind(cause)} - {None}
    waited = cause.role == "peer" or (cause.outcome is Outcome.HANG and not cause.sticky)
    repeats = (event for event in events if event.stack and (event.text.partition(": ")[2][:80] or "\n") in cause.text)
    rank = cause.rank if cause.role == "ending" else min(ranks, key=str) if len(ranks) == 1 and not waited else None
    return replace(cause, rank=rank, stack=cause.stack or next(repeats, cause).stack)


def _kind(event: LogEvent) -> Hashable:
    return event.outcome, event.role, event.cuda_error or event.exception


def _earliest(events: Sequence[LogEvent]) -> LogEvent | None:
    """Where many ranks fail alike and one fails otherwise, that one comes first, whenever it printed."""
    alike = {event.rank for event in events if _kind(event) == _kind(events[0])}
    not_odd = {None, *alike}
    others = [event for event in events if event.rank not in not_odd and event.outcome is not Outcome.HANG]
    is_odd = len(alike - {None}) > 1 and len({event.rank for event in others}) == 1
    return others[0] if is_odd else next(iter(events), None)


def _lost_a_peer(event: LogEvent, reasons: Sequence[LogEvent]) -> bool:
    """A GPU gets error 226 when one whose memory it uses goes away, so any reason for that comes first.

    A timeout is no such reason if it comes later, nor is a plain error, which is then the launcher's own.
    """
    return event.cuda_error == _PEER_ACCESS_ERROR and any(
        other.line < event.line or not (other.rank == event.rank or other.outcome is Outcome.HANG or other.is_plain)
        for other in reasons
    )


def deepep_timeout_before(event: LogEvent, events: Sequence[LogEvent]) -> LogEvent | None:
    timeouts = (each for each in events if each.outcome is Outcome.HANG and "deepep" in each.text.lower())
    return next((each for each in timeouts if each.line < event.line), None)


def _is_deepeps_trap(event: LogEvent, events: Sequence[LogEvent]) -> bool:
    """DeepEP's kernels print that they have waited too long, and then end themselves with a trap."""
    return event.cuda_error == _LAUNCH_FAILURE and deepep_timeout_before(event, events) is not None


def _is_gpu_fault(event: LogEvent) -> bool:
    return event.role == "failure" and bool(event.sticky or event.xid or event.outcome is Outcome.HARDWARE)


def _waited_for_a_broken_gpu(event: LogEvent, events: Sequence[LogEvent]) -> bool:
    """Once a GPU or a link has failed, the driver's calls to the firmware time out, on other GPUs too."""
    if event.outcome is not Outcome.HARDWARE or not _FIRMWARE_TIMEOUT.search(event.text):
        return False
    broken = (each for each in events if each.xid and each.outcome is Outcome.HARDWARE and _is_gpu_fault(each))
    return any(each.line < event.line and not _FIRMWARE_TIMEOUT.search(each.text) for each in broken)


def _is_vague(event: LogEvent) -> bool:
    """Any fault can come back as error 719, and the neighbours of a broken GPU see only a broken link."""
    is_bare_xid = event.xid is not None and "illegal instruction" not in event.text.lower()
    is_vague_fault = event.cuda_error in (_LAUNCH_FAILURE, _PEER_ACCESS_ERROR) or is_bare_xid
    is_link = event.cuda_error == _NVLINK_ERROR or event.xid in _LINK_XIDS
    return is_link or (event.outcome is Outcome.CONTEXT_CORRUPTION and is_vague_fault)


def _gpu_fault(log: Log, events: Sequence[LogEvent]) -> LogEvent | None:
    faults = [event for event in events if _is_gpu_fault(event) and not _waited_for_a_broken_gpu(event, events)]
    fault = _earliest([event for event in faults if not _is_vague(event)] or faults)
    if fault and (fault.xid or fault.rank is not None or _is_vague(fault)):
        # Broken hardware makes other GPUs fault, and they may well report first.
        broken = (each for each in faults if each.outcome is Outcome.HARDWARE)
        fault = min(broken, key=_is_vague, default=fault)
    if fault and fault.outcome is Outcome.HARDWARE and not (fault.xid or fault.cuda_error):
        # An Xid says more than the driver's other lines, or nvidia-smi's.
        xids = [each for each in faults if each.xid and each.outcome is fault.outcome and not _is_vague(each)]
        cure = cure_for(fault)
        fault = min(xids, key=lambda each: cure_for(each) != cure, default=fault)
    finding = _sanitizer_finding(log)
    # The device's own assertion text is buffered, and often comes out after the error that it caused.
    if any(event and event.outcome is Outcome.DEVICE_ASSERT for event in (fault, finding)):
        fault = next((event for event in faults if event.assertion), fault)
    if fault and (fault.assertion or fault.outcome is Outcome.HARDWARE):
        return finding if finding and finding.line < fault.line and finding.outcome is not fault.outcome else fault
    return finding if finding and (finding.sticky or not fault) else fault


def _sanitizer_finding(log: Log) -> LogEvent | None:
    for found in sorted(log.sanitizer.findings if log.sanitizer else (), key=lambda finding: not finding.fatal):
        if found.outcome:
            event = LogEvent(found.line or 1, found.message, found.outcome, found.cuda_error, found.fatal)
            return replace(event, kernel=found.kernel, count=found.count)
    return None


def _was_left_behind(event: LogEvent, last_wait_line: int) -> bool:
    """A rank that goes on to wait in a collective did not die of its earlier exception."""
    is_ranks_error = event.outcome is Outcome.ERROR and event.rank is not None
    return event.outlived or (is_ranks_error and last_wait_line > event.line)


def _other_cause(log: Log, events: Sequence[LogEvent]) -> LogEvent | None:
    failures = [event for event in events if event.role == "failure" and not _ran_on_garbage(event, events)]
    if refusal := _earliest([event for event in failures if event.outcome in _REFUSALS or event.cuda_error]):
        is_symptom = refusal.outcome is Outcome.ENVIRONMENT and not refusal.cuda_error
        return _explanation(log, refusal, (Outcome.ENVIRONMENT,) * is_symptom) or refusal
    library, first = next((event for event in events if event.role == "library"), None), _earliest(failures)
    if earlier := next((event for event in events if _is_from_outside(event, first or library)), None):
        return earlier
    if library and not (first and _stops_peers(first, library)):
        return _explanation(log, library, _REFUSALS) or library
    if first and (caught := _caught_before(log, first)):
        return caught
    if first and first.outcome is Outcome.ERROR and _MAY_BE_A_SYMPTOM.search(first.text):
        return _explanation(log, first, (Outcome.ENVIRONMENT,)) or first
    if first and first.outcome is Outcome.CRASH and "exit status" in first.text:  # its parent may well report first
        return next((each for each in failures if each.outcome is first.outcome and "exit" not in each.text), first)
    return first or truncated_message(events) or _without_a_culprit(events)


def _ran_on_garbage(event: LogEvent, events: Sequence[LogEvent]) -> bool:
    """A collective that timed out is aborted, and its rank may go on to take what it left for a size."""
    earlier = (each for each in events if each.collective and each.collective.kind and each.line < event.line)
    return event.outcome is Outcome.OUT_OF_MEMORY and any(
        _ABSURD_SIZE in event.text or (event.rank is not None and event.rank == each.rank) for each in earlier
    )


def _is_from_outside(event: LogEvent, failure: LogEvent | None) -> bool:
    """A signal to the whole job makes its ranks fail in any way, and a dead link makes them time out.

    A job that reached its time limit did not end at a tool's error.
    """
    if event.outcome is Outcome.TIMEOUT and failure and failure.may_be_a_tools and not cure_for(failure):
        return True
    if event.exception == "KeyboardInterrupt" and failure and _is_a_later_run(failure, event):
        return False
    cure = cure_for(event) if failure and event.role != "failure" and event.line < failure.line else None
    explains = ("outside signal", "network") if failure and failure.outcome is Outcome.HANG else ("outside signal",)
    return cure is not None and cure.origin in explains


def _is_a_later_run(failure: LogEvent, ending: LogEvent) -> bool:
    """A program cannot end twice. The clean-up that an exception sets off can fail, and so can a parent or a peer."""
    is_chained = _CHAINED in ending.detail
    was_a_worker = ending.entry == "_bootstrap"
    is_same_job = is_chained or was_a_worker or failure.rank != ending.rank
    return _ended_its_process(ending) and _ended_its_process(failure) and not is_same_job


def _stops_peers(failure: LogEvent, library: LogEvent) -> bool:
    is_earlier = failure.line < library.line
    if "nccl" in library.text.lower():
        return is_earlier or (failure.rank != library.rank and failure.outcome is not Outcome.HANG)
    return is_earlier and failure.outcome is not Outcome.ERROR


def _explanation(log: Log, failure: LogEvent, outcomes: Sequence[Outcome]) -> LogEvent | None:
    """Programs and libraries fail to start, in words of their own, just after a warning that CUDA refused them."""
    warnings = (event for event in log.events if event.cuda_error and event.outcome in outcomes)
    return next((event for event in warnings if 0 <= failure.line - event.line <= _EXPLANATION_REACH), None)


def follows_from(failure: LogEvent, caught: LogEvent) -> bool:
    """Whether the failure is a known sequel of an error that the program caught, and made no progress after."""
    condition = failure.stack[-1].text if failure.stack and failure.exception == "AssertionError" else ""
    is_sequel = any(
        words in f"{failure.text} {condition}" and sign in caught.text for words, sign in _AFTERMATHS.items()
    )
    return is_sequel and caught.role == "handled" and not caught.outlived


def _caught_before(log: Log, failure: LogEvent) -> LogEvent | None:
    near = (each for each in log.events if 0 <= failure.line - (each.last_line or each.line) <= _EXPLANATION_REACH)
    return next((each for each in near if follows_from(failure, each)), None)


def _without_a_culprit(events: Sequence[LogEvent]) -> LogEvent | None:
    """Only lost peers and endings are left. A rank that ended without missing a peer is the one that they missed."""
    peers = sorted((event for event in events if event.role == "peer"), key=lambda event: not cure_for(event))
    endings = [event for event in events if event.role == "ending"]
    endings.sort(key=lambda event: (not cure_for(event), event.outcome is Outcome.ERROR))
    waiting = {event.rank for event in peers}
    silent = [event for event in endings if event.rank is not None and event.rank not in waiting]
    silent = silent if peers and None not in waiting else []
    timeouts = [event for event in endings if event.outcome is Outcome.TIMEOUT]
    return next(iter(timeouts + silent + peers + endings), None)


def _last_warning(log: Log) -> LogEvent | None:
    """A broken driver or a stuck worker may only draw warnings. A log that stops there was saved for them."""
    for event in log.events:
        is_broken_driver = "CUDA initialization" in event.text and event.cuda_error not in (None, _NO_DEVICE)
        is_lasting = (event.count >= _LASTING or _XLA_STALL in event.text) and not event.outlived
        is_stuck = is_lasting and (event.outcome is Outcome.HANG or "NV_ERR_NO_MEMORY" in event.text)
        if log.lines - (event.last_line or event.line) <= _LAST_LINES and (is_broken_driver or is_stuck):
            return event
    return None


def _is_victim(event: LogEvent, cause: LogEvent) -> bool:
    if event.role == "handled":
        return event.xid is not None and cause.xid is not None and event.line > cause.line
    if event.outcome is Outcome.HARDWARE and cause.outcome is not Outcome.HARDWARE:
        return False
    if event.line >= cause.line:
        return True
    return not event.outlived and (event.role != "failure" or _is_gpu_fault(event) or event.outcome is Outcome.HANG)
