"""Follows a log's signs of life, to tell the errors that a program outlived from those that ended it."""

import re
from collections import deque
from dataclasses import replace

from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.log.lines import LogLine
from gpudoctor.evidence.log.messages import can_be_handled
from gpudoctor.evidence.log.rules import ALL_WORK_DONE, FINISHED, PROGRESS, SERVING
from gpudoctor.evidence.outcome import Outcome

_MOST_RANKS = 512
_GOING_ON = 3  # lines of progress after an error, which show that the program survived it
_LONG_AFTER = 50  # lines of any work, which show the same of an error that need not end a program
_UNSTUCK = "Thread is unstuck"  # XLA takes back its notice of a stall
LOST_WORKER = "DataLoader worker (pid"  # a signal that ended a child, not the process that tells of it
_THREAD_LEFT_RUNNING = "terminate called without an active exception"  # C++ says so of a thread that was not joined
_WORKER_REACH = 100  # lines from a worker's last words to the end of its parent's traceback
_FAILED_LINK = "cannot find -l"  # from a build that the job started, and may do without
_LOST_CONNECTION = ("BrokenPipeError", "ConnectionResetError", "EOFError")
_STEP = re.compile(r"\b(?:step|epoch|iter(?:ation)?|batch)\W{0,3}(\d+)")
_BAR = re.compile(r"\d(?:it/s|s/it)\b")


class Survival:
    def __init__(self) -> None:
        self._progress: dict[int | None, deque[int]] = {}
        self._work: deque[tuple[int, bool]] = deque(maxlen=_LONG_AFTER)  # each line, and whether it shows progress
        self._steps: deque[tuple[int, list[str]]] = deque(maxlen=_GOING_ON)  # each new one's line, and its numbers
        self._finished_at = self._done_at = self._unstuck_at = self._serving_at = 0

    def follow(self, line: LogLine, text: str, has_ended: bool) -> None:
        lowered = text.lower()
        is_progress = bool(PROGRESS.search(lowered))
        advances = is_progress or bool(_BAR.search(text))
        if (advances or line.level == "info") and not has_ended:
            self._work.append((line.number, advances))
        if is_progress and (step := _STEP.findall(lowered)) and not (self._steps and self._steps[-1][1] == step):
            self._steps.append((line.number, step))
        if ALL_WORK_DONE.search(lowered):
            self._done_at = line.number
        if _UNSTUCK in text:
            self._unstuck_at = line.number
        elif SERVING.search(lowered):
            self._serving_at = line.number
        elif FINISHED.search(lowered):
            self._finished_at = line.number
        elif is_progress and (line.rank in self._progress or len(self._progress) < _MOST_RANKS):
            self._progress.setdefault(line.rank, deque(maxlen=_GOING_ON)).append(line.number)

    def with_workers_excused(self, events: list[LogEvent]) -> list[LogEvent]:
        """A loader's worker may crash while it is being shut down. Its parent ignores that, or never hears of it.

        Only a job that goes on, or has ended well, shows that the crash was of that kind.
        """
        lost = [each for each in events if each.role == "handled" and LOST_WORKER in each.text]
        exits = [each for each in events if each.exit_status]

        def judged(event: LogEvent) -> LogEvent:
            if event.outcome is not Outcome.CRASH:
                return event
            last = event.last_line or event.line
            progress = (lines for rank, lines in self._progress.items() if event.rank in (None, rank))
            lines_since = max((sum(line > last for line in lines) for lines in progress), default=0)
            goes_on = lines_since > 1 or self._finished_at > last or self._is_done(last)
            if event in lost:
                return event if goes_on else replace(event, role="ending")
            if event.exception or event.exit_status:
                return event
            is_told = any(_follows(each, event.line) and event.rank in (None, each.rank) for each in lost)
            # An abort flushes no buffered output, but each of the other ranks may still print the step that it is in.
            has_stepped = lines_since == sum(line > last for line, _ in self._steps) == _GOING_ON
            is_untold = event.text == _THREAD_LEFT_RUNNING and not any(_follows(each, last) for each in exits)
            is_workers = goes_on if is_told else is_untold and has_stepped
            return replace(event, role="handled", outlived=True) if is_workers else event

        return [judged(event) for event in events]

    def _is_done(self, line: int) -> bool:
        """The job says that all its work is done, after the line or after its last progress."""
        worked_until = max((lines[-1] for lines in self._progress.values()), default=0)
        return self._done_at > min(worked_until, line)

    def in_hindsight(self, event: LogEvent, ended_at: int, failed_at: int) -> LogEvent:
        """`ended_at` is the last line that tells of an exit, and `failed_at` the last that tells of a new failure."""
        last = event.last_line or event.line
        # One line proves little: a buffered line, or a progress bar as it closes, often follows a traceback.
        progress = [line for line in self._progress.get(event.rank, ()) if line > last]
        is_stall = event.outcome is Outcome.HANG and event.role == "handled"
        if is_stall and (progress or max(self._unstuck_at, self._finished_at) > last):
            return replace(event, outlived=True)
        # As a finished job shuts down, its side threads lose the processes that they talk to.
        if event.ended_a_side_thread and event.exception in _LOST_CONNECTION and not ended_at and self._is_done(last):
            return replace(event, outlived=True, role="handled")
        # Output that was buffered follows a fatal error too, so it counts only after one that was caught on its way up.
        is_serving = self._serving_at > last and (event.was_caught or not event.stack)
        is_a_builds = _FAILED_LINK in event.text and not event.exception
        advanced = (event.was_caught or is_a_builds) and len(progress) == _GOING_ON
        worked_on = self._worked_on_after(event, last)
        goes_on = ended_at < event.line and (is_serving or advanced or worked_on)
        is_long_past = len(self._work) == _LONG_AFTER and last < self._work[0][0] and self._work[-1][0] < failed_at
        is_superseded = is_long_past and event.is_plain and not event.stack
        if not can_be_handled(event) or not (goes_on or worked_on or is_superseded or len(progress) > 1):
            return event
        # No handler prints the frames of `python -m`, and what it had buffered comes after them, "Done" too.
        is_fatal = event.role == "ending" or event.entry == "_run_module_as_main"
        resumed_at = progress[0] if progress and not worked_on else last
        survived = goes_on or (not is_fatal and self._finished_at > resumed_at)
        return replace(event, outlived=True, role="handled" if survived else event.role)

    def _worked_on_after(self, event: LogEvent, last: int) -> bool:
        """Long work excuses an error that need not end a program."""
        later = [advances for line, advances in self._work if line > last]
        is_notice = event.outcome is Outcome.ENVIRONMENT and not event.exception
        if len(later) < _LONG_AFTER or not (event.is_plain or is_notice):
            return False
        # A job that waits for its dead thread may still log, so any other error needs progress.
        need_not_end_it = not event.stack or event.was_caught or event.ended_a_side_thread
        return event.may_be_a_tools or (need_not_end_it and any(later))


def _follows(event: LogEvent, line: int) -> bool:
    return 0 < event.line - line < _WORKER_REACH
