"""`attach` with a stand-in NVML and a stand-in cuda-gdb: who is paused, and that nobody stays so."""

import contextlib
import os
import shutil
import signal
import sys

import psutil
import pytest
from attached_jobs import Machine
from doctor import FIXTURES, doctor, is_running, start, wait_until

from gpudoctor.evidence.log.debugger import read_debugged_kernel
from gpudoctor.supervise.attach import debugger
from gpudoctor.system.toolkit import find_tool

slow = pytest.mark.slow
WAITS = "use_gpu(); ready(); synchronize()"
POLLS = """
    class Event: query = bool
    def wait(tries=0):
        while not Event.query():
            tries += 1; time.sleep(0.01)
    use_gpu(); ready(); wait()
"""
STEPS = "use_gpu(); ready()\ndef f():\n    for step in range(10**9): sum(range(10**5))\nf()"
FOCUS = "[Switching focus to CUDA kernel 0, grid 9, block (5,0,0), thread (0,0,0), device 0, sm 4, warp 0, lane 0]\n"
TABLE = """\
  Kernel Parent Dev Grid Status                   SMs Mask GridDim BlockDim Invocation
*      0      -   0    9 Active 0x000000000000000000000010 (8,1,1) (32,1,1) keep_top_k()
"""
FRAMES = """\
#0  0x00007f01 in sum () at /opt/site-packages/triton/language/standard.py:291
#1  keep_top_k<<<(8,1,1),(32,1,1)>>> () at /my code/filter.py:23
"""


@pytest.fixture
def machine(tmp_path):
    with contextlib.closing(Machine(tmp_path)) as made:
        made.debugger(f"cat <<'END'\n{FOCUS}{TABLE}{FRAMES}END")
        yield made


def is_paused(pid):
    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


@pytest.mark.parametrize(
    "text, line",
    [
        (FOCUS + TABLE + FRAMES, 23),
        (FRAMES, 23),
        ("(cuda-gdb) " + FRAMES.splitlines()[1], 23),
        (FOCUS + TABLE + "#0  keep_top_k () at /a/triton/language/core.py:9 in _Z1f inlined from filter.py:22\n", 22),
        (TABLE + "#0  0x00007f01 in sched_yield () at ../sysdeps/unix/syscall-template.S:120\n", None),
    ],
)
def test_the_kernel_and_the_users_line_are_read(text, line):
    kernel = read_debugged_kernel(text)
    assert (kernel.name, kernel.grid, kernel.source and kernel.source.line) == ("keep_top_k", (8, 1, 1), line)


def test_a_transcript_from_an_h100():
    kernel = read_debugged_kernel((FIXTURES / "cuda-gdb" / "top-k-filter.txt").read_text())
    assert (kernel.name, kernel.source.line, kernel.block, kernel.grid) == ("keep_top_k", 23, (5, 0, 0), (8, 1, 1))
    assert kernel.source.file.endswith("/31-top-k-filter.py")


def test_a_backtrace_of_the_host_is_no_kernel():
    assert read_debugged_kernel("No CUDA kernels.\n#0  0x00007f01 in main () at main.c:3\n") is None


@slow
@pytest.mark.parametrize("code", [WAITS, POLLS])
def test_a_spinning_kernel_is_named(machine, code):
    pid = machine.start(code)
    machine.gpu(pid, load=100)
    result = machine.attach("--json", pid).result
    assert (result["outcome"], result["hang"]["gpu"], result["pid"]) == ("hang", "spinning", pid)
    assert [result["kernel"][each] for each in ("name", "file", "line")] == ["keep_top_k", "/my code/filter.py", 23]


@pytest.mark.slow
def test_a_rank_in_one_long_native_call_is_not_paused_beside_a_waiting_peer(machine):
    codes = WAITS, "use_gpu(); ready(); sum(range(10**15))"
    pids = [machine.start(code, RANK=str(rank), WORLD_SIZE="2") for rank, code in enumerate(codes)]
    machine.gpu(*pids, load=100)
    result = machine.attach("--json", *pids).result
    assert [each["reason"] for each in result["attached"]["processes"]] == ["awaits-gpu", "computes-or-waits"]
    assert result["outcome"] is None and not (machine.folder / "debugged").exists()


@slow
def test_the_hosts_process_ids_in_a_container_do_not_make_the_gpu_shared(machine):
    pid = machine.start(WAITS)
    machine.gpu(2**22 + 1, load=100)
    assert machine.attach("--json", pid).result["hang"]["gpu"] == "spinning"


@slow
@pytest.mark.parametrize(
    "code, gpu, others, options, state",
    [
        (WAITS, {"load": 100, "traffic": 30}, (), (), "working"),
        (STEPS, {"load": 100}, (), (), "working"),  # small kernels, which read as spinning
        (WAITS, {"load": 100}, (2**22 + 1,), (), "waiting"),
        ("use_gpu(); ready(); deadlock()", {}, (), (), "stuck"),
        (WAITS, {"load": 100}, (), ("--no-debugger",), "stuck"),
    ],
)
def test_only_a_stuck_job_with_a_spinning_gpu_meets_the_debugger(machine, code, gpu, others, options, state):
    pid = machine.start(code)
    machine.gpu(pid, *others, **gpu)
    assert machine.attach("--json", *options, pid).result["attached"]["state"] == state
    assert not (machine.folder / "debugged").exists()


@slow
@pytest.mark.parametrize("killed", ["gpudoctor", "debugger", "both", "all three"])
@pytest.mark.parametrize("way", ["signal", "gdb"])
def test_the_job_is_never_left_stopped(machine, killed, way):
    if way == "gdb" and not shutil.which("gdb"):
        pytest.skip("there is no gdb")
    if (way, killed) == ("signal", "all three"):
        pytest.skip("only ptrace's stop ends with the tracer")
    pid = machine.start(WAITS)
    machine.gpu(pid, load=100)
    hold = f"touch {machine.folder}/held; until [ -e {machine.folder}/go ]; do sleep 0.1; done"
    gdb = f"exec gdb -nx -batch -iex 'set debuginfod enabled off' -p {pid} -ex 'shell {hold}'"
    machine.debugger(gdb if way == "gdb" else f"kill -STOP {pid}; {hold}")
    with start("attach", "--seconds=1", pid, env={**os.environ, **machine.env}, start_new_session=True) as attach:
        try:
            wait_until(lambda: (machine.folder / "held").exists() and is_paused(pid))
            stopper = psutil.Process(int((machine.folder / "debugged").read_text()))
            if killed == "all three":
                stopper.parent().kill()
            if killed != "debugger":
                os.killpg(attach.pid, signal.SIGKILL)
            if killed != "gpudoctor":
                stopper.kill()
        finally:
            (machine.folder / "go").touch()
        wait_until(lambda: not is_running(stopper.pid) and not is_paused(pid))
        attach.communicate()
    before = psutil.Process(pid).cpu_times().user
    wait_until(lambda: psutil.Process(pid).cpu_times().user > before)


@pytest.mark.skipif(not find_tool("cuda-gdb"), reason="there is no cuda-gdb")
def test_the_real_debugger_runs_the_commands_and_detaches(machine):
    pid = machine.start("ready(); deadlock()")
    assert debugger.running_kernel(psutil.Process(pid), machine.folder / "said") == "no-kernel"
    said = (machine.folder / "said").read_text()
    assert "No CUDA kernels" in said and "#1 " in said and not is_paused(pid)


def test_a_debugger_that_hangs_is_ended_and_the_job_resumed(machine, monkeypatch):
    pid = machine.start("ready(); deadlock()")
    machine.debugger(f"kill -STOP {pid}; exec sleep 100")
    monkeypatch.setenv("PATH", machine.env["PATH"])
    assert debugger.running_kernel(psutil.Process(pid), machine.folder / "said", limit_s=1) == "timed-out"
    assert not is_paused(pid) and not is_running(int((machine.folder / "debugged").read_text()))


@slow
@pytest.mark.parametrize(
    "code, call, outcome",
    [
        (WAITS, "load", "hardware"),
        (WAITS, "init", "hardware"),
        (STEPS, "load", "ok"),
        ("ready(); deadlock()", "load", "hang"),
        ("use_gpu(); ready(); deadlock()", "pids", "hang"),  # the driver still gives the load
    ],
)
def test_a_stuck_driver_is_blamed_only_for_a_job_that_waits_for_it(machine, code, call, outcome):
    pid = machine.start(code)
    machine.gpu(hangs=[call])
    result = machine.attach("--json", pid, seconds=1).result
    assert (result["outcome"], "--gpu-reset" in " ".join(result["notes"])) == (outcome, outcome == "hardware")
    assert not (machine.folder / "debugged").exists()


@slow
def test_a_stuck_driver_under_run_is_not_taken_for_a_slow_start(machine):
    machine.gpu(hangs=["load"])
    script = machine.script("def _lazy_init(): ctypes.CDLL(None).pause()\nuse_gpu(); _lazy_init()")
    result = doctor("run", "--json", "--stall=3", "--", sys.executable, script, env=machine.env, timeout=60).result
    assert (result["outcome"], result["next"]) == ("hardware", "gpudoctor env")
    assert "nvmlDeviceGetUtilizationRates" in result["message"]
