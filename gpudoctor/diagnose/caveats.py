"""The notes of a diagnosis: what was seen and not counted, and what could not be seen."""

from collections.abc import Iterator

from gpudoctor.diagnose import endings, obstacles, xid_blame
from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.log_cause import deepep_timeout_before, separate_failures
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.run import Attempt

_CONTAINED = 226
_MOST_SET_ASIDE = 3
_MOST_SEPARATE = 3
_UNFINISHED = ("cut-short", "running")


def caveats(diagnosis: Diagnosis, attempt: Attempt, printed: LogEvent | None) -> Iterator[str]:
    """`printed` is the first cause in the output, whether or not it was believed."""
    yield from attempt.log.gaps if attempt.log else ()
    if attempt.ending == "flooded":  # the sanitizer's own remarks are then of gpudoctor's doing
        yield "initcheck filled its report, and that run was ended early."
    elif attempt.sanitizer:
        yield from attempt.sanitizer.gaps
    yield from _set_aside(attempt)
    yield from xid_blame.uncounted(diagnosis, attempt)
    yield from _of_the_gpu(diagnosis, attempt)
    handled = [] if diagnosis.failed else list(endings.handled_notes(attempt))
    yield from handled
    if attempt.ending is None and diagnosis.outcome is Outcome.OK:
        yield from _of_a_clean_text(attempt)
    cause = diagnosis.log_event
    if attempt.ending is None and cause and cause.outlived and cause.role != "handled":
        yield "Progress follows this error. That may be buffered output, a later run, or this one going on."
    elif attempt.ending is None and attempt.log and cause:
        earlier = (each for each in attempt.log.events if each.outlived and each.line < cause.line)
        if first := next((each for each in earlier if each.role == "failure"), None):
            yield f"Line {first.line} shows an earlier error that work followed: {first.text}"
    if attempt.log and cause:
        yield from _of_later_runs(separate_failures(attempt.log, cause))
        if cause.sticky and (timeout := deepep_timeout_before(cause, attempt.log.events)):
            yield f"Line {timeout.line} shows a timeout in DeepEP. If that came first, this fault may follow from it."
    if attempt.ending is None or diagnosis.failed or not (diagnosis.judged or diagnosis.obstacle in _UNFINISHED):
        return
    # Programs log ordinary exceptions all day. One matters where the program's own exit status was not seen.
    is_unseen = any(each.exit_status is None for each in endings.commands(attempt)) and not handled
    if attempt.log and printed is attempt.log.last_words:
        printed = None  # only the end of the text spoke for it
    if printed is not None and (printed.outcome is not Outcome.ERROR or is_unseen or not diagnosis.judged):
        ending = f", but the {'command' if is_unseen else 'program'} ended well" if diagnosis.judged else ""
        yield f"Line {printed.line} of the output mentions a failure{ending}: {printed.text}"
    if diagnosis.judged:
        yield from _of_a_pass(diagnosis, attempt)


def _of_later_runs(events: list[LogEvent]) -> Iterator[str]:
    for event in events[-_MOST_SEPARATE:]:
        yield f"Line {event.line} may be another run's or rank's own error, or follow from this one: {event.text}"
    if len(events) > _MOST_SEPARATE:
        yield f"The same holds for {len(events) - _MOST_SEPARATE} more, from line {events[0].line}."


def _set_aside(attempt: Attempt) -> Iterator[str]:
    """Such a report can still be the program's own bug, as when torch sums a tensor that was left half filled."""
    findings = [each for each in (attempt.sanitizer.findings if attempt.sanitizer else ()) if each.set_aside]
    for finding in findings[:_MOST_SET_ASIDE]:
        yield f"Not counted, since copies and libraries' own kernels often draw this report: {obstacles.cite(finding)}."


def _of_the_gpu(diagnosis: Diagnosis, attempt: Attempt) -> Iterator[str]:
    if diagnosis.cuda_error == _CONTAINED and diagnosis.outcome is not Outcome.HARDWARE:
        yield "Error 226 follows a bad access to another GPU's memory, or a hardware error. Look for an Xid in dmesg."
    lacks_dump = any(each.pid == diagnosis.pid and each.recorded and not each.dump for each in attempt.processes)
    if diagnosis.outcome is Outcome.DEVICE_ASSERT and attempt.settings.arms_dump and lacks_dump:
        yield "There is no core dump, so the launch was not replayed. The driver gives up those of some assertions."
    if diagnosis.maybe_another_job:
        yield "The GPU is shared through MPS, where one client's fault reaches all, so this may be another job's."
    elif attempt.monitoring.mps:
        yield "The GPU is shared through MPS: a fault reaches every client, and no dump of a stuck kernel is taken."
    for gpu in attempt.monitoring.gpus_without_traffic:
        yield f"GPU {gpu} reports no memory traffic or power limit, so work cannot be told from a spinning kernel."


def _of_a_clean_text(attempt: Attempt) -> Iterator[str]:
    """Whoever pasted a log may have done so for an error that the program survived."""
    if attempt.log and (last := attempt.log.last_words):
        yield f"Line {last.line} is an unrecognised error near the end, and may be a failure: {last.text}"
    for event in attempt.log.events if attempt.log else ():
        is_notable = event.exception or event.cuda_error or event.outcome in (Outcome.ENVIRONMENT, Outcome.CRASH)
        if event.role == "handled" and event.outlived and is_notable:
            yield f"Line {event.line} shows an error that the program survived: {event.text}"
            return


def _of_a_pass(diagnosis: Diagnosis, attempt: Attempt) -> Iterator[str]:
    closings = [closing for process in attempt.processes for closing in process.closings]
    if diagnosis.found_no_gpu:
        yield "The program asked for a GPU, found none and went on without one, so nothing was checked on a GPU."
    if any(not closing.finished for closing in closings):
        yield "The GPU was still busy when the closing synchronize gave up, so its last work is unchecked."
    if any(not closing.settled for closing in closings):
        yield "The driver was still at work as the program ended, so a last fault may be unseen. Check with --no-dump."
    yield from (check.reason for check in diagnosis.checks if check.reason)
    if attempt.settings.guard and (unguarded := obstacles.unguarded_on_gpu(attempt)):
        yield f"Process {unguarded[0].pid} used the GPU without guard pages."
    yield from _of_the_share_guarded(attempt)
    if attempt.settings.guard and attempt.settings.sanitize == "initcheck":
        yield "Under guard pages initcheck sees only the first tensor in each piece of memory."
    if attempt.unprobed and attempt.backend == "cuda" and not closings:
        yield "The probe could not enter the program, so its last work on the GPU may be unchecked."


def _of_the_share_guarded(attempt: Attempt) -> Iterator[str]:
    summaries = [each.guard_summary for each in attempt.processes if each.guard_summary]
    paged, in_slabs = sum(each.paged for each in summaries), sum(each.in_slabs for each in summaries)
    if in_slabs:
        yield (
            f"Small tensors were too many for a page each, so {100 * paged // (paged + in_slabs)}% of "
            f"{paged + in_slabs:,} allocations had guard pages. The rest lay between patterns, which show only writes."
        )
    if left_out := sum(each.left_out for each in summaries):
        yield (
            f"{left_out:,} of {paged + in_slabs + left_out:,} allocations had no guard pages: those in a graph, a "
            "pool or a context of the program's own, on a per-thread stream, or with no room."
        )
