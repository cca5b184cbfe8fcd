"""Find a fault on the device. Sources are asked in order of trust, and the first that saw one decides."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from gpudoctor.diagnose import memory, recorded, xid_blame
from gpudoctor.diagnose.causes import likely_causes
from gpudoctor.diagnose.diagnosis import Diagnosis, GivenTensor
from gpudoctor.diagnose.exceptions import classify, is_from_gpu
from gpudoctor.diagnose.frames import own_frame, place
from gpudoctor.diagnose.stray_writes import diagnose_stray_write
from gpudoctor.evidence import cuda_errors
from gpudoctor.evidence.allocations import PAGE
from gpudoctor.evidence.code import Allocation, Kernel, Stack
from gpudoctor.evidence.log.events import LogEvent
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.run import Attempt
from gpudoctor.evidence.sanitizer.library_kernels import may_be_a_librarys

_log = logging.getLogger(__name__)
_ILLEGAL_ADDRESS = 700
_WRONG_SPACE = 717
_LAUNCH_FAILURE = 719


def find_device_fault(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    """`logged` is the first cause in the output, if that can be believed."""
    for source in (_hardware, _interpreter, _sanitizer, _dump, _dead_context, _output, _xid, _stray_write):
        if (diagnosis := source(attempt, logged)) is not None:
            _log.debug("%s shows %s", source.__name__.strip("_").replace("_", " "), diagnosis.outcome)
            return xid_blame.with_possible_hardware(_under_mps(diagnosis, attempt, logged), attempt)
    return None


def from_event(event: LogEvent) -> Diagnosis:
    return Diagnosis(
        event.outcome,
        event.text,
        cuda_error=event.cuda_error,
        sticky=event.sticky,
        exception=event.exception,
        xid=event.xid,
        kernel=event.kernel,
        surfaced_at=event.stack,
        rank=event.rank,
        log_event=event if event.line else None,
    )


def in_process(diagnosis: Diagnosis, process: Process) -> Diagnosis:
    return replace(diagnosis, rank=process.rank, host=process.host, pid=process.pid or None)


def launch_of(kernel: Kernel | None, process: Process) -> Stack:
    """Known without blocking when every recorded launch of the kernel came from one line."""
    stacks = [launch.stack for launch in process.launches if kernel and launch.kernel == kernel.name]
    if len({place(own_frame(stack)) for stack in stacks}) != 1:
        return ()
    shared = 1
    while shared < min(map(len, stacks)) and len({stack[-shared - 1] for stack in stacks}) == 1:
        shared += 1
    return stacks[0][-shared:]


def _under_mps(diagnosis: Diagnosis, attempt: Attempt, logged: LogEvent | None) -> Diagnosis:
    """Every client of MPS gets the error of any one. Only a kernel or an assertion shows that it was this job's."""
    if diagnosis.kernel or diagnosis.outcome is Outcome.HARDWARE or (logged and logged.assertion):
        return diagnosis
    return replace(diagnosis, maybe_another_job=attempt.monitoring.mps)


def _hardware(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    broken = xid_blame.broken_gpu(attempt, faulted=_first_to_fault(attempt.processes) is not None)
    return broken or (from_event(logged) if logged and logged.outcome is Outcome.HARDWARE else None)


def _interpreter(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    for process in attempt.processes:
        if (fault := process.interpreted_fault) is None:
            continue
        miss, addresses = None, []
        if fault.access and fault.access.address is not None and fault.tensor:
            addresses = [fault.access.address]
            tensor = GivenTensor(fault.tensor.name or "", fault.tensor, fault.tensor.address)
            miss = memory.miss_of(tensor, addresses[0], addresses[0] + (fault.access.size or 1), inferred=False)
        diagnosis = Diagnosis(
            fault.outcome,
            None if miss else fault.message,
            kernel=fault.kernel,
            access=fault.access,
            miss=miss,
            tensors=memory.unnamed(fault.tensors),
            launched_at=fault.launch_stack,
        )
        return in_process(replace(diagnosis, causes=likely_causes(diagnosis, addresses, ())), process)
    return None


def _sanitizer(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    report = attempt.sanitizer or (attempt.log.sanitizer if attempt.log else None)
    findings = [finding for finding in (report.findings if report else ()) if finding.outcome]
    if not findings:
        return None
    findings.sort(key=may_be_a_librarys)
    first = min(findings, key=lambda finding: not finding.fatal)
    diagnosis = Diagnosis(
        first.outcome,
        first.message,
        cuda_error=first.cuda_error,
        sticky=first.fatal,
        kernel=first.kernel,
        access=first.access,
        launched_at=first.launch_stack,
        findings=tuple(findings),
        log_event=logged if logged and attempt.sanitizer is None else None,
    )
    process = _first_to_fault(attempt.processes) or next((each for each in attempt.processes if each.allocations), None)
    # Under guard pages the sanitizer's own nearest allocation is the whole mapping, and not the tensor.
    known = process.allocations if process and attempt.settings.guard else ()
    if first.nearest and not attempt.settings.guard and first.nearest.size % PAGE:
        known = (first.nearest,)
    diagnosis = _with_variable(_with_memory(diagnosis, attempt, first.addresses, known), attempt.processes)
    return _with_process(_with_assertion(diagnosis, logged), attempt, process) if process else diagnosis


def _with_variable(diagnosis: Diagnosis, processes: Sequence[Process]) -> Diagnosis:
    """The sanitizer gives no arguments, so the one tensor that can be named is that of the access."""
    variables = [variable for process in processes for variable in process.variables]
    if miss := diagnosis.miss:
        twins = [each for each in variables if each.storage_size == miss.tensor.allocation.size]
        return replace(diagnosis, miss=replace(miss, tensor=memory.with_name(miss.tensor, twins)))
    address = diagnosis.access.address if diagnosis.access else None
    for each in variables:
        if address is not None and 0 <= address - each.storage_address < each.storage_size:
            storage = Allocation(each.storage_address, each.storage_size, inferred=True)
            return replace(diagnosis, tensors=(GivenTensor("", storage, each.storage_address, variable=each),))
    return diagnosis


def _dump(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    process = _first_to_fault([each for each in attempt.processes if each.dump and each.dump.outcome])
    if process is None or (dump := process.dump) is None:
        return None
    dump = recorded.completed_dump(dump, process, attempt.replay)
    # The program's own error is used only where it agrees: after a dump, an assertion comes back as 719.
    reported = cuda_errors.by_number(_error_number(process) or 0)
    agrees = reported is not None and reported.outcome is dump.outcome
    number = reported.number if reported and agrees else dump.cuda_error
    diagnosis = Diagnosis(
        dump.outcome, dump.exception, cuda_error=number, sticky=True, kernel=dump.kernel, access=dump.access
    )
    if (
        dump.cuda_error == _WRONG_SPACE
        and dump.access
        and dump.access.kind != "atomic"
        and dump.access.space == "global"
    ):
        # The GPU raises this for an address beyond all of its memory too, and a plain load or store suits any space.
        message = "address far out of range" + (", or in the wrong memory space" if dump.access.kind is None else "")
        diagnosis = replace(diagnosis, message=message, cuda_error=number if agrees else _ILLEGAL_ADDRESS)
    addresses = dump.addresses
    if dump.access and dump.access.address is not None:
        # An inferred address is the one of the warps' that must be bad. A replay's are all bad.
        addresses = (dump.access.address, *(() if dump.access.inferred else addresses))
    diagnosis = _with_memory(diagnosis, attempt, addresses, process.allocations)
    return _with_process(_with_assertion(replace(diagnosis, notes=dump.gaps), logged), attempt, process)


def _dead_context(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    process = _first_to_fault(attempt.processes)
    if process is None:
        return None
    number = _error_number(process)
    error = cuda_errors.by_number(number or 0)
    # Errors such as 999 say nothing of a cause, but the context was seen to be dead.
    outcome = error.outcome if error and error.sticky else Outcome.CONTEXT_CORRUPTION
    diagnosis = Diagnosis(outcome, error.text if error else None, cuda_error=number, sticky=True)
    is_vague = number in (None, _LAUNCH_FAILURE)
    # With a dump armed an assertion can come back as an illegal address too, and a real one would have left its dump.
    if logged and logged.assertion and (is_vague or (number == _ILLEGAL_ADDRESS and attempt.settings.arms_dump)):
        diagnosis = replace(diagnosis, outcome=logged.outcome, cuda_error=logged.cuda_error)
    elif is_vague and any(event.ours and event.number == xid_blame.MMU_FAULT for event in attempt.xids):
        diagnosis = replace(diagnosis, outcome=Outcome.ILLEGAL_ACCESS, xid=xid_blame.MMU_FAULT)
    return _with_process(_with_assertion(diagnosis, logged), attempt, process)


def _output(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    if logged is None or not (logged.sticky or logged.xid):
        return None
    diagnosis = from_event(logged)
    return replace(diagnosis, causes=likely_causes(diagnosis, (), ()))


def _xid(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    return xid_blame.own_fault(attempt)


def _stray_write(attempt: Attempt, logged: LogEvent | None) -> Diagnosis | None:
    for process in attempt.processes:
        for stray in process.guard_summary.stray_writes if process.guard_summary else ():
            return in_process(diagnose_stray_write(stray, process, attempt.settings.guard), process)
    return None


def _gpu_errors(process: Process) -> list[tuple[float, LogEvent]]:
    raised = (*process.cuda_errors, *((process.uncaught,) if process.uncaught else ()))
    return [(each.time, event) for each in raised if is_from_gpu(event := classify(each))]


def _fault_time(process: Process) -> float | None:
    times = [time for time, event in _gpu_errors(process) if event.sticky]
    times += [closing.time for closing in process.closings if closing.sticky]
    if process.dump and process.dump.outcome:
        times.append(process.dumped_at or 0.0)
    if process.recorded_error and not times:
        times.append(process.ended_at or math.inf)
    return min(times, default=None)


def _first_to_fault(processes: Sequence[Process]) -> Process | None:
    faulted = [(time, index) for index, each in enumerate(processes) if (time := _fault_time(each)) is not None]
    return processes[min(faulted)[1]] if faulted else None


def _error_number(process: Process) -> int | None:
    numbers = [event.cuda_error for _, event in _gpu_errors(process) if event.sticky]
    return next(
        filter(None, [*numbers, *(closing.error for closing in process.closings), process.recorded_error]), None
    )


def _with_assertion(diagnosis: Diagnosis, logged: LogEvent | None) -> Diagnosis:
    """Only the output has the condition that failed, and its line where the kernel has no line table."""
    if diagnosis.outcome is not Outcome.DEVICE_ASSERT or logged is None or not logged.assertion:
        return diagnosis
    kernel = diagnosis.kernel or logged.kernel
    if kernel and kernel.source is None and logged.kernel:
        kernel = replace(kernel, source=logged.kernel.source)
    diagnosis = replace(diagnosis, kernel=kernel, message=f"Assertion `{logged.assertion}` failed", notes=())
    return replace(diagnosis, causes=likely_causes(diagnosis, (), ()))


def _with_memory(
    diagnosis: Diagnosis, attempt: Attempt, addresses: Sequence[int], known: Sequence[Allocation]
) -> Diagnosis:
    if diagnosis.outcome is not Outcome.ILLEGAL_ACCESS:
        return diagnosis
    guard = attempt.settings.guard if any(process.guarded for process in attempt.processes) else None
    tensors = memory.given_tensors(diagnosis.kernel, known, exact=attempt.settings.blocking)
    miss = None
    if diagnosis.access and diagnosis.access.space == "global":
        miss = memory.find_miss(diagnosis.access, addresses, tensors, guarded=guard is not None)
        if miss is None and (guard or not tensors):  # a pointer that the kernel loaded, or arguments that are gone
            miss = memory.find_miss(diagnosis.access, addresses, (*tensors, *memory.unnamed(known)), guard is not None)
    diagnosis = replace(diagnosis, tensors=tensors, miss=miss, guard=guard)
    return replace(diagnosis, causes=likely_causes(diagnosis, addresses, known))


def _with_process(diagnosis: Diagnosis, attempt: Attempt, process: Process) -> Diagnosis:
    errors = [event for _, event in _gpu_errors(process)]
    # A refused launch that the program handled earlier is not where this fault surfaced.
    surfaced = next((event for event in errors if event.sticky is not False), None)
    measured = [closing.sticky for closing in process.closings if closing.error]
    diagnosis = replace(
        in_process(diagnosis, process),
        sticky=any(measured) if measured else diagnosis.sticky,
        surfaced_at=surfaced.stack if surfaced else (),
        exception=surfaced.exception if surfaced else None,
        unseen=attempt.status == 0
        and surfaced is None
        and (process.probed or not attempt.log or not attempt.log.events),
    )
    diagnosis = recorded.with_replay(recorded.with_recorded_launch(diagnosis, process), attempt.replay)
    diagnosis = recorded.with_reason_if_unrecorded(diagnosis, attempt, process)
    return diagnosis if diagnosis.launched_at else _with_launch(diagnosis, process, attempt.settings.blocking)


def _with_launch(diagnosis: Diagnosis, process: Process, blocking: bool) -> Diagnosis:
    if blocking and process.dump is None and diagnosis.surfaced_at:
        # Only inferred, because an extension that does not check its launch lets the error surface later.
        return replace(diagnosis, launched_at=diagnosis.surfaced_at, launch_inferred=True)
    # A dump makes even a blocking launch return success, so there the error surfaces later, and what counts is where
    # the program stood during the dump. That is the launch unless the kernel had ended before its fault was noticed.
    still_running = diagnosis.kernel is not None and diagnosis.kernel.grid is not None
    at_dump = process.stack_at_dump if still_running else ()
    return replace(diagnosis, launched_at=at_dump or launch_of(diagnosis.kernel, process))
