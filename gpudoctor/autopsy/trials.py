"""Run a saved launch, or a variant of it, in a process of its own: a fault ends the context."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpudoctor.autopsy import launcher
from gpudoctor.errors import ignoring
from gpudoctor.evidence.faults import SanitizerFinding
from gpudoctor.evidence.replay import SavedLaunch
from gpudoctor.store import saved_launch
from gpudoctor.supervise.launch.family import Lifeline
from gpudoctor.supervise.launch.sanitizer import read_sanitizer_folder, sanitizer_command

log = logging.getLogger(__name__)
_TRIAL_LIMIT_S = 10.0
_LEAST_USEFUL_S = 0.5
_POLL_S = 0.01
_PRINT_LIMIT = "64"
# A replay is run for its outcome. A dump would take seconds, and abort it.
_DUMP_VARIABLES = ("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", "CUDA_ENABLE_USER_TRIGGERED_COREDUMP")


@dataclass(frozen=True)
class Trial:
    faulted: bool | None  # None if it could not run, or did not end in time
    cuda_error: int | None = None
    reason: str | None = None
    finding: SanitizerFinding | None = None


class Trials:
    """All of them together end within `limit_s`."""

    def __init__(self, folder: Path, limit_s: float, is_cancelled: Callable[[], bool] = bool) -> None:
        self._is_cancelled = is_cancelled
        self.folder = folder
        self._deadline = time.monotonic() + limit_s

    def run(self, launch: SavedLaunch, sanitized: bool = False) -> Trial:
        with tempfile.TemporaryDirectory(prefix="gpudoctor-") as name:
            description, result = Path(name, saved_launch.LAUNCH_FILE), Path(name, "result.json")
            saved_launch.save(launch, description)
            command = [sys.executable, "-I", "-S", launcher.__file__, str(self.folder), str(description), str(result)]
            if sanitized:
                command = sanitizer_command("memcheck", Path(name), command, guarded=True)[0]
                command[command.index("--print-limit") + 1] = _PRINT_LIMIT
                command[1:1] = ["--show-backtrace", "device"]
            trial = Trial(None, reason="It did not end in time.")
            if (said := self.command(command)) is not None:
                trial = Trial(None, reason=f"It ended with no result: {said[1].strip()[-300:] or said[0]}")
            with ignoring(log, "read a replay's result", OSError, ValueError):
                trial = _trial(json.loads(result.read_bytes()), Path(name) if sanitized else None)
        log.debug("replayed %s with %d edits: %s", launch.symbol[:60], len(launch.edits), trial)
        return trial

    def command(self, command: Sequence[str], limit_s: float = _TRIAL_LIMIT_S) -> tuple[int, str] | None:
        """Its status and output, or None if it had to be ended. A kernel that spins ends with its process."""
        deadline = min(time.monotonic() + limit_s, self._deadline)
        if deadline - time.monotonic() < _LEAST_USEFUL_S or self._is_cancelled():
            return None
        environment = {name: value for name, value in os.environ.items() if name not in _DUMP_VARIABLES}
        with tempfile.TemporaryFile() as output, contextlib.closing(Lifeline()) as lifeline:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
                pass_fds=[lifeline.child_end],
            )
            lifeline.attach(process.pid)
            try:
                while (status := process.poll()) is None and time.monotonic() < deadline and not self._is_cancelled():
                    time.sleep(_POLL_S)
            finally:
                with contextlib.suppress(ProcessLookupError):  # nothing of it is left
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return None if status is None else (status, output.read().decode(errors="replace"))


def _trial(outcome: dict[str, Any], reports: Path | None) -> Trial:
    if outcome["status"] == launcher.UNABLE:
        return Trial(None, reason=outcome["text"])
    findings = read_sanitizer_folder(reports).findings if reports else ()
    finding = next((each for each in findings if each.outcome and each.fatal), None)
    if finding is not None:
        access, highest = finding.access, finding.highest_address
        if outcome["moved"] and access and access.address and access.space == "global":
            access = replace(access, address=launcher.moved_back(access.address))
            highest = highest and launcher.moved_back(highest)
        # Its allocations and its host stack are the launcher's own.
        finding = replace(finding, access=access, nearest=None, highest_address=highest, launch_stack=())
    return Trial(outcome["status"] == launcher.FAULTED, outcome["error"] or None, finding=finding)
