"""The supervisor's end of the flight recorder: put it before the driver, and answer a process that it holds."""

import contextlib
import logging
import os
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import psutil

from gpudoctor.errors import ignoring
from gpudoctor.evidence.allocations import read_guard_summary
from gpudoctor.evidence.probe_files import probed_pids, read_probe_files
from gpudoctor.evidence.recorder.data import RecordedLaunch, Unrecorded
from gpudoctor.evidence.recorder.header import read_header, recorded_processes
from gpudoctor.evidence.replay import Replay
from gpudoctor.evidence.run import Attempt, Settings
from gpudoctor.probe import protocol
from gpudoctor.store.layout import DUMP_FOLDER, LAUNCH_FOLDER
from gpudoctor.supervise.launch.native_build import RecorderUnavailable, recorder_folder
from gpudoctor.system import mps

if TYPE_CHECKING:
    from gpudoctor.evidence.recorder.files import Recording

log = logging.getLogger(__name__)
_LIBRARY_PATH = "LD_LIBRARY_PATH"
_SHARED_MEMORY = Path("/dev/shm")
_ROOMY_BYTES = 2 << 30
_FOLDER_PREFIX = "gpudoctor-recording-"
_ABANDONED_S = 600.0
_SWEEP_S = 1.0
_MOST_KEPT = 8  # recordings of processes that ended well, to look for races between streams in
_HELPER_LIMIT_S = 20.0
_CREDENTIALS = struct.Struct("3i")
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[3])


def library_path(environment: Mapping[str, str]) -> dict[str, str]:
    """The variable that puts the recorder before the driver. Until it is given a folder, it only passes calls on."""
    with ignoring(log, "put the recorder before the driver", RecorderUnavailable):
        return _library_path(environment)
    return {}


def _library_path(environment: Mapping[str, str]) -> dict[str, str]:
    given = environment.get(_LIBRARY_PATH, os.environ.get(_LIBRARY_PATH))
    return {_LIBRARY_PATH: os.pathsep.join(filter(None, (str(recorder_folder()), given)))}


def _dump_command(dumps: Path, recordings: Path) -> str:
    """The driver writes the dump to this, and keeps the GPU stopped until it ends. faults.c is the other end.

    Only a process's first dump is kept, since its recording and its rescued memory are of the first fault.
    """
    dump, stem = (f"{shlex.quote(str(folder))}/$PPID" for folder in (dumps, recordings))
    names = f"core={dump}.core dumped={stem}.{protocol.DUMPED_SUFFIX} resume={stem}.{protocol.RESUME_SUFFIX}"
    save = 'exec 2>/dev/null; PATH=/usr/bin:/bin:$PATH; [ -s "$core" ] || cat >"$core"; cat >/dev/null'
    hold = f'echo 1<>"$dumped" && timeout {protocol.HOLD_LIMIT_S + 1:.0f} head -c1 "$resume" >/dev/null'
    return f'|{names}; {save}; [ -p "$dumped" ] && {hold}'


def _memory_folder(scratch: Path) -> Path:
    """A ring on a disk takes a page fault for every page after each write-back, which doubles the recorder's cost.

    A small /dev/shm, as Docker makes it, is left to the program's data loaders.
    """
    with ignoring(log, f"use {_SHARED_MEMORY}", OSError):
        if shutil.disk_usage(_SHARED_MEMORY).free >= _ROOMY_BYTES and os.access(_SHARED_MEMORY, os.W_OK):
            return _SHARED_MEMORY
    return scratch


def _remove_abandoned(parent: Path) -> None:
    """The folders of supervisors that were killed. A living one, even in another container, keeps its own young."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        with ignoring(log, f"remove {folder}", OSError, ValueError):
            pids = [int(folder.name.removeprefix(_FOLDER_PREFIX).partition("-")[0]), *recorded_processes(folder)]
            if time.time() - folder.lstat().st_mtime > _ABANDONED_S and not any(map(psutil.pid_exists, pids)):
                shutil.rmtree(folder)


class Recorder:
    """For one attempt. The recording is temporary and local, and the first guilty launch is saved inside `kept`."""

    def __init__(self, settings: Settings, scratch: Path, kept: Path) -> None:
        self.folder = _memory_folder(scratch) / f"{_FOLDER_PREFIX}{os.getpid()}-{scratch.name}"
        self._scratch = scratch
        self._settings = settings
        self._dump_folder = kept / DUMP_FOLDER
        self._launch_folder = kept / LAUNCH_FOLDER
        self._probe_folder = kept / protocol.PROBE_FOLDER
        self._rescued: Replay | None = None
        self._has_swept = False
        self._last_launches: dict[int, RecordedLaunch] = {}  # of killed processes, whose recordings are not kept
        self._unavailable: Unrecorded | None = "sanitizer" if settings.sanitize else None
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> dict[str, str]:
        """The variables that have a program recorded. There are none where it is not to be, or cannot be."""
        settings = self._settings
        if settings.backend == "cpu" or self._unavailable:
            return {}
        added = self._load() if settings.record else None
        if added is None:
            # Only the recorder can keep waits from succeeding after a dump, and --passthrough promises no change.
            gives_up_dumps = settings.passthrough and settings.dump and self._unavailable != "no-driver"
            return {"CUDA_ENABLE_COREDUMP_ON_EXCEPTION": "0"} if gives_up_dumps else {}
        if settings.dump and "%" not in (command := _dump_command(self._scratch / DUMP_FOLDER, self.folder)):
            added["CUDA_COREDUMP_FILE"] = command
        added[protocol.RECORDER_VARIABLE] = str(self.folder)
        added[protocol.RESCUE_VARIABLE] = ""  # or an outer gpudoctor's would be inherited
        if settings.looks_for_races:
            added[protocol.BULK_COPIES_VARIABLE] = "1"
        self._run(self._sweep)
        # Under MPS the helper would be one more client of a server that has just faulted.
        if settings.replay and settings.dump and not mps.is_active({**os.environ, **settings.environment}):
            with ignoring(log, "listen for a process that has faulted", OSError):
                name = f"gpudoctor-{os.urandom(16).hex()}"  # abstract, since a path may be too long for a socket
                self._listener.bind(f"\0{name}")
                self._listener.listen()
                added[protocol.RESCUE_VARIABLE] = name
                self._run(self._serve)
        return added

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def stop(self) -> None:
        """Call when the program has ended. A rescue that is under way is waited for."""
        self._stopping.set()
        with contextlib.suppress(OSError):  # it may never have listened, or have closed itself
            self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def with_results(self, attempt: Attempt) -> Attempt:
        """Adds why the program was not recorded, how far killed processes got, and what became of the guilty launch.

        Of a short program that is not Python, a recording may be the only sign that it used the GPU.
        """
        if attempt.backend is None and (self._has_swept or recorded_processes(self.folder)):
            attempt = replace(attempt, backend="cuda")
        if self._settings.looks_for_races and attempt.status == 0 and self._may_have_used_tma():
            attempt = replace(attempt, uses_tma=True)
        if attempt.ending == "exit" and (attempt.status != 0 or attempt.killed_for_memory):
            for each in attempt.processes:
                if not (each.finished or each.crash or each.recorded):
                    self._keep_last_launch(each.pid)
            processes = (replace(each, last_launch=self._last_launches.get(each.pid)) for each in attempt.processes)
            attempt = replace(attempt, processes=tuple(processes))
        declined = (cast(Unrecorded, path.stem) for path in self.folder.glob(f"*.{protocol.UNRECORDED_SUFFIX}"))
        rescued = self._rescued
        process = next((each for each in attempt.processes if rescued and each.pid == rescued.pid), None)
        if rescued and rescued.saved and process:
            from gpudoctor.autopsy.operands import describe_saved_launch

            describe_saved_launch(self._launch_folder, self.folder, process)
        is_fault = process is not None and process.dump is not None and process.dump.outcome is not None
        return replace(
            attempt, unrecorded=self._unavailable or next(declined, None), replay=rescued if is_fault else None
        )

    def _may_have_used_tma(self) -> bool:
        """In any process, probed or not. A recording that was removed rules nothing out."""
        from gpudoctor.evidence.recorder.files import read_recording
        from gpudoctor.evidence.sanitizer.library_kernels import may_use_tma

        recordings = filter(None, (read_recording(self.folder, pid) for pid in recorded_processes(self.folder)))
        return self._has_swept or any(
            recording.header.has_tensor_maps
            or any(may_use_tma(each.symbol, (size for _, size in each.parameters)) for each in recording.functions())
            or self._may_hide_bulk_copies(recording)
            for recording in recordings
        )

    def _may_hide_bulk_copies(self, recording: "Recording") -> bool:
        """An old initcheck misses plain ones. Any release misses Triton's, which the probe rules out only at exit."""
        from gpudoctor.evidence.sanitizer.library_kernels import is_library_symbol, may_be_tritons

        marked = set(filter(may_be_tritons, recording.may_copy_in_bulk()))
        if not marked:
            return False
        probe = read_probe_files(self._probe_folder, recording.pid)
        if recording.has_python_stacks and not probe.of(protocol.Exit):
            return True
        unread = marked.difference(*(each.by_kernel for each in probe.of(protocol.BulkCopies)))
        return self._settings.old_sanitizer and not all(map(is_library_symbol, unread))

    def _load(self) -> dict[str, str] | None:
        try:
            added = _library_path(self._settings.environment)
            self.folder.mkdir(mode=0o700)
        except (RecorderUnavailable, OSError) as problem:
            log.debug("the program runs unrecorded: %s", problem)
            self._unavailable = problem.reason if isinstance(problem, RecorderUnavailable) else "unusable-cache"
            return None
        return added

    def _run(self, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, daemon=True))
        self._threads[-1].start()

    def _sweep(self) -> None:
        """A ring takes 8 MiB, so that of a process which ended well does not wait for the end of the job."""
        _remove_abandoned(self.folder.parent)
        while not self._stopping.wait(_SWEEP_S):
            with ignoring(log, f"keep {self.folder} young", OSError):
                os.utime(self.folder)
            with ignoring(log, "remove old recordings", OSError, ValueError):
                for pid in sorted(recorded_processes(self.folder))[_MOST_KEPT * self._settings.looks_for_races :]:
                    header = None if psutil.pid_exists(pid) else read_header(self.folder, pid)
                    if header and not header.error and not self._has_other_fault(pid):
                        self._has_swept = True
                        self._keep_last_launch(pid)
                        for path in self.folder.glob(f"{pid}.*"):
                            path.unlink()

    def _keep_last_launch(self, pid: int) -> None:
        """A kill leaves no traceback, so nothing else says how far the process got."""
        files = read_probe_files(self._probe_folder, pid)
        if files.of(protocol.Start) and not files.of(protocol.Exit):
            from gpudoctor.evidence.recorder.read import last_launch  # too slow an import for a healthy run

            if launch := last_launch(self.folder, pid):
                known = probed_pids(self._probe_folder)  # that folder is pruned, which bounds these as well
                self._last_launches = {key: each for key, each in self._last_launches.items() if key in known}
                self._last_launches[pid] = launch

    def _has_other_fault(self, pid: int) -> bool:
        summary = read_guard_summary(self._scratch, pid)
        return (self._dump_folder / f"{pid}.core").exists() or bool(summary and summary.stray_writes)

    def _serve(self) -> None:
        """Only the first is rescued. Closing the listener lets go of those that came since, and refuses the rest."""
        with ignoring(log, "rescue a process's memory", OSError, struct.error):
            while True:
                connection = self._listener.accept()[0]
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
                    break
                connection.close()
            self._listener.close()
            with connection:
                connection.settimeout(protocol.HOLD_LIMIT_S)
                [pid] = struct.unpack("i", connection.recv(4))
                connection.settimeout(None)
                problem = self._rescue(connection, pid)
            # Until it has been replayed, it counts as interrupted: gpudoctor may be killed meanwhile.
            saved = Replay(
                None, None, "interrupted", "gpudoctor was stopped first.", path=str(self._launch_folder), pid=pid
            )
            self._rescued = Replay(None, None, "not-rescued", problem, pid=pid) if problem else saved

    def _rescue(self, connection: socket.socket, pid: int) -> str | None:
        """What went wrong, if anything did."""
        dump = self._dump_folder / f"{pid}.core"
        arguments = (connection.fileno(), self.folder, pid, dump.absolute(), self._launch_folder.absolute())
        helper = subprocess.Popen(
            [sys.executable, "-m", "gpudoctor.autopsy.rescue", *map(str, arguments)],
            cwd=self.folder,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(filter(None, (_PACKAGE_PARENT, os.environ.get("PYTHONPATH")))),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[connection.fileno()],
            preexec_fn=os.setpgrp,  # out of reach of the terminal's Ctrl-C
        )
        connection.close()  # the program is let go as soon as the helper hangs up
        try:
            said = helper.communicate(timeout=_HELPER_LIMIT_S)[1].decode(errors="replace").strip()
        except subprocess.TimeoutExpired:
            helper.kill()
            said = "Reading it took too long."
        log.debug("the rescue of process %d ended with %s: %s", pid, helper.returncode, said)
        if helper.returncode == 0:
            return None
        shutil.rmtree(self._launch_folder, ignore_errors=True)
        return said.rpartition("\n")[2] or "The helper that reads it was killed."
