import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from doctor import doctor
from interpreted import run_program

from gpudoctor.evidence.code import Access, Allocation, Argument, Kernel
from gpudoctor.evidence.faults import InterpretedFault

PROGRAM = Path(__file__).parent / "programs" / "triton_kernels.py"


@pytest.fixture(scope="module")
def results():
    return run_program(PROGRAM, GPUDOCTOR_STALL="0.1")


@pytest.mark.slow
def test_every_kernel_gets_the_outcome_in_its_name(results):
    wrong = {name: (r["outcome"], r["error"]) for name, r in results.items() if r["outcome"] != name.split()[0]}
    assert len(results) > 40
    assert wrong == {}


@pytest.mark.slow
def test_a_fault_also_stops_the_program(results):
    assert all(result["error"] for result in results.values() if result["fault"])


@pytest.mark.slow
def test_only_the_first_launch_is_announced(results):
    assert [name for name, result in results.items() if "interpreted" in result] == ["ok first"]


@pytest.mark.slow
def test_a_fault_has_the_fields_of_the_evidence(results):
    fault = results["illegal-access store"]["fault"]
    kernel = fault["kernel"]
    shapes = {InterpretedFault: fault, Kernel: kernel, Access: fault["access"], Allocation: fault["tensor"]}
    for kind, fields in {**shapes, Argument: kernel["arguments"][0]}.items():
        # The interpreter sees each access as it is made, so it need not say that it infers nothing.
        assert {*fields, "inferred"} == {*(field.name for field in dataclasses.fields(kind)), "inferred"}
    assert (kernel["name"], kernel["grid"], kernel["block"]) == ("touch", [1, 1, 1], [0, 0, 0])
    arguments = {argument["name"]: argument["value"] for argument in kernel["arguments"]}
    assert arguments == {"x": fault["tensor"]["address"], "y": fault["tensors"][1]["address"], "offset": 5}
    assert "touch[(1,)]" in [line for line in fault["launch_stack"] if line["file"] == str(PROGRAM)][-1]["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "text"),
    [
        ("illegal-access store", "tl.store(at, 1)"),
        ("illegal-access helper", "return tl.load(pointer)"),
        ("illegal-access last config", "tl.store(x + tl.arange(0, BLOCK), 1)"),
        ("device-assert assert", "assert tl.arange(0, 4) < offset"),
        ("hang spin", "while tl.atomic_add(flag, 0) == 0:"),
    ],
)
def test_the_line_is_the_guilty_one(results, job, text):
    source = results[job]["fault"]["kernel"]["source"]
    assert source["text"] == text == PROGRAM.read_text().splitlines()[source["line"] - 1].strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "kind", "tensor", "offset"),
    [
        ("load", "read", "x", 32),
        ("add", "atomic", "x", 32),
        ("selected", "read", "x", 32),
        ("before", "read", "x", -16),
        ("view", "read", "x", -4),
        ("far", "write", "x", 2**42),
        ("misaligned", "read", "x", 2),
        ("next argument", "write", "x", 32),
        ("host descriptor", "write", "pair[1]", 32),
    ],
)
def test_the_access_is_placed_against_its_own_tensor(results, job, kind, tensor, offset):
    fault = results[f"illegal-access {job}"]["fault"]
    access = fault["access"]
    assert (access["kind"], access["misaligned"]) == (kind, job == "misaligned")
    assert (fault["tensor"]["name"], fault["tensor"]["element_size"]) == (tensor, 4)
    assert access["address"] - fault["tensor"]["address"] == offset


@pytest.mark.slow
def test_a_stray_write_never_happens(results):
    assert "the stray write happened" not in results["illegal-access next argument"]["error"]


@pytest.mark.slow
def test_the_block_that_faults_while_others_wait_is_named(results):
    assert results["illegal-access while waiting"]["fault"]["kernel"]["block"] == [2, 0, 0]


@pytest.mark.parametrize(
    ("interpret", "damage", "reason"),
    [("0", "", "TRITON_INTERPRET"), ("1", "del triton.runtime.interpreter.GridExecutor", "GridExecutor")],
)
def test_a_triton_that_cannot_be_hooked_is_reported(tmp_path, interpret, damage, reason):
    code = f"import triton\n{damage}\nfrom gpudoctor.probe.triton_cpu.start import install\ninstall()"
    environment = {**os.environ, "TRITON_INTERPRET": interpret, "GPUDOCTOR_PROBE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    [event] = [json.loads(file.read_text()) for file in tmp_path.iterdir()]
    assert event["event"] == "unable"
    assert reason in event["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("version, ending", [("2.1.0", "pass"), ("3.2.0", "triton.fails"), ("3.3.1+git0a1b", "pass")])
def test_an_old_triton_is_never_ok_and_never_the_programs_fault(tmp_path, version, ending):
    (tmp_path / "triton.py").write_text(f"__version__ = {version!r}")
    finished = doctor("run", "--backend", "cpu", "--", sys.executable, "-c", f"import triton; {ending}", cwd=tmp_path)
    said = " ".join((finished.stdout + finished.stderr).split())
    assert finished.status == 2
    assert f"needs Triton 3.4 or later, and this is Triton {version}" in said and "pip install" in said
