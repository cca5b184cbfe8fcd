"""Read what /proc says of a process and its threads. What is hidden or gone reads as empty."""

import functools
import logging
import os
import platform
import re
import time
from typing import NamedTuple

log = logging.getLogger(__name__)

# write, pwrite64, writev, sendfile, sendto, sendmsg, fsync, fdatasync, msync and copy_file_range
_WRITING_CALLS = {
    "x86_64": {1, 18, 20, 40, 44, 46, 74, 75, 26, 326},
    "aarch64": {64, 68, 66, 71, 206, 211, 82, 83, 227, 285},
}.get(platform.machine(), set())
# For a kernel that shows the call only to those who may trace.
_WRITING_WAITS = ("pipe_write", "sk_stream_wait_memory", "sock_alloc_send", "balance_dirty_pages", "writeback")
_PF_EXITING = 0x4  # from linux/sched.h
_STATUS = re.compile(r"^State:\s+(\w)(?:.*^voluntary_ctxt_switches:\s+(\d+))?", re.DOTALL | re.MULTILINE)


class Traffic(NamedTuple):
    """Running totals. The first four move as a call returns, and the others while it is under way."""

    read: int
    written: int
    read_calls: int
    write_calls: int
    from_storage: int
    to_storage: int

    def since(self, before: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, before, strict=True)))


class ThreadStatus(NamedTuple):
    uninterruptible: bool  # as a thread is while it waits for a disk or a file server
    sleeps: int  # how often it has gone to sleep
    runnable: bool = False  # it has a processor, or queues for one


def read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):  # processes and threads end all the time
        return ""
    except OSError as error:
        _log_once(name.rpartition("/")[2], error.strerror)
        return ""


@functools.cache
def _log_once(file: str, problem: str | None) -> None:
    log.debug("could not read a process's %s in /proc: %s", file, problem)


def status_field(pid: int, name: str) -> str:
    match = re.search(rf"^{name}:\s*(.*)", read(pid, "status"), re.MULTILINE)
    return match[1] if match else ""


def own_pid(pid: int) -> int:
    """The number by which the process knows itself, which inside a container is another."""
    return int((status_field(pid, "NSpid").split() or [str(pid)])[-1])


def may_trace(pid: int) -> bool:
    """Opening a process's memory takes the same right as tracing it, and does nothing to it."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def _stat_fields(pid: int, name: str) -> list[str]:
    """Those after the command's name, which may hold spaces and brackets."""
    return read(pid, name).rpartition(")")[2].split()


def started_at(pid: int) -> float | None:
    """As `time.time` would have given it. psutil's figure is up to a second early, since it rounds the time of boot."""
    fields = _stat_fields(pid, "stat")
    booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted_at + int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else None


def wait_status(pid: int) -> int | None:
    """What its parent will be told, from the start of its exit until it is collected. 0 before, and None after."""
    fields = _stat_fields(pid, f"task/{pid}/stat")
    if not fields:
        return None
    # A thread that a debugger has stopped shows its signal in the same field.
    return int(fields[49]) if len(fields) > 49 and int(fields[6]) & _PF_EXITING else 0


def has_driver(pid: int) -> bool:
    return "/libcuda.so" in read(pid, "maps")


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def thread_name(pid: int, thread: int) -> str:
    return read(pid, f"task/{thread}/comm").strip()


def thread_status(pid: int, thread: int) -> ThreadStatus:
    match = _STATUS.search(read(pid, f"task/{thread}/status"))
    return ThreadStatus(match[1] == "D", int(match[2] or 0), match[1] == "R") if match else ThreadStatus(False, 0)


def traffic(pid: int, thread: int | None = None) -> Traffic | None:
    """Of one thread, or of the whole process with the children that it has waited for."""
    totals = re.findall(r": (\d+)", read(pid, "io" if thread is None else f"task/{thread}/io"))
    return Traffic(*map(int, totals[:6])) if len(totals) >= 6 else None


def is_writing(pid: int, thread: int) -> bool:
    call = read(pid, f"task/{thread}/syscall").partition(" ")[0]
    if call.isdecimal() and _WRITING_CALLS:
        return int(call) in _WRITING_CALLS
    channel = read(pid, f"task/{thread}/wchan")
    return any(wait in channel for wait in _WRITING_WAITS)


def libraries(pid: int) -> set[str]:
    paths = {line.split(maxsplit=5)[-1] for line in read(pid, "maps").splitlines() if " r-xp " in line}
    return {path for path in paths if path.startswith("/")}
