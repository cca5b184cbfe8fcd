"""A healthy suite gives the same status, output and files with `--gpudoctor` as without."""

import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from doctor import wait_until

from gpudoctor.pytest_plugin.messages import Mailbox, Orders

PLUGIN = ["-p", "gpudoctor.pytest_plugin.options"]
PRELUDE = """\
import atexit, os, sys, threading, time, warnings
import pytest
def mark(*words):
    with open("marks", "a") as file:
        print(*words, file=file)
"""
TWO_TESTS = "def test_a(): pass\ndef test_b(): pass"
MODULE = "def used():\n    return 1\ndef late():\n    return 2\ndef unused():\n    return 3\n"
FLAGS = "def test_a(): mark(sys.flags, set(sys.warnoptions) == {'error::UserWarning'}, sys._xoptions, __debug__)"
LEAKS = """
seen = []
def pytest_sessionstart(): mark("start")
def pytest_runtest_teardown(item): seen.append(item.name)
def pytest_sessionfinish(session):
    mark("finish", seen)
    if "test_a" in seen: session.exitstatus = 9
def pytest_terminal_summary(terminalreporter): terminalreporter.write_line(f"LEAKS {seen}")
def pytest_unconfigure(): mark("unconfigure")
atexit.register(mark, "exit")
"""
CALLER = """
class Counter:
    passed = 0
    def pytest_runtest_logreport(self, report): self.passed += report.when == "call" and report.passed
counter = Counter()
atexit.register(mark, "the caller's exit handler")
mark("before")
status = pytest.main(sys.argv[1:], plugins=[counter])
mark("after", int(status), counter.passed)
"""
THREADED_CALLER = """
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
mark("after", int(pytest.main(sys.argv[1:])))
"""


@dataclass
class Form:
    tests: str = TWO_TESTS
    conftest: str = ""
    start: str = "-m pytest"
    options: str = ""
    script: str = ""
    needs: str = "pytest"
    stdin: str = ""
    then: list[str] = field(default_factory=list)


FORMS = {
    "session hooks": Form(conftest=LEAKS),
    "a status made good": Form("def test_a(): assert 0", "def pytest_sessionfinish(session): session.exitstatus = 0"),
    "exit at the end": Form(conftest="def pytest_sessionfinish(): pytest.exit('no', 6)"),
    "hard exit at the end": Form(conftest="def pytest_unconfigure(): sys.stdout.flush(); os._exit(8)"),
    "exit at the start": Form(conftest="def pytest_sessionstart(): pytest.exit('no GPU', 6)"),
    "a broken conftest": Form(conftest="import absent"),
    "an unknown option": Form(options="--absent"),
    "options, header and statuses": Form(
        "def test_a(request): mark(request.config.option.size)",
        "def pytest_addoption(parser): parser.addoption('--size')\n"
        "def pytest_report_header(): return 'header'\n"
        "def pytest_report_collectionfinish(items): return f'{len(items)} found'\n"
        "def pytest_report_teststatus(report):\n    if report.when == 'call': return 'fine', 'f', 'FINE'",
        options="-v --size 3",
    ),
    "a loop of its own": Form(
        conftest="def pytest_runtestloop(session):\n"
        "    for item in session.items * 2: item.ihook.pytest_runtest_protocol(item=item, nextitem=None)\n"
        "    return True"
    ),
    "a thread from the start": Form(
        "import conftest\ndef test_a(): assert conftest.thread.is_alive()",
        "thread = threading.Thread(target=time.sleep, args=[60], daemon=True)\nthread.start()",
    ),
    "suite properties": Form(
        "def test_a(record_testsuite_property): record_testsuite_property('gpu', 'none')",
        "def pytest_unconfigure(): mark('gpu' in open('r.xml').read())",
        options="-q --junitxml=r.xml",
    ),
    "output and input": Form(
        "def test_a():\n    for word in input().split(): print(word, end='', flush=True); time.sleep(0.05)\n"
        "def test_b(): os.system('echo child')",
        options="-s --setup-show",
        stdin="a b c\n",
    ),
    "live logs": Form("import logging\ndef test_a(): logging.warning('hello')", options="-o log_cli=1"),
    "a mocked open": Form(
        "from unittest import mock\ndef test_a():\n"
        "    with mock.patch('builtins.open', mock.mock_open()) as opened: time.sleep(0.6)\n"
        "    opened.assert_not_called()"
    ),
    "the crash handler": Form("import faulthandler\ndef test_a(): mark(faulthandler.is_enabled())"),
    "Ctrl-C in a test": Form("def test_a(): os.kill(os.getpid(), 2); time.sleep(60)\ndef test_b(): pass", LEAKS),
    "stepwise": Form("def test_a(): assert 0\ndef test_b(): pass", options="--sw"),
    "flags": Form(FLAGS, start="-X dev -X mine=1 -W error::UserWarning -O -B -m pytest"),
    "isolated": Form(FLAGS, start="-I -m pytest"),
    "coverage run": Form(
        "import m\ndef test_a(): m.used()",
        start="-m coverage run --source=m -m pytest",
        then=["-m", "coverage", "report"],
    ),
    "pytest-cov": Form(
        "import m\ndef test_a(): m.used()",
        options="-p pytest_cov.plugin --cov=m --cov-fail-under=90",
        needs="pytest_cov",
    ),
    "a caller that has imported numpy": Form(start="main.py", script="import numpy" + CALLER),
    "a caller": Form(start="main.py", script=CALLER),
    "a caller with a thread": Form(FLAGS, start="-X dev -X mine -O main.py", script=THREADED_CALLER),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(form, *options):
        if importlib.util.find_spec(form.needs) is None:
            pytest.skip(f"it needs {form.needs}")
        folder = tmp_path / ("with" if options else "bare")
        folder.mkdir()
        for name, text in {"test_it.py": form.tests, "conftest.py": form.conftest, "main.py": form.script}.items():
            (folder / name).write_text(PRELUDE + text)
        (folder / "m.py").write_text(MODULE)
        (folder / "marks").touch()
        here = {"cwd": folder, "capture_output": True, "text": True, "timeout": 120, "input": form.stdin}
        done = subprocess.run([sys.executable, *form.start.split(), *PLUGIN, *form.options.split(), *options], **here)
        output = done.stdout + done.stderr
        if form.then:
            output += subprocess.run([sys.executable, *form.then], **here).stdout
        output = re.sub(r"in [\d.]+s| ?=+ ?", "", output.replace(str(folder), ""))
        return done.returncode, output, (folder / "marks").read_text()

    return run


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_it_ends_as_it_does_alone(run, name):
    assert run(FORMS[name], "--gpudoctor") == run(FORMS[name])


@pytest.mark.slow
def test_workers_under_xdist_get_the_flags(run):
    form = Form(FLAGS, start="-X dev -X mine=1 -O -B -m pytest", options="-p xdist.plugin")
    assert run(form, "--gpudoctor", "-n", "1")[2] == run(form)[2] != ""


UPLOADS = """
import subprocess
def pytest_sessionfinish():
    script = "for n in $(seq 600); do [ -e go ] && exec touch uploaded; sleep 0.1; done"
    subprocess.Popen(["sh", "-c", script], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""


def test_work_that_a_hook_leaves_running_goes_on(run, tmp_path):
    assert run(Form(conftest=UPLOADS), "--gpudoctor")[0] == 0
    (tmp_path / "with" / "go").touch()
    wait_until((tmp_path / "with" / "uploaded").exists)


GATHERS = """
seen = set()
def pytest_configure(config): hasattr(config, "workerinput") or mark("once")
def pytest_configure_node(node): node.workerinput["port"] = (1, 2)
def pytest_runtest_call(item): item.config.workeroutput.setdefault("seen", set()).add(item.config.workerinput["port"])
def pytest_testnodedown(node): seen.update(node.workeroutput.get("seen", ()))
def pytest_sessionfinish(session): hasattr(session.config, "workerinput") or mark(seen)
"""


@pytest.mark.slow
def test_under_xdist_a_conftest_acts_once_and_gathers_from_the_workers(run):
    form = Form(conftest=GATHERS, options="-p xdist.plugin -n 2")
    assert run(form, "--gpudoctor")[2] == run(form)[2] == "once\n{(1, 2)}\n"


FAULTS_MIDWAY = """
import m, stand_in_gpu as gpu
def test_a(): m.used()
def test_b(): gpu.fault()
def test_c(): m.late()
"""


def test_the_hooks_of_a_process_that_lost_its_context_have_their_effect(run, stand_in_driver):
    status, output, _ = run(Form(FAULTS_MIDWAY, LEAKS), "--gpudoctor")
    assert status == 9 and "test_it.py .F. " in output
    assert re.findall("LEAKS .*", output) == ["LEAKS ['test_a', 'test_b']", "LEAKS ['test_c']"]


def test_coverage_is_carried_over_a_fault(run, stand_in_driver):
    form = Form(FAULTS_MIDWAY, start="-m coverage run --source=m -m pytest", then=["-m", "coverage", "report"])
    assert re.search(r"m\.py +6 +1 ", run(form, "--gpudoctor")[1])


def test_a_caller_goes_on_once_after_a_fault_and_hears_every_result(run, stand_in_driver):
    marks = run(Form(FAULTS_MIDWAY, start="main.py", script=CALLER), "--gpudoctor")[2]
    assert marks.splitlines() == ["before", "after 1 2", "the caller's exit handler"]


def test_a_journal_is_read_in_whole_lines_however_it_grows(tmp_path):
    mailbox = Mailbox(tmp_path)
    mailbox.give_orders(Orders("", ""))
    writer = "import os, time\nfor n in range(3000):\n    for part in b'[%d,' % n, b'0]\\n': os.write(1, part)"
    heard = []
    with (tmp_path / "journal.jsonl").open("ab") as journal:
        child = subprocess.Popen([sys.executable, "-c", writer], stdout=journal)
    while child.poll() is None:
        heard += mailbox.news()
    assert [*heard, *mailbox.news()] == [[n, 0] for n in range(3000)]
