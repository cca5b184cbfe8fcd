"""Bugs that raise no error, from programs/cases, and the fixed form of every program there."""

import json
import subprocess
import sys

import pytest
from doctor import PROGRAMS, doctor, run_python

from gpudoctor.system.toolkit import find_tool, is_old_sanitizer

CASES = {each["file"][:2]: each for each in json.loads((PROGRAMS / "cases" / "index.json").read_text())}
pytestmark = pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="there is no compute-sanitizer")


@pytest.fixture
def run(tmp_path):
    def run(number, option, *arguments):
        if number == "27" and is_old_sanitizer(find_tool("compute-sanitizer")):
            pytest.skip("this racecheck cannot leave out the 48 large matrix products, and takes many minutes")
        source = PROGRAMS / "cases" / CASES[number]["file"]
        command = [sys.executable, source] if source.suffix == ".py" else [tmp_path / "program"]
        if source.suffix == ".cu":
            subprocess.run([find_tool("nvcc"), "-arch=native", "-lineinfo", source, "-o", *command], check=True)
        return doctor("run", "--json", option, "--", *command, *arguments)

    return run


@pytest.mark.parametrize("number", ["23", "29", "32", pytest.param("33", marks=pytest.mark.quick), "35", "36"])
def test_deep_names_the_kernel(run, number):
    known, finished = CASES[number], run(number, "--deep")
    kernel = finished.result["kernel"]
    assert finished.status == 1 and known["kernel"] in kernel["name"]
    assert number in ("33", "36") or kernel["line"] == known["kernel_line"]


@pytest.mark.parametrize("number", [pytest.param("32", marks=pytest.mark.quick), "35"])
def test_guard_pages_alone_do(run, number):
    result = run(number, "--guard").result
    assert (result["outcome"], result["access"]["where"]) == ("illegal-access", "after")
    assert CASES[number]["kernel"] in result["kernel"]["name"]


def test_a_silent_race_between_streams_is_a_warning(run):
    race = run("27", "--deep").result["stream_races"][0]
    assert (race["kernel"], race["launched_at"]["line"]) == ("read_context", CASES["27"]["launch_line"])
    assert "token_slots.copy_" in race["other_at"]["text"]


def test_a_race_on_shared_memory_has_its_launching_line(tmp_path):
    pytest.importorskip("cupy")
    (program := tmp_path / "race.py").write_text(
        "import cupy\n"
        "body = '__shared__ int s[64]; s[threadIdx.x] = 1; x[threadIdx.x] = s[63 - threadIdx.x];'\n"
        """racy = cupy.RawKernel('extern "C" __global__ void racy(int *x) {' + body + '}', "racy")\n"""
        "racy((1,), (64,), (cupy.zeros(64, cupy.int32),))\n"
    )
    result = doctor("run", "--deep", "--json", program).result
    assert (result["kernel"]["name"], result["launched_at"]["line"]) == ("racy", 4)


@pytest.mark.parametrize("number", CASES)
def test_the_fixed_form_passes_every_check(run, number):
    finished = run(number, "--deep", "--fixed")
    assert (finished.status, finished.result["stream_races"]) == (0, []), finished.stdout


def test_real_models_pass_every_check():
    finished = run_python("--deep", args=[PROGRAMS / "healthy.py", "three_models"], timeout=1800)
    assert finished.status == 0, finished.stdout


def deep(code):
    start = "import faults, torch; x = torch.ones(256, 256, dtype=torch.bfloat16, device='cuda')\n"
    return run_python("--deep", args=["-c", start + code], cwd=PROGRAMS)


def test_a_kernel_that_reads_a_matrix_product_is_not_blamed_and_gets_the_other_checks():
    result = deep("faults.get_one[(1,)](x @ x, x, 0)").result
    assert "initcheck can miss what TMA wrote" in result["unable"]
    assert [each["name"] for each in result["checks"] if not each["ran"]] == ["initcheck"], result["checks"]


BULK_COPY = r"""
extern "C" __global__ void fill(float *out) {
    __shared__ __align__(16) float tile[64];
    tile[threadIdx.x] = 1;
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
    if (threadIdx.x) return;
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;"
                 :: "l"(out), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }
"""


@pytest.mark.parametrize("fills", [True, False])
def test_a_kernel_is_blamed_only_if_no_plain_bulk_copy_can_have_written_what_it_reads(fills):
    pytest.importorskip("cupy")
    code = f"import cupy; module, x = cupy.RawModule(code={BULK_COPY!r}), cupy.empty(64, cupy.float32)\n"
    code += f"for name in {['fill'] * fills + ['twice']}: module.get_function(name)((1,), (64,), (x,))"
    finished = run_python("--deep", args=["-c", code])
    if not fills:
        assert (finished.status, finished.result["kernel"]["name"]) == (1, "twice"), finished.result["unable"]
    elif is_old_sanitizer(find_tool("compute-sanitizer")):
        assert finished.status == 2 and "what TMA wrote" in finished.result["unable"], finished.stdout
    else:
        assert finished.status == 0, finished.stdout


def test_a_flood_from_torchs_kernels_is_ended_and_hides_no_report_of_the_programs():
    finished = deep("torch.empty(1 << 26, device='cuda').sum().item(); faults.get_one[(1,)](torch.empty_like(x), x, 0)")
    if is_old_sanitizer(find_tool("compute-sanitizer")):
        assert finished.status == 2 and "in get_one at faults.py" in finished.result["unable"]
    else:
        assert (finished.status, finished.result["kernel"]["name"]) == (1, "get_one")


def test_a_read_that_only_a_graphs_replay_makes_is_not_set_aside():
    finished = deep(
        "faults.get_one[(1,)](x, x, 0); graph, unwritten = torch.cuda.CUDAGraph(), torch.empty_like(x)\n"
        "with torch.cuda.graph(graph): faults.get_one[(1,)](unwritten, x, 0)\n"
        "graph.replay()"
    )
    assert finished.status == 1 and finished.result["kernel"]["name"] == "get_one", finished.result["unable"]
