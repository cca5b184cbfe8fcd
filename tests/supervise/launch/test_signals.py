"""What ends a job after a signal, and what its verdict then is."""

import json
import os
import sys
import time
from signal import SIGHUP, SIGINT, SIGTERM

import psutil
import pytest
from doctor import is_running, wait_until
from jobs import Job, source

# With a stall reported after a second, in place of a minute.
IMPATIENT = "from gpudoctor.supervise.monitor import watchdog; watchdog.REPORT_AFTER_S = 1.0\nimport gpudoctor.__main__"
DEADLOCK = """
    import ctypes
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex); ready(); libc.pthread_mutex_lock(mutex)
"""


def watched(code, folder, *options, impatient=False, **more):
    doctor = ("-c", IMPATIENT) if impatient else ("-m", "gpudoctor")
    return Job([sys.executable, *doctor, "run", *options, "--", sys.executable, "-c", source(code)], folder, **more)


def verdict(job):
    done = job.finish()
    [result] = json.loads(done.stdout)["results"]
    return result["outcome"], done.status


@pytest.mark.slow
@pytest.mark.parametrize(
    "number, then, outcome, status",
    [
        (SIGHUP, "pass", "ok", 0),
        (SIGTERM, "pass", "ok", 0),
        (SIGINT, "pass", "ok", 0),
        (SIGTERM, "sys.exit(1)", None, 143),
        (SIGTERM, "signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)", None, 143),
        (SIGTERM, "raise RuntimeError('Process 7 got signal: 15')", None, 143),
        (SIGHUP, "int('x')", "error", 1),
        (SIGTERM, "os.abort()", "crash", 1),
    ],
)
def test_a_job_that_handles_a_signal_is_judged_on_how_it_ends(tmp_path, number, then, outcome, status):
    with watched(f"count({number}); ready(); until(lambda: got); {then}", tmp_path, "--json") as job:
        job.ready()
        os.kill(job.pid, number)
        assert verdict(job) == (outcome, status)


def test_a_handled_signal_still_stops_the_repeats(tmp_path):
    with watched("count(15); ready(); until(lambda: got)", tmp_path, "--json", "--repeat=50") as job:
        job.ready()
        os.kill(job.pid, SIGTERM)
        assert verdict(job) == ("ok", 143)


@pytest.mark.slow
def test_only_a_second_ctrl_c_ends_a_job_that_ignores_signals(tmp_path):
    with watched("for s in (2, 15): signal.signal(s, signal.SIG_IGN)\nready(); time.sleep(100)", tmp_path) as job:
        pid = job.ready()
        for number in (SIGINT, SIGTERM, SIGTERM):
            os.kill(job.pid, number)
            time.sleep(0.3)
        job.expect("Another Ctrl-C ends it")
        time.sleep(4)
        assert is_running(pid)
        os.kill(job.pid, SIGINT)
        done = job.finish()
    assert done.status == 130 and b"INTERRUPTED" in done.stdout and not is_running(pid)


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["input('> ')", "import readline; input('> ')"])
def test_ctrl_c_at_a_prompt_is_the_programs_however_often(tmp_path, prompt):
    code = f"while True:\n  try: {prompt}; break\n  except KeyboardInterrupt: print('again')"
    with watched(code, tmp_path, terminal=True) as job:
        for times in (1, 2, 3):
            job.expect("> ", times)
            time.sleep(0.3)
            job.type("\x03")
        time.sleep(3)
        job.type("\n")
        done = job.finish()
    assert done.status == 0 and done.stderr.count(b"again") == 3


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_on_a_job_that_cannot_answer_gives_the_autopsy(tmp_path, send):
    with watched(DEADLOCK, tmp_path, "--json", impatient=True) as job:
        pid = job.ready()
        job.expect("left running")
        send(job.pid, SIGINT)
        assert verdict(job) == ("hang", 130) and not is_running(pid)


@pytest.mark.slow
def test_under_passthrough_that_ends_as_ctrl_c_does(tmp_path):
    with watched(DEADLOCK, tmp_path, "--passthrough", impatient=True) as job:
        job.ready()
        job.expect("left running")
        os.killpg(job.pid, SIGINT)
        done = job.finish()
    assert (done.status, done.stdout) == (-SIGINT, b"") and b"HANG" in done.stderr


def test_ctrl_c_that_kills_a_stalled_job_gives_hang(tmp_path):
    with watched("import threading; threading.Event().wait()", tmp_path, "--json", impatient=True) as job:
        job.expect("left running")
        os.killpg(job.pid, SIGINT)
        assert verdict(job) == ("hang", 130)


@pytest.mark.parametrize("number", [SIGTERM, pytest.param(SIGINT, marks=pytest.mark.slow)])
def test_an_idle_server_gets_its_signal_and_its_time_during_a_reported_stall(tmp_path, number):
    code = f"""
        def stop(*_): time.sleep({0.1 if number == SIGTERM else 5}); print("saved"); sys.exit()
        signal.signal({number}, stop); ready(); signal.pause()
    """
    with watched(code, tmp_path, "--json", impatient=True) as job:
        job.ready()
        job.expect("left running")
        os.kill(job.pid, number)
        assert verdict(job) == ("ok", 0) and b"saved" in job.seen["stderr"]


def test_a_terminal_that_hangs_up_is_heard_once(tmp_path):
    with watched("count(1); ready(); settle(); open('got', 'w').write(str(got))", tmp_path, terminal=True) as job:
        job.ready()
        job.hang_up()
        done = job.finish()
    assert (done.status, done.files) == (0, {"got": b"[1]"})


def test_the_job_can_ask_for_a_password(tmp_path):
    with watched("print(open('/dev/tty').readline().upper())", tmp_path, terminal=True) as job:
        job.type("secret\n")
        assert b"SECRET" in job.finish().stderr


def test_a_signal_to_all_that_are_called_gpudoctor_reaches_the_job(tmp_path):
    """As `pkill -f "gpudoctor run"` would send it."""
    with watched("count(15); ready(); settle(); print(got)", tmp_path, "--passthrough") as job:
        job.ready()
        doctor = psutil.Process(job.pid)
        for process in (doctor, *doctor.children()):
            if "gpudoctor run" in " ".join(process.cmdline()):
                process.terminate()
        assert job.finish().stdout == b"[15]\n"


def test_orphans_are_reaped_while_the_job_runs(tmp_path):
    with watched("os.system('for i in 1 2 3 4 5; do true & done'); ready(); until_told()", tmp_path) as job:
        job.ready()
        children = psutil.Process(job.pid).children
        wait_until(lambda: all(is_running(child.pid) for child in children()))
        job.tell()
        assert job.finish().status == 0


SPINNING_NVML = """
import os
from types import SimpleNamespace as Of
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUtilizationRates(gpu): return Of(gpu=100, memory=0)
def nvmlDeviceGetPowerUsage(gpu): return 120_000
def nvmlDeviceGetEnforcedPowerLimit(gpu): return 700_000
def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [Of(pid=int(open("ready.sync").read()))] if os.path.exists("ready.sync") else []
"""
# It has the driver's thread, which answers a request for a dump, and waits for its kernel for ever.
SPINS = """
    import ctypes, threading
    def as_the_driver():
        signal.pthread_sigmask(signal.SIG_BLOCK, {2, 15}); ctypes.CDLL(None).prctl(15, b"cuda-EvtHandlr")
        os.mkfifo(pipe := os.environ["CUDA_COREDUMP_PIPE"].replace("%p", str(os.getpid())))
        os.read(os.open(pipe, os.O_RDWR), 1); open("dumped", "w"); os._exit(1)
    threading.Thread(target=as_the_driver, daemon=True).start()
"""


@pytest.mark.slow
@pytest.mark.parametrize("send, number", [(os.killpg, SIGINT), (os.kill, SIGINT), (os.kill, SIGTERM)])
def test_a_stuck_kernel_is_dumped_before_a_signal_ends_its_job(tmp_path, send, number):
    (tmp_path / "pynvml.py").write_text(SPINNING_NVML)
    with watched(SPINS + DEADLOCK, tmp_path, "--json", impatient=True, env={"PYTHONPATH": str(tmp_path)}) as job:
        job.ready()
        job.expect("left running")
        time.sleep(2)
        send(job.pid, number)
        assert verdict(job) == ("hang", 128 + number) and (tmp_path / "dumped").exists()
