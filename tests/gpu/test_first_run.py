"""What ONE plain run gives: the launching line, the tensors, the bad value, a replay and a reproducer."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from doctor import PROGRAMS, doctor, line_of, run_python

from gpudoctor.system.toolkit import find_tool

FIRST_RUN, JOBS, CASES, LIVE = (PROGRAMS / name for name in ("first_run.py", "jobs", "cases", "live"))
BAD = 777_000_000
# For each of live/: the launching line, and the likely cause where there is one.
LIVE_ANSWERS = {
    "02": ("loss.backward()", "wrapped-offset"),
    "04": ("torch.nn.CTCLoss()", None),
    "06": ("multilabel_margin_loss(", None),
    "08": ("assemble(patches)", None),
    "11": ("F.interpolate(", None),
    "15": ("F.scaled_dot_product_attention(", "misaligned-view"),
    "16": ("torch.compile(flex_attention)", "wrapped-offset"),
    "18": ("blended = frame + background", "use-after-free"),
}


def entry(folder, number):
    [found] = [each for each in json.loads((folder / "index.json").read_text()) if each["file"].startswith(number)]
    return found, folder / found["file"]


def lines(place, program):
    return [frame["line"] for frame in place["stack"] if frame["file"] == str(program)]


def bad_value(result):
    [bad] = result["bad_values"]
    assert bad["confirmed"] and result["replay"]["reproduced"]
    return bad["tensor"], bad["index"], bad["value"]


def folder_size(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def reproducer(folder):
    """Made from the latest run, and run where neither gpudoctor nor the job is at hand. Gives its script."""
    made = doctor("report", "--reproducer", folder)
    assert made.status == 0 and folder_size(folder) < 1_000_000
    ran = subprocess.run([sys.executable, "-I", "reproduce.py"], cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 1 and re.search("illegal memory access|device-side assert", ran.stdout + ran.stderr)
    script = (folder / "reproduce.py").read_text()
    assert "gpudoctor" not in script
    return script


@pytest.mark.parametrize("turn", range(10))
def test_a_fault_that_comes_once(turn, tmp_path):
    program = JOBS / "once.py"
    finished = run_python(args=[program, tmp_path / "marker"])
    result = finished.result
    assert line_of(program, "GUILTY") in lines(result["launched_at"], program)
    assert result["exit_status"] == 1 and not re.search("^done", finished.stderr, re.MULTILINE)
    named = {
        each["argument"]: (each["name"], each["shape"], each["dtype"], each["inferred"]) for each in result["tensors"]
    }
    assert named["table"] == ("items", [80000, 128], "float32", False)
    assert bad_value(result)[1:] == ([3], BAD)


@pytest.mark.parametrize("mode", ["eager", pytest.param("graph", marks=pytest.mark.quick), "torch", "cupy"])
def test_the_second_of_three_equal_launches(mode, tmp_path):
    program = JOBS / "late_fault.py"
    for _ in range(6):  # the driver gives up the dumps of some assertions
        result = (finished := run_python(args=[program, mode])).result
        if mode != "torch" or not any("no core dump" in note for note in result["notes"]):
            break
        assert_is_one_of_three(result)
    added, slot, step = map(int, re.search(r"about (\d+) in table\[(\d+)\] at step (\d+)", finished.stderr).groups())
    assert line_of(program, "gather()  # guilty") in lines(result["launched_at"], program)
    tensor, index, value = bad_value(result)
    assert (tensor, index) == ("table", [slot]) and 0 <= value - added < 4096
    assert result["bad_values"][0]["last_given_to"]["at"]["line"] == line_of(program, "table.add_(planted)")
    if mode == "graph":
        assert result["replayed_at"]["replay"] == step + 1
        assert "@triton.jit" in reproducer(tmp_path / "bug")
    if mode == "torch":
        assert "kernel.cubin.gz" in reproducer(tmp_path / "bug")
        assert doctor("replay", "--json").result["bad_values"][0]["value"] == value


def test_an_assertion_with_no_dump_leaves_the_launches_of_its_kernel():
    assert_is_one_of_three(run_python("--no-dump", args=[JOBS / "late_fault.py", "torch"]).result)


def assert_is_one_of_three(result):
    program = JOBS / "late_fault.py"
    possible = [each["launched_at"] for each in result["possible_launches"]] or [result["launched_at"]]
    assert (result["outcome"], result["launched_at"]["line"]) == ("device-assert", line_of(program, "embedding("))
    paths = [tuple(lines(each, program)) for each in possible]  # no wait need have cleared the step before the loop
    guilty = line_of(program, "# guilty")
    assert len(set(paths)) == len(paths) and {path[-1] for path in paths} == {line_of(program, "embedding(")}
    assert {guilty} <= {path[-2] for path in paths} <= {guilty - 2, guilty, guilty + 1}


def test_a_paged_cache_in_a_graph():
    program = JOBS / "paged_kv.py"
    result = run_python(args=[program, "garbage"]).result
    assert result["launched_at"]["line"] == line_of(program, "paged_attn[(B, H)]")
    assert (result["replayed_at"]["line"], result["replayed_at"]["replay"]) == (line_of(program, "graph.replay()"), 31)
    assert result["access"]["tensor"]["name"] == "kv[0]"
    assert bad_value(result) == ("table", [3, 1], 1_900_000)


@pytest.mark.parametrize("number", LIVE_ANSWERS)
def test_real_pytorch_faults(number):
    (known, program), (launch, cause) = entry(LIVE, number), LIVE_ANSWERS[number]
    result = run_python(*["--guard"] * known["needs_guard"], args=[program]).result
    assert known["kernel"] in result["kernel"]["name"]
    assert result["launched_at"]["line"] == line_of(program, launch)
    assert result["replay"]["reproduced"]
    assert cause is None or [each["kind"] for each in result["causes"]] == [cause]
    if number == "02":
        assert result["autograd_node"]["name"].startswith("NllLoss2DBackward")
        assert result["autograd_node"]["forward_at"]["line"] == line_of(program, "F.nll_loss(")
    if number == "04":
        assert bad_value(result) == ("labels", [0, 5], 2**31 - 1)
    elif number != "06":
        assert result["bad_values"] == []


@pytest.mark.parametrize(
    "number, options", [("19", ["--guard"]), ("21", []), ("31", ["--stall", "3"]), ("37", []), ("38", [])]
)
def test_programs_built_from_public_bugs(number, options):
    known, program = entry(CASES, number)
    result = run_python(*options, args=[program]).result
    assert result["outcome"] == known["outcome"] and known["kernel"] in result["kernel"]["name"]
    assert result["launched_at"]["line"] == known["launch_line"]
    if number == "21":
        tensor, _, value = bad_value(result)
        assert (tensor, result["bad_values"][0]["bound"]) == ("page_table", 4096) and value >= 4096
    if number == "37":
        assert result["generated_from"]["line"] == line_of(program, "F.embedding(")
        assert bad_value(result)[1:] == ([3], 4096)


def test_a_module_and_torchs_index_assertion():
    result = run_python(args=[FIRST_RUN, "in_a_module"]).result
    assert (result["launched_at"]["line"], result["module"]) == (line_of(FIRST_RUN, "# embeds"), "model.layers[3]")
    assert bad_value(result) == ("input_ids", [1, 17], 50260) and result["bad_values"][0]["bound"] == 50257


@pytest.mark.parametrize("name, allocator", [("small", "expandable_segments:True"), ("huge", ""), ("in_jax", "")])
def test_other_kinds_of_memory(name, allocator):
    finished = run_python(args=[FIRST_RUN, name], env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    result = finished.result
    assert bad_value(result)[1:] == ([17], BAD)
    assert result["access"]["address"]
    if name == "huge":
        seconds, size = (
            time.time() - float(re.search(r"faulting at (\S+)", finished.stderr)[1]),
            folder_size(result["replay"]["path"]),
        )
        print(f"with 40 GB: {seconds:.1f} s from the fault, {size:,} bytes")
        assert size < 200_000_000


def compiled(source, folder):
    if not find_tool("nvcc"):
        pytest.skip("there is no nvcc")
    program = folder / source.removesuffix(".cu")
    subprocess.run([find_tool("nvcc"), "-arch=native", "-lineinfo", PROGRAMS / source, "-o", program], check=True)
    return program


@pytest.fixture(scope="module")
def plain_program(tmp_path_factory):
    return compiled("plain_gather.cu", tmp_path_factory.mktemp("plain"))


def test_the_ends_of_a_plain_program(tmp_path):
    program = compiled("plain_endings.cu", tmp_path)
    results = [doctor("run", "--json", "--", program, mode).result for mode in ("destroyed", "reset", "stray")]
    assert [(each["outcome"], each["exit_status"]) for each in results] == [("ok", 0), ("ok", 0), ("illegal-access", 0)]


@pytest.mark.parametrize(
    "mode, status", [("checks", 1), ("abort", -6), ("exit", 0), ("count", 1), ("overwrite", 1), ("table", 1)]
)
def test_plain_cuda(mode, status, plain_program):
    result = doctor("run", "--json", "--", plain_program, mode).result
    assert (result["outcome"], result["exit_status"], result["replay"]["reproduced"]) == (
        "illegal-access",
        status,
        True,
    )
    if mode in ("count", "overwrite"):
        assert bad_value(result) == ("argument 1", None, 100_000_000)
    elif mode != "table":
        assert bad_value(result) == ("argument 1", [17], 123456789)


def test_a_rank_that_nccls_watchdog_aborts():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    finished = doctor("run", "--json", "--", *launcher, FIRST_RUN, "ranks", "fault")
    assert "watchdog" in finished.stderr and "SIGABRT" in finished.stderr
    assert (finished.result["rank"], finished.result["launched_at"]["line"]) == (1, line_of(FIRST_RUN, "# guilty"))
    assert bad_value(finished.result) == ("table", [17], BAD)
