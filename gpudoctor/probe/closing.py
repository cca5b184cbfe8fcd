"""The closing synchronize: find a fault that nothing has reported yet, and whether it left the context dead.

It speaks to the driver, not to a framework, so it serves torch, JAX, CuPy and Numba alike. It never loads or
initialises the driver, and touches only the devices whose primary context is already active.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, NamedTuple

from . import failures, protocol, recorded
from .events import emit, local_folder
from .originals import SignalsBlocked, file_size, read_text, real
from .protocol import EVENT_THREAD

LIMIT_S = 10.0
# With a core dump armed, a synchronize succeeds until the driver's event thread has dealt with the fault: for 0.1 s on
# an idle H100 and 0.6 s on a busy one. So it is repeated until that thread has slept for a while.
_QUIET_S = 0.12
_BLIND_QUIET_S = 1.5  # where the kernel does not say what that thread sleeps on, and so whether it is idle
SETTLE_LIMIT_S = 5.0
_AT_WORK_NS = 500_000
_DUMP_LIMIT_S = 30.0
_EVENT_WITHOUT_TIMING = 2
_OUT_OF_MEMORY = 2
# What the driver goes on answering after cuInit has failed: no device, or a kernel module that does not suit it.
_NO_USABLE_GPU = (100, 802, 803, 804)


class Checked(NamedTuple):
    error: int = 0
    sticky: bool = False  # a small operation after the error fails as well
    settled: bool = True  # false if the driver may still have had a fault in hand


def close() -> bool:
    """Gives whether every device in use is now idle, with its context alive."""
    driver, is_well = loaded_driver(), True
    if driver is None:
        return True
    recorded.announce_exit(driver)
    if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) in _NO_USABLE_GPU:
        failures.record_no_gpu()
    devices, settles = active_devices(driver), True
    # Once every device has finished its work, one quiet spell of the driver speaks for them all.
    are_idle = all(_bounded_check(driver, device, settles=False) for device in devices[1:])
    for device in devices:
        result = _bounded_check(driver, device, settles)
        if result is None:
            emit(protocol.Closing(device, finished=False))
            if not os.environ.get(protocol.MPS_VARIABLE):  # there a dump would end other clients' work too
                _dump_running_kernel()
            return False
        emit(protocol.Closing(device, finished=True, **result._asdict()))
        settles = settles and not (are_idle and result == Checked())
        if result.error:
            is_well = False
            failures.record_memory()
    return is_well


def loaded_driver() -> Any:
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None


def active_devices(driver: Any) -> list[int]:
    """None before cuInit, and none in the forked child of a CUDA process: the driver refuses to count in both."""
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [
        device
        for device in range(count.value)
        if not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) and active.value
    ]


def check(driver: Any, device: int, settles: bool = True) -> Checked:
    """Wait for the device, and with `settles` for a fault that the driver may still have in hand."""
    context = ctypes.c_void_p()
    error = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) or driver.cuCtxPushCurrent_v2(context)
    if error:
        return Checked(error, sticky=True)
    try:
        error, settled = driver.cuCtxSynchronize(), True
        if settles and not error and os.environ.get("CUDA_ENABLE_COREDUMP_ON_EXCEPTION") == "1":
            error, settled = _settle(driver)
        return Checked(error, bool(error) and _small_operation(driver) not in (0, _OUT_OF_MEMORY), settled)
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(device)


def _settle(driver: Any) -> tuple[int, bool]:
    tasks = [f"/proc/self/task/{thread}" for thread in real.listdir("/proc/self/task")]
    threads = [path for path in tasks if read_text(f"{path}/comm").strip() == EVENT_THREAD]
    started = last_work = real.monotonic()
    spent = _nanoseconds(threads)
    while real.monotonic() < last_work + (_BLIND_QUIET_S if any(map(_hides_wait, threads)) else _QUIET_S):
        if real.monotonic() > started + SETTLE_LIMIT_S:
            return 0, False
        real.sleep(0.01)
        if error := driver.cuCtxSynchronize():
            return int(error), True
        before, spent = spent, _nanoseconds(threads)
        if spent - before > _AT_WORK_NS or any(map(_is_occupied, threads)):
            last_work = real.monotonic()
    return 0, True


def _is_occupied(thread: str) -> bool:
    """Idle, the event thread sleeps in poll. With a fault in hand it sleeps on a futex, for long on a busy GPU."""
    return ") S " not in (read_text(f"{thread}/stat") or ") S ") or "futex" in read_text(f"{thread}/wchan")


def _hides_wait(thread: str) -> bool:
    return read_text(f"{thread}/wchan").strip() in ("", "0")


def _nanoseconds(threads: list[str]) -> int:
    return sum(int(read_text(f"{path}/schedstat").partition(" ")[0] or 0) for path in threads)


def _small_operation(driver: Any) -> int:
    event = ctypes.c_void_p()
    error: int = driver.cuEventCreate(ctypes.byref(event), _EVENT_WITHOUT_TIMING)
    if not error:
        error = driver.cuEventRecord(event, None) or driver.cuEventSynchronize(event)
        driver.cuEventDestroy_v2(event)
    return error


def _bounded_check(driver: Any, device: int, settles: bool) -> Checked | None:
    # Python 3.12 starts no thread once it has begun to exit, so the thread is libc's.
    results: list[Checked] = []

    def work(_: Any) -> None:
        results.append(check(driver, device, settles))

    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    routine = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(routine))  # the thread may outlive this call
    with SignalsBlocked():
        failed = libc.pthread_create(ctypes.byref(thread), None, routine, None)
    if failed:
        raise OSError("no thread could be started")
    deadline = real.monotonic() + LIMIT_S
    while not results:
        if real.monotonic() > deadline:
            return None
        real.sleep(0.002)
    libc.pthread_join(thread, None)
    return results[0]


def _dump_running_kernel() -> None:
    """Have the driver name the kernel that is still running, or finish the dump that it has already begun."""
    pipe = os.environ.get("CUDA_COREDUMP_PIPE", "").replace("%p", str(real.getpid()))
    dump = f"{local_folder()}/{protocol.DUMP_FOLDER}/{real.getpid()}.core"
    with contextlib.suppress(OSError):
        descriptor = real.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        real.write(descriptor, b"1")
        real.close(descriptor)
        deadline, size = real.monotonic() + _DUMP_LIMIT_S, 0
        while real.monotonic() < deadline:
            real.sleep(0.3)
            before, size = size, file_size(dump) or 0
            if size and size == before:
                return
