"""Finds the cure whose signs a failure shows. With no sign there is no guess."""

import logging
from dataclasses import replace

from gpudoctor.diagnose.collectives import compare_collectives
from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.exceptions import classify
from gpudoctor.diagnose.log_cause import first_cause, follows_from
from gpudoctor.evidence.cures import Cure, cure_for, cure_table
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.run import Attempt

log = logging.getLogger(__name__)


def find_cures(diagnosis: Diagnosis, attempt: Attempt) -> tuple[Cure, ...]:
    """Only the failure itself is matched, never an error that the program survived or one that followed."""
    if not isinstance(diagnosis.verdict, Outcome) or not diagnosis.failed:
        return ()
    if any(each.odd_one_out and not each.late for each in diagnosis.collectives):
        return (cure_table()["mismatched-collectives"].cure,)
    failure = _as_event(diagnosis, diagnosis.verdict, attempt)
    cure = _from_other_evidence(failure, attempt) or _from_printed_reason(failure, attempt) or cure_for(failure)
    log.debug("cure for %r: %s", failure.text, cure and cure.name)
    # Its advice is to run under gpudoctor and find the kernel.
    is_done = cure and cure.name == "kernel-fault-xid" and (diagnosis.kernel or attempt.ending)
    return (cure,) if cure and not is_done else ()


def _as_event(diagnosis: Diagnosis, outcome: Outcome, attempt: Attempt) -> LogEvent:
    """The failure with what the diagnosis leaves out: the rest of its message, and the status that it ended with."""
    raised = (classify(process.uncaught) for process in attempt.processes if process.uncaught)
    event = diagnosis.log_event or next((each for each in raised if each.text == diagnosis.message), None)
    if event is None:
        ended = attempt.log.events if attempt.log and diagnosis.rank is not None else ()
        statuses = (each.exit_status for each in ended if each.rank == diagnosis.rank and each.exit_status)
        # A process that crashed by itself has a stack, whatever signal then ended the job.
        status = None if diagnosis.surfaced_at else next(statuses, attempt.status)
        event = LogEvent(0, diagnosis.message or "", outcome, exit_status=status)
    return replace(event, outcome=outcome, cuda_error=diagnosis.cuda_error, sticky=diagnosis.sticky, xid=diagnosis.xid)


def _from_printed_reason(failure: LogEvent, attempt: Attempt) -> Cure | None:
    """NCCL raises a vague error and prints its reason. torch finds no GPU, and warns of the reason."""
    reason = first_cause(attempt.log)[0] if attempt.log and not failure.line else None
    if reason is None or reason.outlived or reason.text == failure.text:
        return None
    is_nccls = failure.role in ("library", "peer") and "nccl" in f"{reason.text}{reason.detail}".lower()
    is_cudas = failure.outcome is reason.outcome is Outcome.ENVIRONMENT and reason.cuda_error and not failure.cuda_error
    cure = cure_for(reason) if is_nccls or is_cudas or follows_from(failure, reason) else None
    return cure and replace(cure, seen=reason.text)


def _from_other_evidence(failure: LogEvent, attempt: Attempt) -> Cure | None:
    if failure.outcome is Outcome.OUT_OF_MEMORY and attempt.killed_for_memory and not failure.exception:
        return cure_table()["host-memory"].cure
    if failure.outcome is Outcome.HANG and attempt.log and (mismatch := compare_collectives(attempt.log.events)):
        return replace(cure_table()["mismatched-collectives"].cure, seen=mismatch.description)
    return None
