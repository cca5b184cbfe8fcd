"""Follows the errors that no rule knows. One counts only if nothing outlives it: the job or the log ends there."""

from collections import deque
from dataclasses import replace

from gpudoctor.evidence.cures import cure_for
from gpudoctor.evidence.log import rules
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.log.lines import LogLine
from gpudoctor.evidence.log.messages import read_complaint
from gpudoctor.evidence.outcome import Outcome

_REACH = 20  # lines between a complaint and the end that it led to, not counting a backtrace
_LAST_LINES = 3


class LastWords:
    def __init__(self) -> None:
        self._complaints: deque[LogEvent] = deque(maxlen=_REACH)  # since the last sign of life
        self._end = 0  # the latest one's line, plus its backtrace
        self.moved_on_at = 0  # the last line that hints that the program went on
        self._awaits_reason = False

    def follow(self, line: LogLine, text: str, rank: int | None) -> None:
        lowered = text.lower()
        is_reason, self._awaits_reason = self._awaits_reason, bool(rules.HEADING.fullmatch(lowered))
        if self._awaits_reason:
            return
        if complaint := read_complaint(text, "error" if is_reason else line.level, line.is_glog):
            if is_reason or line.number - self._end > _REACH:
                self._complaints.clear()
            self._complaints.append(replace(complaint, line=line.number, rank=rank))
            self._end = line.number
        elif not self._complaints or rules.NATIVE_FRAME.match(lowered):
            self._end += 1
        elif rules.SIGN_OF_LIFE.search(lowered) or rules.says_recovered(lowered):
            self._complaints.clear()
        elif lowered == "done" and len(self._complaints) > 1 and "gpu" in self._complaints[-1].text.lower():
            return  # a loop says so even if the GPU failed it on each input
        elif (line.level == "info" or rules.NEW_WORK.match(lowered)) and not rules.WINDING_DOWN.search(lowered):
            self.moved_on_at = line.number

    def reason_for(self, ending: LogEvent) -> LogEvent | None:
        """An abort says more than an exit status does, so it gives way only to a complaint with a topic."""
        reach = {"library": _LAST_LINES}
        near = [each for each in self._complaints if ending.line - each.line <= reach.get(each.role, _REACH)]
        near.sort(key=lambda each: (each.role == "handled", each.role == "library"))  # side issues come last
        reason = next(
            (each for each in near if ending.outcome is Outcome.ERROR or each.outcome is not Outcome.ERROR), None
        )
        reason = reason and self._behind(reason)
        if not reason and ending.text.startswith("*** Check failure") and self._complaints:  # glog's abort
            reason = replace(self._complaints[-1], outcome=ending.outcome)
        return replace(reason, role="failure") if reason and not (self._awaits_reason or cure_for(ending)) else None

    def at_end(self, lines: int) -> LogEvent | None:
        """With the role "ending" if the program said that it gave up, and "handled" if it may well have gone on."""
        if not self._complaints or lines - self._end > _REACH:
            return None
        is_last = lines - self._end <= _LAST_LINES
        if is_last and self._complaints[-1].role == "ending":
            return replace(self._behind(self._complaints[-1]), role="ending")
        final = [each for each in self._complaints if each.role != "handled" and each.line > self.moved_on_at]
        if not any(is_last or each.role != "library" for each in final):
            return replace(self._complaints[-1], role="handled")
        # The first with a topic, or else with a label: those after it tell what could then not be done.
        return replace(
            min(final, key=lambda each: (each.outcome is Outcome.ERROR, each.role == "library")), role="failure"
        )

    def _behind(self, last: LogEvent) -> LogEvent:
        """A bare "unable to load model" gives way to the first complaint about the model."""
        bare = rules.BARE_REFUSAL.search(last.text.lower()) if last.outcome is Outcome.ERROR else None
        reasons = (each for each in self._complaints if each.role != "handled")
        return next((each for each in reasons if bare["thing"] in each.text.lower()), last) if bare else last
