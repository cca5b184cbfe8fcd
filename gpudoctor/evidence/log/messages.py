"""Judges one line by itself: does it report a failure, and of what kind?"""

import re
from dataclasses import replace
from functools import lru_cache

from gpudoctor.evidence.log import rules
from gpudoctor.evidence.log.cuda import find_cuda_error, read_assertion, read_xid
from gpudoctor.evidence.log.events import Collective, LogEvent, Role
from gpudoctor.evidence.log.lines import Level
from gpudoctor.evidence.outcome import Outcome

_LONGEST_MESSAGE = 500
_LONGEST_DETAIL = 2000
_LEAD_IN = 200
# Every failure has one of these in it, so other lines are spared the rules.
_SUSPECT = re.compile(
    r"err|fail|exce|cu[dbfst]|nccl|gpu|nv|xid|memory|alloc|time[d o]|abort|sig|fault|kill|assert|fatal|termin|exit|"
    r"corrupt|free|illegal|launch|interrupt|closed|hang|stuck|cancel|pani|triton|resource|device|driver|ptx|what\(|"
    r"not |stack|stalled|stopped|\*\*\*|unsupported|unable|unexpected|gloo|too m|oom|symbol|ggml|srun|sbatch|mpirun"
    r"|found|no such|no socket|connect|unres|got c|trap|bug:"
)
_EXCEPTION = re.compile(
    r"(?:[A-Za-z_][\w<>]*\.)*((?:[A-Z_]\w*)?(?:Error|Exception|Interrupt|Exit|[a-z]Timeout))(?:\(\w+\))?(?::(?: |$)|$)"
)
_LABELS = re.compile(r"(?:(?:cuda |[\w.]{0,80})error: )+(?:an? )?$")
# NCCL's "Last error:" is often followed by nothing.
_NO_REASON = re.compile(r"^Exception raised|^frame #|^\W|^\S+$|^During handling|^The above|Warning|it/s")
# pydantic's first line only counts what it refused. Servers such as vLLM check their settings with it.
_COUNTS_REFUSALS = re.compile(r"\d validation errors? for \S+$")
_REFUSAL = re.compile(r"(.+?) \[type=\w+, ")
# A failed build quotes the compiler's output, of which the first error tells why.
_FAILED_BUILD = re.compile(r"Error building extension|Ninja build failed")
_COMPILER_ERROR = re.compile(r"\S{1,300}(?:: (?:fatal )?error| (?:fatal|error) +): ")
_COMFYUI_REPORT = "**Exception Message:** "
_GUESS = re.compile(r"[^.:?]{1,80}\?(?!\S)")
_CLAUSE_END = re.compile(r"[:.!\]] ")
_WARNING = re.compile(r"(?<!nccl )(?:warning\b|\bwarn\b|\[w\])")
_LOW_LEVEL = re.compile(r"\b(?:INFO|DEBUG)\b")  # in a prefix whose form is not known
_FAILED_POD = re.compile(r"\bwarning +failed +(?:\d|<|pod/)")  # Kubernetes has no graver type of event than Warning
_NOT_A_LAUNCH = re.compile(r"nccl|allocator|cu(?:da)?(?:mem|malloc|host|free|event|stream|ipc|set|get(?!last))")
# Programs ask for these, or meet them while they exit.
_BENIGN_CUDA_ERRORS = frozenset({4, 600, 704})
_INVALID_VALUE = 1


def exception_name(text: str) -> str | None:
    """The type of the Python exception that the line states, going by its name alone."""
    found = _EXCEPTION.match(text)
    return found[1] if found and found[1] != "Error" else None


@lru_cache(maxsize=512)
def read_message(text: str, level: Level | None = None, raised: str | None = None) -> LogEvent | None:
    """`raised` is the exception's type when the line ends a traceback. The caller fills in line, rank and stack."""
    lowered = text.lower()
    if not raised and not _SUSPECT.search(lowered):
        return None
    if event := read_assertion(text) or read_xid(text):
        return replace(event, text=_excerpt(text, 0))
    exception = raised or exception_name(text) or ("Exception" if _COMFYUI_REPORT in text else None)
    own_words = rules.NOT_OWN_WORDS.split(lowered, 1)[0]
    event, start = _recognise(text[: len(own_words)], own_words)
    if event is None:
        if not raised and not (exception and ":" in text.rstrip(":")):
            return None
        event = LogEvent(0, text, Outcome.ERROR) if exception in rules.SLIPS else _by_topic(text, own_words)
    before = lowered[max(0, start - _LEAD_IN) : start]
    if not exception and (rules.HARMLESS.search(lowered) or _is_mention(before, lowered[start:])):
        return None
    # Under a traceback the exception was raised, whatever its text promises.
    fell_back = exception and not raised and can_be_handled(event) and rules.announces_fall_back(lowered)
    role = "handled" if fell_back or _was_survived(event, lowered, before, level, exception) else event.role
    event = replace(event, text=_excerpt(text, start), exception=exception, role=role)
    if event.outcome is Outcome.HANG and (call := rules.COLLECTIVE.search(lowered)):
        may_differ = call["kind"] and call["kind"].startswith(("alltoall", "scatter", "gather"))
        size = int(call["size"]) if call["size"] and not may_differ else None
        kind = call["kind"] and call["kind"].strip("_")
        return replace(event, collective=Collective(int(call["number"] or call["finished"]), kind, size))
    return _with_exit_status(event, own_words) if event.role == "ending" or event.outcome is Outcome.CRASH else event


def _with_exit_status(event: LogEvent, lowered: str) -> LogEvent:
    found = rules.EXIT_STATUS.search(lowered)
    if not found:
        return event
    status = int(found["status"]) if found["status"] else -int(found["signal"] or rules.SIGNALS[found["name"]])
    return replace(event, exit_status=status, root_cause="failed (exitcode" in lowered)


def continued(held: LogEvent, text: str, level: Level | None = None, is_wrapped: bool = False) -> LogEvent | None:
    """An error with one more line of its message, which becomes its text if it says more exactly what failed.

    None if the line reports a failure of its own.
    """
    event = (is_wrapped and _unwrapped(held, text)) or read_message(text, level)
    if _COUNTS_REFUSALS.search(held.text) and (refusal := _REFUSAL.match(text)) and (not event or event.is_plain):
        parts = (held.text, *held.detail.splitlines()[-1:], refusal[1])  # the line before names the field, if any
        return replace(held, text=_excerpt(": ".join(parts), 0))
    is_compilers = _FAILED_BUILD.search(held.text) and _COMPILER_ERROR.match(text)
    if is_compilers and (not event or event.is_plain):
        return replace(held, text=_excerpt(text, 0), detail=held.text + held.detail)
    is_announced = held.detail.endswith("Last error:")
    is_reason = is_announced and not _NO_REASON.search(text) and not rules.HARMLESS.search(text.lower())
    if is_reason and event is None:
        event = replace(held, text=_excerpt(text, 0))
    if event and event.role not in ("ending", "handled") and (is_reason or _says_more(event, held)):
        role = "handled" if held.role == "handled" and can_be_handled(event) else event.role
        return replace(event, exception=held.exception, stack=held.stack, role=role, detail=held.text + held.detail)
    is_part = event is None or text.startswith("nccl")  # torch explains NCCL's status on a line of its own
    return replace(held, detail=f"{held.detail}\n{text[:_LONGEST_MESSAGE]}"[-_LONGEST_DETAIL:]) if is_part else None


def _unwrapped(held: LogEvent, text: str) -> LogEvent | None:
    """The message so far as one line, since a break may fall in the middle of its telling words."""
    event = read_message(f"{held.text}{held.detail} {text}".replace("\n", " "))
    return event if event and event.role == "failure" and _says_more(event, held) else None


def _says_more(event: LogEvent, held: LogEvent) -> bool:
    if held.outcome is not Outcome.ERROR or held.cuda_error or event.outcome is Outcome.CRASH:
        return False
    return event.outcome is not Outcome.ERROR or bool(event.cuda_error) or held.role == "failure" != event.role


def read_complaint(text: str, level: Level | None, is_glog: bool) -> LogEvent | None:
    """A line that no rule knows and that sounds like an error.

    Its role is "ending" if it gives up, "handled" if programs often survive it, and "library" if it has no label.
    """
    lowered = text.lower()
    if text == "Terminated":  # a shell says so of helpers that its script stops too
        return LogEvent(0, text, Outcome.CRASH, role="library", exit_status=-rules.SIGNALS[lowered])
    found = rules.ERROR_LABEL.match(lowered) or rules.FAILURE_WORDS.search(lowered)
    if " " not in text or not (level == "error" or (found and not level)):
        return None
    lead = lowered[: found.end()] if found and not level else ""
    if (
        _WARNING.search(lead)
        or _LOW_LEVEL.search(text, 0, len(lead))
        or _is_mention(lead, "")
        or rules.HARMLESS.search(lowered)
        or rules.says_recovered(lowered)
    ):
        return None
    role: Role = "failure" if level or (found and found.re is rules.ERROR_LABEL) else "library"
    if role == "failure" and rules.GIVES_UP.search(lowered):
        role = "ending"
    elif (is_glog and not found) or rules.SIDE_ISSUE.search(lowered):
        role = "handled"
    return replace(_by_topic(text, lowered), text=_excerpt(text, 0), role=role)


def read_last_words(text: str, level: Level | None) -> LogEvent | None:
    """A complaint that gives up. The parser reads all complaints, and this is kept for callers of the first release."""
    complaint = read_complaint(text, level, is_glog=False)
    return complaint if complaint and complaint.role == "ending" else None


def _by_topic(text: str, lowered: str) -> LogEvent:
    on_topic = () if rules.OFF_TOPIC.search(lowered) else rules.TOPIC_RULES
    return _apply(on_topic, text, _GUESS.sub("", lowered))[0] or LogEvent(0, text, Outcome.ERROR)


def _recognise(text: str, lowered: str) -> tuple[LogEvent | None, int]:
    """The failure that the line names, and where."""
    event, start = _apply(rules.OVERRIDING_RULES, text, lowered)
    if event:
        return event, start
    if found := find_cuda_error(text):
        error = found.error
        refused_call = error.number == _INVALID_VALUE and _NOT_A_LAUNCH.search(lowered)
        thrown = exception_name(text) or lowered.startswith("what():")
        role: Role = "handled" if error.number in _BENIGN_CUDA_ERRORS and not thrown else "failure"
        outcome = Outcome.ERROR if refused_call else error.outcome
        return LogEvent(0, text, outcome, error.number, error.sticky, role=role), found.start
    return _apply(rules.RULES, text, lowered)


def _apply(rules: tuple[rules.Rule, ...], text: str, lowered: str) -> tuple[LogEvent | None, int]:
    for rule in rules:
        if found := rule.pattern.search(lowered):
            return LogEvent(0, text, rule.outcome, sticky=rule.sticky, role=rule.role), found.start()
    return None, 0


def _is_mention(before: str, rest: str) -> bool:
    clause = _CLAUSE_END.split(_LABELS.sub("", before))[-1]
    return bool(rules.QUOTATION.search(before) or rules.HEDGE.search(clause) or rules.SEQUEL.match(rest))


def can_be_handled(event: LogEvent) -> bool:
    """No program goes on after a dead context, broken hardware or a signal, whatever it prints."""
    return not event.sticky and event.xid is None and event.outcome not in (Outcome.HARDWARE, Outcome.CRASH)


def _was_survived(event: LogEvent, lowered: str, before: str, level: Level | None, exception: str | None) -> bool:
    if not can_be_handled(event):
        return False
    if level == "warning":
        return not (event.outcome is Outcome.OUT_OF_MEMORY and "kill" in lowered)
    if exception:
        return False
    is_warning = bool(_WARNING.search(before)) and not _FAILED_POD.search(lowered)
    return level == "info" or is_warning or rules.says_recovered(lowered) or bool(rules.NO_PROVIDER.search(lowered))


def _excerpt(text: str, start: int) -> str:
    if len(text) <= _LONGEST_MESSAGE:
        return text
    first = start - _LEAD_IN if start > _LONGEST_MESSAGE - 100 else 0
    last = first + _LONGEST_MESSAGE
    return ("..." if first else "") + text[first:last] + ("..." if last < len(text) else "")
