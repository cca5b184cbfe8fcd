"""Which of the checks that were asked for ran, over all of a run's attempts. `ok` needs every one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from gpudoctor.diagnose.diagnosis import Check, CheckName, Diagnosis
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.run import DEEP_TOOLS, SIDES, Settings

NO_SANITIZER = "compute-sanitizer was not found. Run `pip install nvidia-cuda-sanitizer-api`, or set CUDA_HOME."
_NOT_NEEDED = "A failure was found first."
_NOT_REACHED = "gpudoctor was stopped first."
_UNSEEN = "No check ran: the program was not recorded, and was not seen on a GPU. If it uses one, give --sanitize."


def merged_checks(checks: Sequence[Check], failed: bool) -> tuple[Check, ...]:
    """One of each name. A pass needs a check to have run every time, and a failure only once."""
    names = dict.fromkeys(check.name for check in checks)
    return tuple(
        min((each for each in checks if each.name == name), key=lambda each: each.ran != failed) for name in names
    )


def with_deep_checks(merged: Diagnosis, attempts: Sequence[tuple[Settings, Diagnosis]]) -> Diagnosis:
    """Adds the checks that `--deep` never began, and withdraws `ok` if any did not run.

    A program that uses no GPU has nothing to check.
    """
    first, plain = attempts[0]
    if first.deep and plain.gpu_use_unknown and merged.outcome is Outcome.OK:
        return replace(merged, outcome=None, unable=_UNSEEN, obstacle="unchecked")
    if not first.deep or plain.backend != "cuda":
        return merged
    sides = {settings.guard for settings, _ in attempts if not settings.sanitize}
    unmade = [] if sides >= set(SIDES) else [Check("guard", False, _NOT_NEEDED if merged.failed else _NOT_REACHED)]
    reason = _NOT_NEEDED if merged.failed else NO_SANITIZER if first.lacks_sanitizer else _NOT_REACHED
    tools = {settings.sanitize for settings, _ in attempts}
    unmade += [Check(cast(CheckName, tool), False, reason) for tool in DEEP_TOOLS if tool not in tools]
    checks = merged_checks([*merged.checks, *unmade], merged.failed)
    checks = tuple(sorted(checks, key=lambda check: ("guard", *DEEP_TOOLS).index(check.name)))
    merged = replace(merged, checks=checks, deep=True)
    missing = next((check for check in checks if not check.ran), None)
    if missing is None or merged.outcome is not Outcome.OK:
        return merged
    return replace(
        merged, outcome=None, unable=f"Nothing failed, but not every check ran. {missing.reason}", obstacle="unchecked"
    )
