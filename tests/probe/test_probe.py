"""The probe, through `gpudoctor run` and a stand-in driver."""

import subprocess
import textwrap

import pytest
from doctor import doctor, run_code, run_python
from pythons import other_pythons

FAULT = "import stand_in_gpu; stand_in_gpu.fault({})"


@pytest.mark.slow
@pytest.mark.parametrize(
    "error, outcome",
    [
        (700, "illegal-access"),
        (716, "illegal-access"),
        (710, "device-assert"),
        (719, "context-corruption"),
        (702, "hang"),
        (214, "hardware"),
    ],
)
def test_a_fault_that_would_exit_0_is_caught(stand_in_driver, error, outcome):
    finished = run_code(FAULT.format(error))
    result = finished.result
    assert (result["outcome"], result["cuda_error"], result["sticky"]) == (outcome, error, True)
    assert (result["exit_status"], finished.status) == (0, 1)


@pytest.mark.parametrize(
    "code",
    [
        "import os; {fault}; os._exit(0)",
        "import atexit; atexit.register(exec, '{fault}', {{}})",
        "import multiprocessing as m; m.get_context('fork').Process(target=exec, args=['{fault}']).start()",
        "import multiprocessing as m; m.get_context('spawn').Process(target=exec, args=['{fault}']).start()",
        "import subprocess, sys; subprocess.run(['sh', '-c', '\"$@\"; true', 'sh', sys.executable, '-c', '{fault}'])",
    ],
)
@pytest.mark.slow
def test_the_closing_synchronize_runs_however_and_wherever_python_ends(stand_in_driver, code):
    assert run_code(code.format(fault=FAULT.format(700))).result["outcome"] == "illegal-access"


def test_a_fault_is_awaited_while_the_drivers_event_thread_waits_on_a_lock(stand_in_driver):
    code = """
        import ctypes, stand_in_gpu, threading, time
        def handle_the_fault():
            ctypes.CDLL(None).prctl(15, b"cuda-EvtHandlr")
            named.set()
            threading.Event().wait(1.5)
            stand_in_gpu.fault()
            threading.Event().wait()
        stand_in_gpu.use()
        named = threading.Event()
        thread = threading.Thread(target=handle_the_fault, daemon=True)
        thread.start()
        named.wait()
        time.sleep(0.1)
        print(open(f"/proc/self/task/{thread.native_id}/wchan").read())
    """
    finished = run_code(textwrap.dedent(code))
    if "futex" not in finished.stderr:
        pytest.skip("this kernel does not say what a thread waits for")
    assert finished.result["outcome"] == "illegal-access"


@pytest.mark.slow
@pytest.mark.parametrize("wchan", ["", "0"])
@pytest.mark.parametrize("then, outcome", [("stand_in_gpu.fault()", "illegal-access"), ("pass", "ok")])
def test_a_fault_is_awaited_where_the_kernel_hides_what_a_thread_waits_for(stand_in_driver, wchan, then, outcome):
    code = f"""
        import ctypes, stand_in_gpu, sys, threading, time
        def handle_the_fault():
            ctypes.CDLL(None).prctl(15, b"cuda-EvtHandlr")
            named.set()
            time.sleep(0.8)
            {then}
            time.sleep(100)
        stand_in_gpu.use()
        closing = sys.modules["_gpudoctor_probe.closing"]
        read_text = closing.read_text
        closing.read_text = lambda path: {wchan!r} if path.endswith("/wchan") else read_text(path)
        named = threading.Event()
        threading.Thread(target=handle_the_fault, daemon=True).start()
        named.wait()
    """
    assert run_code(textwrap.dedent(code)).result["outcome"] == outcome


@pytest.mark.parametrize("first_wait, waits", [("0, True", 1), ("0, False", 2), ("700, True", 2)])
def test_devices_share_the_wait_for_the_driver_unless_it_was_not_quiet(stand_in_driver, first_wait, waits):
    code = f"""
        import stand_in_gpu, sys
        stand_in_gpu.use(0), stand_in_gpu.use(1)
        def settle(driver):
            print("waits after", stand_in_gpu.variable("synchronizes").value, file=sys.stderr, flush=True)
            return {first_wait}
        sys.modules["_gpudoctor_probe.closing"]._settle = settle
    """
    said = [line for line in run_code(textwrap.dedent(code)).stderr.splitlines() if line.startswith("waits after")]
    assert len(said) == waits and said[0] == "waits after 2"  # both devices had finished their work


@pytest.mark.slow
def test_an_event_thread_that_never_rests_is_noted(stand_in_driver):
    code = """
        import ctypes, hashlib, stand_in_gpu, sys, threading
        def work():
            ctypes.CDLL(None).prctl(15, b"cuda-EvtHandlr")
            named.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)
        stand_in_gpu.use()
        sys.modules["_gpudoctor_probe.closing"].SETTLE_LIMIT_S = 0.3
        named = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        named.wait()
    """
    result = run_code(textwrap.dedent(code)).result
    assert result["outcome"] == "ok" and "a last fault may be unseen" in result["notes"][0]
    assert run_code("import stand_in_gpu; stand_in_gpu.use()").result["notes"] == []


@pytest.mark.slow
def test_sticky_is_measured(stand_in_driver):
    assert run_code("import stand_in_gpu; stand_in_gpu.use(); 1 / 0").result["sticky"] is False
    assert run_code(FAULT.format("999")).result["outcome"] == "context-corruption"
    assert run_code(FAULT.format("900, sticky=False")).result["outcome"] == "ok"


def test_a_program_that_never_touches_cuda_is_left_alone(stand_in_driver):
    code = """
        import os, sys, threading
        assert not {"torch", "triton", "numpy", "gpudoctor"} & set(sys.modules)
        assert threading.active_count() == 1 and not any("boot" in entry for entry in sys.path)
        import stand_in_gpu
        sys.modules["_gpudoctor_probe.start"].finish()
        assert stand_in_gpu.variable("synchronizes").value == 0
    """
    result = run_code(textwrap.dedent(code)).result
    assert (result["outcome"], result["backend"], result["sticky"]) == ("ok", None, None)


def test_the_closing_synchronize_is_bounded(stand_in_driver):
    code = "import sys, stand_in_gpu as gpu; gpu.use(); gpu.variable('hangs').value = 1\n"
    result = run_code(code + "sys.modules['_gpudoctor_probe.closing'].LIMIT_S = 0.3").result
    assert result["outcome"] == "ok" and "unchecked" in result["notes"][0]


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 7")
    code = "import sys; assert sys.modules['sitecustomize'].MARK == 7 and '_gpudoctor_probe' in sys.modules"
    assert run_code(code, env={"PYTHONPATH": str(tmp_path)}).result["outcome"] == "ok"


def test_a_failure_inside_the_probe_is_a_note(stand_in_driver):
    finished = run_code("import sys; sys.modules['_gpudoctor_probe.closing'].loaded_driver = None")
    assert finished.result["outcome"] == "ok" and finished.stderr == ""
    assert "could not make the closing synchronize" in finished.result["notes"][0]


def test_the_program_keeps_its_signal_handlers_and_faulthandler():
    code = """
        import faulthandler, os, signal, time
        faulthandler.enable()
        got = []
        for number in (signal.SIGUSR1, signal.SIGALRM):
            assert signal.signal(number, lambda number, frame: got.append(number)) == signal.SIG_DFL
            os.kill(os.getpid(), number)
        time.sleep(0.3)
        assert len(got) == 2
        os.kill(os.getpid(), signal.SIGSEGV)
    """
    finished = run_code(textwrap.dedent(code))
    assert finished.result["outcome"] == "crash" and "Fatal Python error" in finished.stderr
    assert finished.result["surfaced_at"]["line"] == 10


def test_a_worker_exception_is_the_cause_and_not_the_parents_exit(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import multiprocessing, sys\n"
        "def work():\n    raise KeyError('shard')\n"
        "if __name__ == '__main__':\n"
        "    p = multiprocessing.get_context('spawn').Process(target=work); p.start(); p.join(); sys.exit(p.exitcode)\n"
    )
    result = run_python(args=[script]).result
    assert (result["outcome"], result["exception"], result["surfaced_at"]["line"]) == ("error", "KeyError", 3)


@pytest.mark.slow
@pytest.mark.parametrize("python", other_pythons())
def test_any_python_runs_and_those_from_3_9_are_probed(stand_in_driver, python):
    is_probed = subprocess.run([python, "-c", "import sys; sys.exit(sys.version_info >= (3, 9))"]).returncode
    code = (FAULT.format(700) if is_probed else "pass") + "; import os\nif not os.fork(): os._exit(0)"
    finished = doctor("run", "--json", "--", python, "-B", "-c", code)
    assert finished.result["outcome"] == ("illegal-access" if is_probed else "ok")
    assert finished.stderr == ""
