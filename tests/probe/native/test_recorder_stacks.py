"""The Python stack and the autograd node of a recorded launch."""

import os
import shutil
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS])
@pytest.mark.parametrize(
    "variant",
    [
        '(f"candidate_{number}.py", "run", 0, 0)',
        '("candidate.py", f"run_{number}", 0, 0)',
        '("candidate.py", "run", number, 0)',
        '("candidate.py", "run", 0, number)',
    ],
    ids=["file", "name", "first line", "body"],
)
def test_a_function_that_takes_a_freed_ones_address_has_its_own_line(recorded, python, variant):
    expected = recorded.run(
        f"""
        import marshal
        gather, result = kernel("gather"), []
        def try_out(file, name, before, within):
            source = "\\n" * before + f"def {{name}}():\\n" + "\\n" * within + "    launch(gather, 1, 2)"
            defined = {{}}
            exec(marshal.loads(marshal.dumps(compile(source, file, "exec"))), globals(), defined)  # as from a .pyc
            defined[name]()
            result.append(repr([file, before + within + 2, name]))
        for number in range(10, 60):
            try_out(*{variant})
        """,
        python,
    )
    callers = [recorded.recording.stack(each.stack)[-2] for each in recorded.launches()]
    assert [repr([each.file, each.line, each.function]) for each in callers] == expected


def test_code_that_is_compiled_anew_for_each_step_is_written_once(recorded):
    recorded.run("""
        gather, kept = kernel("gather"), []
        for _ in range(500):
            kept.append(compile("launch(gather, 1, 2)", "<string>", "eval"))
            eval(kept[-1])
    """)
    [names] = recorded.folder.glob("*.names")
    assert 1 <= sum(line.startswith("stack") for line in names.read_text().splitlines()) < 10
