"""The Python stack and the autograd node of a recorded launch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from doctor import PROGRAMS

from gpudoctor.evidence.recorder.files import read_recording

PYENV = Path("~/.pyenv/versions").expanduser()
OTHER_PYTHONS = [
    shutil.which(f"python3.{minor}", path=os.pathsep.join([*map(str, PYENV.glob("*/bin")), os.defpath]))
    for minor in range(9, 15)
]
OTHER_PYTHONS = [*filter(None, OTHER_PYTHONS), *filter(None, os.environ.get("GPUDOCTOR_TEST_PYTHONS", "").split(":"))]


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_stacks_are_pythons_own(recorded, python):
    expected = recorded.run(
        """
        import threading, traceback
        result, gather = [], kernel("gather")
        def both():
            launch(gather, 1, 2); result.append([list(each)[:3] for each in traceback.extract_stack()])
        def größe():
            yield both()
        class Module:
            def _wrapped_call_impl(self):
                return [next(größe()) for _ in range(1)]
        module = Module()
        module._wrapped_call_impl()
        for name in ("cell 1", "cell\\t2 \\\\ 文"):
            exec(compile("both()", name, "exec"))
        thread = threading.Thread(target=lambda: (driver.stand_in_use_context(context), both()))
        thread.start()
        thread.join()
        result = [id(module), result]
        """,
        python,
    )
    stacks = [recorded.recording.stack(each.stack)[:-1] for each in recorded.launches()]
    assert [[[each.file, each.line, each.function] for each in stack] for stack in stacks] == expected[1]
    assert [each.owner for each in recorded.launches()] == [expected[0], 0, 0, 0]


@pytest.mark.slow
def test_a_launch_in_backward_has_its_node_and_forward_line(recorded):
    recorded.run("""
        import threading, torch
        gather = kernel("gather")
        class Centre(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                launch(kernel("centre"), 1, 2)
                return x.clone()
            @staticmethod
            def backward(ctx, gradient):
                launch(gather, 1, 2)  # in backward
                return gradient
        def autograd_thread():
            ctypes.CDLL(None).prctl(15, b"pt_autograd_0")
            driver.stand_in_use_context(context)
            for _ in range(3):
                loss.backward(retain_graph=True)
        x = torch.ones(3, requires_grad=True) * 2
        launch(kernel("earlier"), 1, 2)
        loss = Centre.apply(x).sum()  # forward
        launch(kernel("later"), 1, 2)
        thread = threading.Thread(target=autograd_thread)
        thread.start()
        thread.join()
    """)
    [launch] = recorded.match("gather", None).launches
    assert launch.node.name == "CentreBackward"
    assert recorded.lines([launch.stack, launch.node.forward_stack]) == [
        *map(recorded.line, ("# in backward", "# forward"))
    ]


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_a_line_is_one_place_however_python_makes_its_call(recorded, python):
    """Once these have run a few times, Python calls them with no C code between."""
    recorded.run(
        """
        gather = kernel("gather")
        class Table:
            def __getitem__(self, index): launch(gather, 1, 2)
            @property
            def rows(self): launch(gather, 1, 2)
        def step(table):
            table[0]  # item
            table.rows  # property
        for _ in range(200):
            step(Table())
        """,
        python,
    )
    callers = [each.stack[:-2] for each in recorded.match("gather", None).launches]
    assert recorded.lines(callers) == [recorded.line("# item"), recorded.line("# property")]


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_a_deep_stack_keeps_its_inner_frames_and_never_has_another_module(recorded, python):
    modules = recorded.run(
        """
        gather = kernel("gather")
        def through_c(depth):
            return list(map(through_c, [depth - 1])) if depth else launch(gather, 1, 2)
        class Module:
            def _wrapped_call_impl(self, depth):
                through_c(depth)
        result = []
        for depth in [*range(300), *range(300, 0, -7)]:
            module = Module()
            module._wrapped_call_impl(depth)
            result.append([depth, id(module)])
        """,
        python,
    )
    for launch, (depth, module) in zip(recorded.launches(), modules, strict=True):
        functions = [each.function for each in recorded.recording.stack(launch.stack)]
        assert min(depth + 1, 250) <= functions.count("through_c") <= depth + 1
        assert launch.owner == module or (launch.owner == 0 and depth > 120)


CANDIDATES = """
from launching import *
import marshal
gather = kernel("gather")
def try_out(file, name, before, within):
    source = "\\n" * before + f"def {name}():\\n" + "\\n" * within + "    launch(gather, 1, 2)"
    defined = {}
    exec(marshal.loads(marshal.dumps(compile(source, file, "exec"))), globals(), defined)  # as from a .pyc
    defined[name]()
"""
BY_LINE = [("candidate.py", "run", number, 0) for number in range(10, 60)]


def trying_out(candidates):
    """Code that makes, runs and frees a function for each candidate, so that they take each other's addresses."""
    return f"{CANDIDATES}for candidate in {candidates}: try_out(*candidate)\n"


def assert_each_has_its_own_line(recorded, candidates):
    callers = [recorded.recording.stack(each.stack)[-2] for each in recorded.launches()[-len(candidates) :]]
    expected = [(file, before + within + 2, name) for file, name, before, within in candidates]
    assert [(each.file, each.line, each.function) for each in callers] == expected


def needs_code_watchers(python):
    if subprocess.run([python, "-c", "from _testcapi import add_code_watcher"], capture_output=True).returncode:
        pytest.skip("this Python has no code watchers, or no module to test them")


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
@pytest.mark.parametrize(
    "candidates",
    [
        [(f"candidate_{number}.py", "run", 0, 0) for number in range(10, 60)],
        [("candidate.py", f"run_{number}", 0, 0) for number in range(10, 60)],
        BY_LINE,
        [("candidate.py", "run", 0, number) for number in range(10, 60)],
    ],
    ids=["file", "name", "first line", "body"],
)
def test_a_function_that_takes_a_freed_ones_address_has_its_own_line(recorded, python, candidates):
    recorded.run(trying_out(candidates), python)
    assert_each_has_its_own_line(recorded, candidates)


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
@pytest.mark.parametrize(("taken", "left"), [(0, 7), (8, 0)])
def test_one_code_watcher_is_used_if_one_is_free(recorded, python, taken, left):
    needs_code_watchers(python)
    take_watchers = """
import contextlib
def take(count):
    added = []
    with contextlib.suppress(RuntimeError):
        while len(added) < count:
            added.append(ctypes.pythonapi.PyCode_AddWatcher(ctypes.CDLL(None).sched_yield))  # it gives 0
    return len(added)
"""
    code = f"{take_watchers}take({taken})\n{trying_out(BY_LINE)}result = take(8)"
    assert recorded.run(code, python) == left
    assert_each_has_its_own_line(recorded, BY_LINE)


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_addresses_are_not_trusted_in_a_subinterpreter(recorded, python):
    needs_code_watchers(python)
    recorded.run(
        f"""
        import _testcapi, threading
        launch(kernel("first"), 1, 2)
        thread = threading.Thread(target=_testcapi.run_in_subinterp, args=[{trying_out(BY_LINE)!r}])
        thread.start()
        thread.join()
        """,
        python,
    )
    assert_each_has_its_own_line(recorded, BY_LINE)


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
def test_addresses_are_not_trusted_in_a_python_that_was_started_again(recorded, python, tmp_path):
    needs_code_watchers(python)
    where = "import sysconfig; print(*sysconfig.get_config_vars('LIBDIR', 'LDLIBRARY'), sep='/', end='')"
    library = subprocess.check_output([python, "-c", where], text=True)
    subprocess.run(["cc", PROGRAMS / "restarts_python.c", "-ldl", "-o", tmp_path / "host"], check=True)
    if subprocess.run([tmp_path / "host", library, "import ctypes", "import ctypes"], capture_output=True).returncode:
        pytest.skip("this Python has no shared library, or like 3.12.1 cannot load ctypes twice")
    command = [tmp_path / "host", library, trying_out(BY_LINE[:1]), trying_out(BY_LINE)]
    recorded.recording = read_recording(tmp_path, int(subprocess.check_output(command, env=recorded.environment)))
    assert_each_has_its_own_line(recorded, BY_LINE)


def test_code_that_is_compiled_anew_for_each_step_is_written_once(recorded):
    recorded.run("""
        gather, kept = kernel("gather"), []
        for _ in range(500):
            kept.append(compile("launch(gather, 1, 2)", "<string>", "eval"))
            eval(kept[-1])
    """)
    [names] = recorded.folder.glob("*.names")
    assert 1 <= sum(line.startswith("stack") for line in names.read_text().splitlines()) < 10
