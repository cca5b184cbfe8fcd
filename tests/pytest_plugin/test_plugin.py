"""Real pytest runs, on suites that fault through the stand-in driver, crash and sleep."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest
from doctor import is_running, wait_until

from gpudoctor.diagnose.result import result_of
from gpudoctor.evidence.outcome import Outcome
from gpudoctor.store import saved_run

HEADER = """\
import ctypes, os, sys, time, warnings
import pytest
import stand_in_gpu as gpu

gpu.use()
ARMED = os.environ.get("CUDA_ENABLE_COREDUMP_ON_EXCEPTION") == "1"

def mark(word):
    with open("marks", "a") as file:
        print(word, file=file)

def crash():
    ctypes.string_at(0)
"""
PYTEST = [sys.executable, "-m", "pytest", "-p", "gpudoctor.pytest_plugin.options", "--junitxml=results.xml"]


class Suite:
    def __init__(self, folder):
        self.folder = folder

    def write(self, body, name="test_suite.py"):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(HEADER + textwrap.dedent(body))
        return self

    def run(self, *options):
        (self.folder / "marks").unlink(missing_ok=True)
        done = subprocess.run([*PYTEST, *options], cwd=self.folder, capture_output=True, text=True, timeout=200)
        self.status, self.output = done.returncode, done.stdout + done.stderr
        print(self.output)
        return self

    @property
    def summary(self):
        return re.findall(r"^=+ (.*) in [\d.]+s.* =+$", self.output, re.MULTILINE)[-1]

    @property
    def marks(self):
        path = self.folder / "marks"
        return path.read_text().splitlines() if path.exists() else []

    def texts(self, tag="failure"):
        cases = ElementTree.parse(self.folder / "results.xml").iter("testcase")
        return {case.get("name"): each.text for case in cases for each in case.iter(tag)}


@pytest.fixture
def suite(tmp_path, stand_in_driver, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return Suite(tmp_path)


def test_a_healthy_suite_reads_as_under_plain_pytest_and_runs_in_one_process(suite, runs):
    suite.write("""
        mark(f"collected, armed: {ARMED}")

        @pytest.fixture
        def broken():
            raise ValueError("no fixture")

        @pytest.mark.parametrize("word", ["a b", "x::y[0]", "é"])
        def test_passes(word, tmp_path, record_property):
            record_property("word", word)
        def test_skips(): pytest.skip("not today")
        @pytest.mark.xfail(reason="known")
        def test_xfails(): assert 0
        def test_fails():
            print("CUDA error: an illegal memory access was encountered")
            assert [1] == [2]
        def test_errs(broken): pass
        def test_warns(): warnings.warn("careful", DeprecationWarning)
        def test_survives_an_error(): gpu.fault(1, sticky=False)
        def test_left_out(): pass
    """)

    def seen(*options):
        suite.run("-v", "-ra", "-o", "junit_family=xunit1", "-k", "not left_out", *options)
        xml = re.sub(r' time(stamp)?="[^"]*"', "", (suite.folder / "results.xml").read_text())
        return suite.status, re.sub(r"collecting \.\.\. |=+ \d+ failed.*", "", suite.output), suite.summary, xml

    assert seen() == seen("--gpudoctor")
    assert suite.summary == "1 failed, 5 passed, 1 skipped, 1 deselected, 1 xfailed, 1 warning, 1 error"
    assert suite.marks == ["collected, armed: False"]
    assert not list(runs.iterdir())


def test_an_unseen_fault_fails_its_test_once_and_is_run_again_armed(suite):
    suite.write("""
        @pytest.fixture(scope="session", autouse=True)
        def shared():
            yield
            mark("torn down")

        @pytest.mark.parametrize("name", ["before", "a guilty::one", "after"])
        def test_it(name):
            mark(f"{name} {ARMED}")
            assert not gpu.variable("error").value
            if "guilty" in name:
                print("its own output")
                gpu.fault()
    """).run("--gpudoctor")
    assert (suite.status, suite.summary) == (1, "1 failed, 2 passed")
    assert suite.marks == [
        *("before False", "a guilty::one False", "torn down"),
        *("a guilty::one True", "torn down"),
        *("after False", "torn down"),
    ]
    text = suite.texts()["test_it[a guilty::one]"]
    assert text.startswith("ILLEGAL ACCESS") and "The kernel is not known" in text
    assert suite.output.count("its own output") == 1
    run = saved_run.load(suite.folder / re.search(r"Evidence +(\S+)", text)[1])
    assert result_of(run, None).diagnosis.outcome is Outcome.ILLEGAL_ACCESS and len(run.attempts) == 2


def test_the_rerun_names_the_kernel_from_its_dump(suite, request):
    dump = request.config.rootpath / "tests" / "fixtures" / "dumps" / "wild.core.xz"
    suite.write(f"""
        import lzma, pathlib

        def test_it():
            gpu.fault()
            if ARMED:
                path = pathlib.Path(os.environ["CUDA_COREDUMP_FILE"].replace("%p", str(os.getpid())))
                path.write_bytes(lzma.open({str(dump)!r}).read())
    """).run("--gpudoctor")
    assert re.search(r"Kernel +\w+", suite.texts()["test_it"]) and "not known" not in suite.output


def test_a_fault_that_does_not_repeat_still_fails_even_under_xfail(suite):
    suite.write("""
        @pytest.mark.xfail
        def test_it():
            if not ARMED:
                gpu.fault(710)
                os.write(2, b"a.cu:7: scatter: block: [0,0,0], thread: [1,0,0] Assertion `i < n` failed.\\n")
                raise RuntimeError("CUDA error: device-side assert triggered")
    """).run("--gpudoctor")
    text = suite.texts()["test_it"]
    assert suite.summary == "1 failed"
    assert text.startswith("DEVICE ASSERT") and "i < n" in text and "did not repeat" in text
    assert "Exception in call" in suite.output


@pytest.mark.slow
def test_crashes_exits_and_hangs_fail_alone_and_are_not_run_again(suite):
    suite.write("""
        def test_misleads():
            print("RuntimeError: CUDA error: an illegal memory access was encountered")
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        def test_crashes():
            mark("crash")
            os.write(2, b"last words")
            crash()
        def test_exits(): os._exit(0)
        def test_hangs():
            mark("hang")
            time.sleep(100)
        def test_last(): pass
    """).run("--gpudoctor-stall", "3")
    texts = suite.texts()
    assert (suite.summary, suite.marks) == ("4 failed, 1 passed", ["crash", "hang"])
    assert texts["test_crashes"].startswith("CRASH") and "string_at(0)" in texts["test_crashes"]
    assert "last words" in suite.output and "Fatal Python error" not in suite.output
    assert float(re.findall(r" in ([\d.]+)s", suite.output)[-1]) > 3
    assert "status 0" in texts["test_exits"]
    assert texts["test_hangs"].startswith("HANG") and "time.sleep(100)" in texts["test_hangs"]


@pytest.mark.slow
def test_a_hang_on_the_gpu_is_run_again_with_the_dump_armed(suite, tmp_path, monkeypatch):
    (tmp_path / "nvml").mkdir()
    (tmp_path / "nvml" / "pynvml.py").write_text(
        textwrap.dedent(f"""
            from types import SimpleNamespace as Of
            def nvmlInit(): pass
            def nvmlDeviceGetCount(): return 1
            def nvmlDeviceGetHandleByIndex(index): return index
            def nvmlDeviceGetUUID(gpu): return "GPU-0"
            def nvmlDeviceGetUtilizationRates(gpu): return Of(gpu=100, memory=0)
            def nvmlDeviceGetEnforcedPowerLimit(gpu): return 700_000
            def nvmlDeviceGetComputeRunningProcesses(gpu): return [Of(pid=int(open("{tmp_path}/pid").read()))]
        """)
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "nvml"), prepend=":")
    suite.write("""
        def test_hangs():
            mark(f"armed: {ARMED}")
            with open("pid", "w") as file: print(os.getpid(), file=file)
            time.sleep(100)
        def test_last(): pass
    """).run("--gpudoctor-stall", "3")
    assert (suite.summary, suite.marks) == ("1 failed, 1 passed", ["armed: False", "armed: True"])
    assert "The GPU is spinning" in suite.texts()["test_hangs"]


@pytest.mark.slow
@pytest.mark.parametrize("scope, guilty", [("function", "test_first"), ("session", "test_last")])
def test_a_fault_in_a_teardown_fails_the_test_that_it_follows(suite, scope, guilty):
    suite.write(f"""
        @pytest.fixture(scope="{scope}")
        def thing():
            yield
            gpu.fault()
        def test_first(thing): pass
        def test_last(): pass
    """).run("--gpudoctor")
    assert (suite.summary, list(suite.texts())) == ("1 failed, 1 passed", [guilty])


@pytest.mark.slow
@pytest.mark.parametrize("scope, mishap", [("module", "gpu.fault()"), ("session", "crash()"), ("class", "crash()")])
def test_a_shared_fixture_that_ends_a_process_is_not_set_up_again(suite, scope, mishap):
    suite.write(f"""
        @pytest.fixture(scope="{scope}", params=["bad", "good"])
        def size(request):
            return request.param
        @pytest.fixture(scope="{scope}")
        def model(size):
            ARMED or mark(size)
            if size == "bad":
                {mishap}
            yield
        class TestAll:
            @pytest.mark.parametrize("number", range(3))
            def test_it(self, model, number): pass
    """).run("--gpudoctor")
    assert (suite.summary, suite.marks) == ("1 failed, 3 passed, 2 errors", ["bad", "good"])
    assert all("fixture 'model'" in text for text in [*suite.texts().values(), *suite.texts("error").values()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, mishap, word", [("test_bad.py", "gpu.fault()", "ILLEGAL ACCESS"), ("more/conftest.py", "crash()", "CRASH")]
)
def test_a_mishap_in_collection_is_an_error_of_collection(suite, name, mishap, word):
    suite.write("def test_it(): pass").write(mishap, name).run("--gpudoctor")
    assert (suite.status, suite.summary) == (2, "1 error") and word in suite.output
    suite.run("--gpudoctor", "--continue-on-collection-errors")
    assert (suite.status, suite.summary) == (1, "1 passed, 1 error")


def test_a_fault_outside_any_test_is_reported_and_does_not_loop(suite):
    suite.write("def test_it(): pass").write("gpu.fault()", "conftest.py").run("--gpudoctor")
    assert (suite.status, suite.summary) == (2, "1 error") and "outside any test" in suite.output
    suite.write("import atexit; ARMED or 'GPUDOCTOR_PROBE_DIR' in os.environ and atexit.register(crash)", "conftest.py")
    suite.run("--gpudoctor")
    assert (suite.status, suite.summary) == (1, "1 passed, 1 error") and "CRASH" in suite.output


def test_a_mock_of_ctypes_does_not_blind_the_check(suite):
    (suite.folder / "test_suite.py").write_text(
        textwrap.dedent("""
            from unittest import mock
            def test_mocks(monkeypatch): monkeypatch.setattr("ctypes.CDLL", mock.MagicMock())
            def test_faults(): __import__("stand_in_gpu").fault()
        """)
    )
    assert list(suite.run("--gpudoctor").texts()) == ["test_faults"]


@pytest.mark.slow
def test_maxfail_and_last_failed_count_across_processes(suite):
    suite.write("""
        def test_a(): mark("a"); crash()
        def test_b(): mark("b")
        def test_c(): mark("c"); assert 0
        def test_d(): mark("d")
    """)
    assert (suite.run("--gpudoctor", "-x").summary, suite.marks) == ("1 failed", ["a"])
    assert (suite.run("--gpudoctor", "--maxfail=2").summary, suite.marks) == ("2 failed, 1 passed", ["a", "b", "c"])
    assert (suite.run("--gpudoctor", "--lf").summary, suite.marks) == ("2 failed", ["a", "c"])


def test_ids_that_change_between_processes_fail_and_do_not_loop(suite):
    suite.write("""
        @pytest.mark.parametrize("number", [os.getpid(), -os.getpid()])
        def test_it(number): crash()
    """).run("--gpudoctor")
    assert suite.summary == "2 failed" and "did not collect this test" in suite.output


@pytest.mark.parametrize(
    "options, status, words",
    [
        (["--gpudoctor", "-k", "nothing"], 5, "0 selected"),
        (["--gpudoctor", "absent.py"], 4, "not found: absent.py"),
        (["--gpudoctor", "-k", "quits"], 7, "enough"),
        (["--gpudoctor", "-s", "-k", "side"], 0, "guard: None"),
        (["--gpudoctor", "--collect-only"], 0, "2 tests collected"),
        (["--gpudoctor", "--pdb"], 4, "Leave out --pdb"),
        (["--gpudoctor-stall=nan"], 4, "above zero"),
        (["-s", "--gpudoctor-guard", "test_suite.py::test_side"], 0, "guard: end"),
        (["-s", "--gpudoctor-guard=start", "--", "test_suite.py::test_side"], 0, "guard: start"),
        (["--gpudoctor-guard=middle"], 4, "middle"),
    ],
)
@pytest.mark.slow
def test_options_and_exit_statuses(suite, options, status, words):
    suite.write("""
        def test_side(): print(f"guard: {os.environ.get('GPUDOCTOR_GUARD')}")
        def test_quits(): pytest.exit("enough", 7)
    """).run(*options)
    assert (suite.status, suite.output.count(words)) == (status, 1)


def test_ctrl_c_tears_fixtures_down_and_leaves_no_process(suite):
    suite.write("""
        @pytest.fixture(scope="session")
        def shared():
            yield
            mark("torn down")
        def test_first(): pass
        def test_waits(shared):
            mark(os.getpid())
            time.sleep(100)
        def test_never(): mark("never")
    """)
    with subprocess.Popen([*PYTEST, "--gpudoctor"], cwd=suite.folder, stdout=subprocess.PIPE, text=True) as process:
        [pid] = wait_until(lambda: suite.marks)
        os.kill(process.pid, signal.SIGINT)
        suite.output = process.communicate(timeout=60)[0]
    assert (process.returncode, suite.summary, suite.marks) == (2, "1 passed", [pid, "torn down"])
    assert not is_running(int(pid))


@pytest.mark.parametrize("dist", ["load", "loadfile"])
@pytest.mark.slow
def test_xdist_workers_share_the_suite_and_survive_faults(suite, dist):
    for name in "ab":
        body = f"""
            @pytest.mark.parametrize("number", range(6))
            def test_it(number, worker_id):
                ARMED or mark(f"{name} {{number}} {{worker_id}}")
                while len({{line.split()[2] for line in open("marks")}}) < 2:
                    time.sleep(0.05)
                if number == 2:
                    {"gpu.fault()" if name == "a" else "crash()"}
        """
        suite.write(body if dist == "load" else body.replace("< 2", "< 1"), f"test_{name}.py")
    suite.run("-p", "xdist.plugin", "-n", "2", "--dist", dist, "--gpudoctor")
    marks = [line.split() for line in suite.marks]
    assert suite.summary == "2 failed, 10 passed" and len({(name, number) for name, number, _ in marks}) == len(marks)
    if dist == "load":
        assert {lane for *_, lane in marks} == {"gw0", "gw1"}
    else:
        assert len({(name, lane) for name, _, lane in marks}) == 2


def test_without_the_flag_the_installed_plugin_imports_nothing_else(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    suite.write("""
        def test_it():
            for name in sorted(sys.modules):
                if "gpudoctor" in name and "editable" not in name or name == "torch":
                    mark(name)
    """)
    subprocess.run([sys.executable, "-m", "pytest"], cwd=suite.folder, check=True, capture_output=True)
    assert suite.marks == ["gpudoctor", "gpudoctor.pytest_plugin", "gpudoctor.pytest_plugin.options"]


@pytest.mark.slow
def test_a_stray_write_fails_the_session_and_no_innocent_test(suite, recordable_driver):
    suite.write("""
        from launching import allocate, kernel, launch
        def test_overruns():
            values = allocate(1001)
            launch(kernel("put_one"), values, 1001), ctypes.memset(values + 1001, 0, 4)
        def test_innocent(): pass
    """).run("--gpudoctor-guard")
    assert (suite.status != 0, suite.summary) == (True, "2 passed, 1 error")
    assert "put_one" in suite.output and "Any of its tests may have done it" in suite.output
