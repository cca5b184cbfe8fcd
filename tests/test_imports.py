"""Imports run one way: launch, record, judge, show."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "gpudoctor"
EVERYTHING = {"evidence", "diagnose", "shrink", "system", "report", "cases", "probe", "supervise"}
MAY_IMPORT = {
    "probe": set(),
    "shrink": set(),
    "evidence": set(),
    "kernels": set(),
    "diagnose": {"evidence"},
    "system": {"evidence"},
    "recipes": {"cases", "evidence", "kernels"},
    "cases": {"evidence", "probe", "recipes"},
    "report": {"evidence", "diagnose", "cases"},
    "supervise": EVERYTHING,
    "cli": EVERYTHING,
    "pytest_plugin": EVERYTHING,
}


def imports(folder):
    for path in (PACKAGE / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield path.name, node.module


def test_every_folder_has_a_rule():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == MAY_IMPORT.keys()


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_direction(folder):
    allowed = MAY_IMPORT[folder] | {folder, "errors"}
    own = [(file, name) for file, name in imports(folder) if name.startswith("gpudoctor.")]
    assert [(file, name) for file, name in own if name.split(".")[1] not in allowed] == []


@pytest.mark.parametrize("folder", sorted(MAY_IMPORT.keys() - {"kernels", "recipes", "cases", "probe"}))
def test_only_children_import_torch_or_triton(folder):
    assert [pair for pair in imports(folder) if pair[1].split(".")[0] in ("torch", "triton")] == []


def test_the_probe_needs_only_the_standard_library():
    """`inspect_` and `interpreter_` files exist to examine torch and Triton, and are loaded only to do so."""
    used = {name.split(".")[0] for file, name in imports("probe") if not file.startswith(("inspect_", "interpreter_"))}
    assert used <= sys.stdlib_module_names


def test_one_door_to_nvml():
    assert {file for folder in MAY_IMPORT for file, name in imports(folder) if name == "pynvml"} == {"nvml.py"}


def test_a_job_starts_before_the_judge_and_the_views_are_imported():
    code = (
        "import subprocess, sys\n"
        "subprocess.Popen = lambda *given, **options: sys.exit(print(*sys.modules))\n"
        "import gpudoctor.__main__"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, "run", "--", "true"], text=True).split()
    assert "gpudoctor.supervise.supervisor" in loaded
    assert {"gpudoctor.diagnose.diagnosis", "gpudoctor.report.terminal", "rich.console"}.isdisjoint(loaded)
