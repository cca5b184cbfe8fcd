"""Tell the supervisor whether this process still runs Python code, with no signals and no tracing.

A thread asks the interpreter for a pending call, which only a main thread that runs bytecode answers. Each answer
touches the `beat` file. The `state` file says what kind of wait the main thread is in.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import json
import os
import sys
from types import FrameType
from typing import Any

from .events import FOLDER_VARIABLE, emit, open_private, own_file
from .threads import OtherThreads

INTERVAL_S = 0.2
_STDLIB = os.path.dirname(os.__file__) + os.sep
_WAITS_FOR_PROCESS = tuple(_STDLIB + name for name in ("multiprocessing", "selectors.py", "subprocess.py", "socket.py"))
_WAITS_FOR_THREAD = tuple(_STDLIB + name for name in ("threading.py", "queue.py", "concurrent", "selectors.py"))
_POLLING_CALLS = frozenset({"query", "is_completed", "poll", "is_alive"})
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_CLAIM_VARIABLE = "GPUDOCTOR_RANK_CLAIMED"
_SEMAPHORE_BYTES = 64

_process_groups: Any = None
_hides_fork_warning = False


def claim_rank() -> int | None:
    """The rank that a launcher gave this process. Its data loaders inherit the variable, and are not that rank."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if os.environ.get(name, "").isdecimal()), None)
    claim = f"{os.environ.get(FOLDER_VARIABLE)} {rank}"
    if rank is None or os.environ.get(_CLAIM_VARIABLE) == claim:
        return None
    os.environ[_CLAIM_VARIABLE] = claim
    return int(rank)


def watch_process_groups(distributed_c10d: Any) -> None:
    global _process_groups
    _process_groups = distributed_c10d


def start(rank: int | None) -> None:
    global _hides_fork_warning
    os.close(open_private(own_file("beat"), os.O_WRONLY | os.O_CREAT))
    heartbeat = _Heartbeat(_thread.get_ident(), rank)
    _thread.start_new_thread(heartbeat.run, ())
    # Its first report names the thread to ask for stacks, and the program may take the GIL for good before that.
    heartbeat.first_report.acquire(timeout=INTERVAL_S)
    if sys.version_info >= (3, 12) and not _hides_fork_warning:
        _hides_fork_warning = True
        os.register_at_fork(before=_hide_fork_warning)


def _hide_fork_warning() -> None:
    """Python warns of a fork in a process with threads. It must not when the only other thread is this one."""
    with contextlib.suppress(OSError):
        if len(os.listdir("/proc/self/task")) == 2:
            import warnings

            warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)


class _Heartbeat:
    def __init__(self, main_thread: int, rank: int | None) -> None:
        self.first_report = _thread.allocate_lock()
        self.first_report.acquire()
        self._main_thread = main_thread
        self._beat_file = own_file("beat")
        self._state_file = own_file("state")
        self._state: dict[str, Any] = {}
        self._rank = rank
        self._may_join = not _has_joined()  # a fork inherits its parent's group
        # The pending call is libc's sem_post. A Python callback would swallow a KeyboardInterrupt raised inside it.
        # The semaphore is never freed, because a call may still be pending while the interpreter shuts down.
        self._libc = ctypes.PyDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        self._answer = ctypes.c_void_p(self._libc.calloc(1, _SEMAPHORE_BYTES))
        self._libc.sem_init(self._answer, 0, 1)
        self._others = OtherThreads(self._libc)

    def run(self) -> None:
        asked = True
        while True:
            with contextlib.suppress(Exception):  # a vanished folder or a full disk costs one beat
                answered = self._libc.sem_trywait(self._answer) == 0
                if answered or not asked:
                    asked = ctypes.pythonapi.Py_AddPendingCall(self._libc.sem_post, self._answer) == 0
                self._report(answered)
            if self.first_report.locked():
                self.first_report.release()
            self._others.rest(INTERVAL_S)

    def _report(self, answered: bool) -> None:
        state, active, awaited = self._look()
        if answered:
            self._others.forget()
        if answered or self._others.progressed(active, awaited):
            os.utime(self._beat_file)
        if state != self._state:
            with open(self._state_file, "w", encoding="ascii", opener=open_private) as file:
                json.dump(state, file)
            self._state = state

    def _look(self) -> tuple[dict[str, Any], set[int], bool]:
        """The main thread's state, the other threads that wait for none, and whether it may be waiting for them."""
        rank = self._joined_rank()
        # No I/O happens from here on: holding a frame across it would keep the program's tensors alive.
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        main = frames.pop(self._main_thread)
        file = main.f_code.co_filename
        state = {
            "thread": _thread.get_native_id(),
            "waits": file.startswith(_WAITS_FOR_PROCESS),
            "polls": _polls(main),
            "rank": rank,
        }
        active = {ident for ident, top in frames.items() if not top.f_code.co_filename.startswith(_WAITS_FOR_THREAD)}
        return state, active, file.startswith(_WAITS_FOR_THREAD)

    def _joined_rank(self) -> int | None:
        if self._may_join and _has_joined():
            self._may_join, self._rank = False, _process_groups.get_rank()
            emit("joined", rank=self._rank, world_size=_process_groups.get_world_size())
        return self._rank


def _has_joined() -> bool:
    return _process_groups is not None and bool(_process_groups.is_initialized())


def _polls(frame: FrameType) -> bool:
    """Whether the running function asks an event, a stream, a collective or a process if it is done."""
    return not _POLLING_CALLS.isdisjoint(frame.f_code.co_names)
