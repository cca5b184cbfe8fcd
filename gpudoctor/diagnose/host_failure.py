"""Judge a run that failed with no fault on the device, and find the process that failed first."""

import logging
import signal
from collections.abc import Sequence
from dataclasses import replace

from gpudoctor.diagnose.device_fault import from_event, in_process
from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.endings import commands, hidden_failures, killed_commands
from gpudoctor.diagnose.exceptions import classify
from gpudoctor.diagnose.ranks import first_rank_to_fail, signal_name
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.process import CRASH_SIGNALS, Process
from gpudoctor.evidence.recorder.data import RecordedLaunch
from gpudoctor.evidence.run import Attempt

_log = logging.getLogger(__name__)
# A child that failed longer ago than this before the last one did was survived.
_SAME_FAILURE_S = 60.0
_HOST_FULL = "The host ran out of memory, and the kernel killed a process."
_SHELL_SIGNAL_BASE = 128


def find_host_failure(attempt: Attempt, logged: LogEvent | None) -> Diagnosis:
    last_words = logged if attempt.ending and attempt.log and logged is attempt.log.last_words else None
    logged = None if last_words else logged  # how the job ended is known, so they can only give the message
    recorded = first_rank_to_fail(attempt) or first_own_failure(attempt.processes)
    if recorded is not None:
        # An abort may have printed its reason, and a library's vague error may follow a plain one.
        explains = logged and logged.role == "failure" and logged.outcome not in (Outcome.ERROR, Outcome.CRASH)
        if logged and recorded.rank is not None and logged.rank != recorded.rank:
            explains = explains and logged.rank is None and logged.outcome is not Outcome.HANG
        is_vague = recorded.outcome is Outcome.CRASH or _is_library_error(recorded, attempt.processes)
        if logged and explains and is_vague and not logged.outlived:
            return replace(from_event(logged), rank=recorded.rank, host=recorded.host, pid=recorded.pid)
        return recorded
    killer = _fatal_signal(attempt.status)
    if attempt.killed_for_memory and (killer == signal.SIGKILL or not killer and _mentions_kill(logged)):
        return Diagnosis(Outcome.OUT_OF_MEMORY, _HOST_FULL)
    if killer and (logged is None or logged.outcome is Outcome.ERROR or logged.outlived):
        return Diagnosis(Outcome.CRASH, f"Killed by {signal_name(killer)}")
    if logged is not None and not (logged.outlived and attempt.status is not None):
        return from_event(logged)
    relay = next((each for each in attempt.processes if each.uncaught), None)
    if not attempt.status and relay and relay.uncaught:  # all that is known is its news of a child's failure
        return in_process(from_event(classify(relay.uncaught)), relay)
    if last_words:
        return from_event(replace(last_words, outcome=Outcome.ERROR, sticky=None, rank=None))
    status = attempt.status or next(
        (each.exit_status for each in attempt.processes if each.exit_status), attempt.status
    )
    return Diagnosis(Outcome.ERROR, f"Exit status {status}")


def find_hidden_failure(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    """The failure of a job whose exit status is 0, or was never seen."""
    failed = hidden_failures(attempt)
    if failed:
        _log.debug("nothing handled the failures of processes %s", [each.pid for each in failed])
        counted = set(map(id, failed))
        relevant = tuple(each for each in attempt.processes if id(each) in counted or not (each.crash or each.uncaught))
        diagnosis = find_host_failure(replace(attempt, processes=relevant), logged)
    elif attempt.killed_for_memory and attempt.status == 0 and (killed := killed_commands(attempt)):
        diagnosis = in_process(Diagnosis(Outcome.OUT_OF_MEMORY, _HOST_FULL), killed[0])
    elif logged is not None and _is_unprobed_crash(logged, attempt):
        diagnosis = from_event(logged)
    else:
        return None
    note = "The command exited 0 all the same. A shell script passes a failure on only with `set -eo pipefail`."
    return replace(diagnosis, notes=(*diagnosis.notes, note)) if attempt.status == 0 else diagnosis


def first_own_failure(processes: Sequence[Process]) -> Diagnosis | None:
    """The first crash or exception that is not merely the news of another process's."""
    failures = [(each, failure) for each in processes if (failure := _own_failure(each)) is not None]
    if not failures:
        return None
    ranks = [pair for pair in failures if pair[0].rank is not None]
    if not ranks and failures[0][0] is processes[0] and "DataLoader worker" not in (failures[0][1].message or ""):
        return failures[0][1]  # the program itself, which outlived whatever its children did
    latest = max(each.ended_at or 0.0 for each, _ in failures)
    recent = ranks or [pair for pair in failures if (pair[0].ended_at or latest) >= latest - _SAME_FAILURE_S]
    return min(recent, key=lambda pair: (pair[1].outcome is Outcome.HANG, pair[0].ended_at or 0.0))[1]


def last_launch(diagnosis: Diagnosis, attempt: Attempt) -> RecordedLaunch | None:
    """That of the process whose death is the verdict, where nothing else gives a line. Scripts also kill helpers."""
    has_line = diagnosis.surfaced_at or diagnosis.launched_at or diagnosis.kernel or diagnosis.sticky
    if diagnosis.outcome not in (Outcome.CRASH, Outcome.OUT_OF_MEMORY, Outcome.ERROR) or has_line:
        return None
    if diagnosis.pid is not None:
        dead = [each for each in attempt.processes if (each.host, each.pid) == (diagnosis.host, diagnosis.pid)]
    elif diagnosis.rank is None and (_fatal_signal(attempt.status) or _mentions_kill(diagnosis.log_event)):
        dead = [each for each in attempt.processes if each.probed and each.ancestors == ()]
        if not dead and not attempt.unprobed and killed_commands(attempt) == commands(attempt)[-1:]:
            dead = killed_commands(attempt)  # a shell passes on the status of its last command
    else:
        return None
    return dead[0].last_launch if len(dead) == 1 else None


def _is_unprobed_crash(event: LogEvent, attempt: Attempt) -> bool:
    """Of a CUDA program that is not Python, the shell's message may be all there is. Scripts also kill helpers."""
    is_fault = event.exit_status is None or -event.exit_status in CRASH_SIGNALS
    on_gpu = attempt.unprobed and attempt.backend == "cuda" and not any(each.crash for each in attempt.processes)
    return event.outcome is Outcome.CRASH and is_fault and not event.outlived and on_gpu


def _own_failure(process: Process) -> Diagnosis | None:
    event = classify(process.uncaught) if process.uncaught else None
    if event is not None and (event.role == "failure" or (event.role == "library" and process.rank is None)):
        return in_process(from_event(event), process)
    if process.crash is not None and event is None:
        return in_process(Diagnosis(Outcome.CRASH, process.crash.signal, surfaced_at=process.crash.stack), process)
    return None


def _is_library_error(diagnosis: Diagnosis, processes: Sequence[Process]) -> bool:
    return any(
        each.pid == diagnosis.pid and each.uncaught and classify(each.uncaught).role == "library" for each in processes
    )


def _fatal_signal(status: int | None) -> int | None:
    """A shell reports its child's signal as 128 plus its number."""
    if status is not None and status < 0:
        return -status
    relayed = (status or 0) - _SHELL_SIGNAL_BASE
    return relayed if relayed in (*CRASH_SIGNALS, signal.SIGKILL) else None


def _mentions_kill(event: LogEvent | None) -> bool:
    return event is not None and any(word in event.text for word in ("SIGKILL", "Killed", "exitcode: -9"))
