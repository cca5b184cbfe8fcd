"""Run the real command line, as a user would."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpudoctor.system import nvml

COMMAND = [sys.executable, "-m", "gpudoctor"]
PROGRAMS = Path(__file__).parent / "programs"
FIXTURES = Path(__file__).parent / "fixtures"


def impatient(seconds):
    """The command, reporting a stall after that long instead of a minute."""
    code = f"from gpudoctor.supervise.monitor import watchdog; watchdog.REPORT_AFTER_S = {seconds}"
    return [sys.executable, "-c", f"{code}\nimport gpudoctor.__main__"]


def stall_report(lines):
    """Reads on to the next report of a stall, as far as its first group that is not the odd one out.

    Ranks that began to wait just after the late one are not stuck yet.
    """
    assert any("left running" in line for line in lines)
    report = []
    for line in lines:
        report.append(line)
        if line.startswith(("  Stuck ", "  Also there ")):
            break
    return "".join(report)


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.stdout.startswith("{"), self.stdout + self.stderr
        return json.loads(self.stdout)

    @property
    def result(self):
        [result] = self.json["results"]
        return result


def doctor(*words, env=None, timeout=600, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, env={**os.environ, **(env or {})}, timeout=timeout, **options
    )
    finished = Finished(done.returncode, *(text.decode(errors="replace") for text in (done.stdout, done.stderr)))
    print(finished.stdout, finished.stderr, sep="\n")  # pytest shows it on a failure, which on a GPU may not come again
    assert "this is a bug in gpudoctor" not in finished.stderr, finished.stderr
    return finished


def run_python(*options, args, **more):
    """`gpudoctor run --json OPTIONS -- python ARGS`."""
    return doctor("run", "--json", *options, "--", sys.executable, *args, **more)


def run_code(code, *options, **more):
    return run_python(*options, args=["-c", code], **more)


def start(*words, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([*COMMAND, *map(str, words)], text=True, **options)


def wait_until(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def gpu_is_idle():
    return nvml.query("nvmlDeviceGetUtilizationRates", nvml.query("nvmlDeviceGetHandleByIndex", 0)).gpu == 0


def line_of(path, text):
    [number] = [number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if text in line]
    return number
