"""One diagnosis from several attempts at the same program."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from gpudoctor.diagnose.causes import negative_index
from gpudoctor.diagnose.checks import merged_checks, with_deep_checks
from gpudoctor.diagnose.diagnosis import Diagnosis
from gpudoctor.diagnose.frames import own_frame, place
from gpudoctor.diagnose.judge import diagnose
from gpudoctor.diagnose.recorded import with_site
from gpudoctor.diagnose.verdict import Interrupted, Skipped, Unable, unreachable
from gpudoctor.evidence.code import Kernel
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.run import Run, Settings

_log = logging.getLogger(__name__)
_TORCH_ROUNDING = 512  # of a block's size, which stands in for its tensor's where no variable holds it
_UNNAMED = "unknown"  # what the assertions of torch.compile's kernels print as their function


def diagnose_run(run: Run) -> Diagnosis:
    return merge_attempts([(attempt.settings, diagnose(attempt, run.versions)) for attempt in run.attempts])


def merge_attempts(attempts: Sequence[tuple[Settings, Diagnosis]]) -> Diagnosis:
    """The first failure, with what later attempts learned about that same failure."""
    late = [settings for settings, diagnosis in attempts if ran_out(settings, diagnosis, attempts[0][0])]
    timely = [pair for pair in attempts if not ran_out(*pair, attempts[0][0])]
    # A tool that met an obstacle is tried again in another way, and then only its notes count.
    last_try = {settings.sanitize: settings for settings, _ in attempts if settings.sanitize}
    counted = [pair for pair in timely if pair[1].judged or last_try.get(pair[0].sanitize or "", pair[0]) == pair[0]]
    notes = tuple(dict.fromkeys(note for _, each in timely for note in each.notes))
    merged = _merged_failure(counted) or replace(_merged_passes(counted), notes=notes)
    checks = [check for _, diagnosis in counted for check in diagnosis.checks]
    checks += [
        replace(check, ran=False, reason=_ran_out_text(settings))
        for settings, each in attempts
        if settings in late
        for check in each.checks
    ]
    merged = replace(
        merged,
        notes=(*merged.notes, *map(_ran_out_text, late)),
        stream_races=merged.stream_races or attempts[0][1].stream_races,
        checks=merged_checks(checks, merged.failed),
        seconds=round(sum(each.seconds or 0.0 for _, each in attempts), 2) or None,
        interrupted=any(each.interrupted for _, each in attempts),
    )
    return with_deep_checks(with_site(merged, attempts[0][1].sites), attempts)


def ran_out(settings: Settings, diagnosis: Diagnosis, first: Settings) -> bool:
    """Whether a rerun was ended by a limit that the program does not have, or that only the sanitizer made it miss."""
    is_unfair = settings.timeout != first.timeout or settings.sanitize != first.sanitize
    return diagnosis.outcome is Outcome.TIMEOUT and is_unfair


def same_kernel(first: Diagnosis, second: Diagnosis) -> bool:
    """True as well when either kernel is not known. Tools differ in how much of the namespace they print."""
    # An assertion prints the function that holds it, which need not be the kernel that a dump names.
    if first.outcome is Outcome.DEVICE_ASSERT and first.message == second.message and _is_printed(first, second):
        return True
    names = {each.kernel.name.rpartition("::")[2] for each in (first, second) if each.kernel}
    return len(names - {_UNNAMED}) <= 1


def _is_printed(*diagnoses: Diagnosis) -> bool:
    """Whether one of the kernels is known only from the output, and so has no grid."""
    return any(each.kernel and each.kernel.grid is None for each in diagnoses)


def _merged_passes(attempts: Sequence[tuple[Settings, Diagnosis]]) -> Diagnosis:
    return next((each for _, each in attempts if not each.judged), attempts[0][1])


def _merged_failure(attempts: Sequence[tuple[Settings, Diagnosis]]) -> Diagnosis | None:
    first = next((index for index, (_, each) in enumerate(attempts) if each.failed), None)
    if first is None:
        return None
    merged = _with_passes(attempts[first], [settings for settings, _ in attempts[:first]])
    for index, (settings, later) in enumerate(attempts[first + 1 :], first + 1):
        repeated = later.outcome is merged.outcome and same_kernel(merged, later)
        if merged.is_from_a_pattern and (repeated := _is_the_same_write(merged, later)):
            merged = replace(merged, kernel=None, launched_at=(), launch_inferred=False, candidates=None)
        _log.debug("the failure %s (%s)", "repeated" if repeated else "did not repeat", settings.describe())
        if repeated:
            merged = _enriched(merged, later, settings)
        elif (got := _instead(later)) and not any(each.outcome is merged.outcome for _, each in attempts[index + 1 :]):
            note = f"The failure did not repeat ({settings.describe()}): {got}"
            merged = replace(merged, notes=(*merged.notes, note))
    return merged


def _is_the_same_write(found: Diagnosis, later: Diagnosis) -> bool:
    """The sanitizer stops at the first bad access, which may be another. Sizes, unlike addresses, hold across runs."""
    if later.kernel is None or later.access is None or later.access.kind == "read" or found.miss is None:
        return False
    return later.miss is None or later.miss.tensor.allocation.size == found.miss.tensor.allocation.size


def _instead(later: Diagnosis) -> str | None:
    """What a rerun gave in place of the failure. None if it was interrupted."""
    match verdict := later.verdict:
        case Outcome():
            return (
                None if later.interrupted else f"it gave {verdict}{f' in {later.kernel.name}' if later.kernel else ''}."
            )
        case Unable() | Skipped():
            return verdict.reason
        case Interrupted():
            return None
    return unreachable(verdict)


def _ran_out_text(settings: Settings) -> str:
    deadlock = " Blocking launches can deadlock a thread that drives several GPUs." * settings.blocking
    return f"A rerun ({settings.describe()}) was ended after {settings.timeout:g} s, and is not counted.{deadlock}"


def _with_passes(failure: tuple[Settings, Diagnosis], passed: Sequence[Settings]) -> Diagnosis:
    settings, diagnosis = failure
    if diagnosis.outcome is not Outcome.ILLEGAL_ACCESS or not diagnosis.guard:
        return diagnosis
    if any(each.guard is None for each in passed):
        note = "A plain run passed: there the stray access lands in other memory, and corrupts or misreads it silently."
        diagnosis = replace(diagnosis, notes=(*diagnosis.notes, note))
    if settings.guard == "start" and any(each.guard == "end" for each in passed) and not diagnosis.causes:
        evidence = "it faults with guard pages at the start of tensors, and not with them at the end"
        diagnosis = replace(diagnosis, causes=(negative_index(evidence),))
    return diagnosis


def _enriched(known: Diagnosis, later: Diagnosis, settings: Settings) -> Diagnosis:
    if later.launched_at and (not known.launched_at or known.launch_inferred):
        known = replace(known, launched_at=later.launched_at, launch_inferred=later.launch_inferred)
        known = replace(known, module=later.module, graph_replay=later.graph_replay, candidates=None)
    known = _with_allocating_line(known, later)
    is_better_known = known.miss is not None and not known.miss.inferred and _says_more(known, later)
    if later.miss and not is_better_known and (not known.miss or not later.miss.inferred or _says_more(later, known)):
        miss = later.miss
        twin = next((each for each in known.tensors if each.allocation.site == miss.tensor.allocation.site), None)
        if twin and not miss.tensor.argument and twin.allocation.site:
            miss = replace(miss, tensor=replace(miss.tensor, argument=twin.argument))
        known = replace(known, miss=miss, access=later.access, guard=later.guard, causes=later.causes or known.causes)
    elif later.access and (later.access.address is not None or known.access is None) and not known.miss:
        known = replace(known, access=later.access, guard=known.guard or later.guard)
    if later.tensors and (not known.tensors or (settings.blocking and settings.guard)):
        known = replace(known, tensors=later.tensors, guard=later.guard)
    kernel = _better_kernel(known.kernel, later.kernel, bool(settings.sanitize))
    return replace(
        known,
        kernel=_with_exact_thread(kernel, later) if settings.sanitize else kernel,
        causes=known.causes or later.causes,
        autograd_node=known.autograd_node or later.autograd_node,
        generated_from=known.generated_from or later.generated_from,
        replay=known.replay or later.replay,
        memory=later.memory if later.memory and later.memory.has_lines else known.memory or later.memory,
        cures=known.cures or later.cures,
        findings=known.findings or later.findings,
        known_issues=known.known_issues or later.known_issues,
    )


def _with_allocating_line(known: Diagnosis, later: Diagnosis) -> Diagnosis:
    """A rerun is not replayed, and so may have no address. It still knows which line made each of the arguments."""
    miss = known.miss
    is_same_line = place(own_frame(known.launched_at)) == place(own_frame(later.launched_at))
    if miss is None or miss.tensor.allocation.site or not miss.tensor.argument or not is_same_line:
        return known
    twins = [
        each
        for each in later.tensors
        if each.argument == miss.tensor.argument
        and 0 <= miss.tensor.allocation.size - each.allocation.size < _TORCH_ROUNDING
    ]
    if len(twins) != 1:
        return known
    allocation = replace(miss.tensor.allocation, site=twins[0].allocation.site)
    tensor = replace(miss.tensor, allocation=allocation, other_sites=twins[0].other_sites)
    return replace(known, miss=replace(miss, tensor=tensor))


def _better_kernel(known: Kernel | None, later: Kernel | None, sanitized: bool) -> Kernel | None:
    if known is None or later is None:
        return known or later
    if known.name == _UNNAMED or (known.inferred and known.source is None):
        known = replace(later, source=later.source or known.source)
    if later.source and (known.source is None or sanitized):
        same_line = known.source is not None and known.source.line == later.source.line
        known = replace(known, source=known.source if same_line else later.source, inferred=later.inferred)
    return known


def _with_exact_thread(kernel: Kernel | None, sanitized: Diagnosis) -> Kernel | None:
    """A dump marks only the warp, and shows its first thread. That is sure to be guilty only if its whole block is."""
    exact = sanitized.kernel
    if kernel is None or kernel.thread is None or exact is None or exact.thread is None:
        return kernel
    threads = math.prod(kernel.block_size) if kernel.block_size else None
    if exact.block == kernel.block and any(finding.count == threads for finding in sanitized.findings):
        return kernel
    return replace(kernel, block=exact.block, thread=exact.thread)


def _says_more(later: Diagnosis, known: Diagnosis) -> bool:
    """Whether it has the line that allocated the tensor, where the other has none or several."""
    if later.miss is None or known.miss is None:
        return False
    return bool(later.miss.tensor.allocation.site) and bool(
        known.miss.tensor.other_sites or not known.miss.tensor.allocation.site
    )
