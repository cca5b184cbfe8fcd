import pytest
from doctor import PROGRAMS, doctor, line_of, run_python

from gpudoctor.system.toolkit import find_tool

FAULTS = PROGRAMS / "faults.py"
needs_sanitizer = pytest.mark.skipif(not find_tool("compute-sanitizer"), reason="there is no compute-sanitizer")


def fault(name, *options):
    return run_python(*options, args=[FAULTS, name]).result


def kinds(result):
    return [cause["kind"] for cause in result["causes"]]


@pytest.mark.parametrize(
    "name, outcome, error, kernel, line",
    [
        ("wild", "illegal-access", 700, "put_one", "tl.store(target + index"),
        pytest.param("unseen", "illegal-access", 700, "put_one", "tl.store(target + index", marks=pytest.mark.quick),
        ("unseen_hard_exit", "illegal-access", 700, "put_one", "tl.store(target + index"),
        ("in_grandchild", "illegal-access", 700, "put_one", "tl.store(target + index"),
        ("trap", "context-corruption", 719, "give_up", "trap; mov"),
        ("bad_index", "device-assert", 710, "indexSelectSmallIndex", None),
    ],
)
def test_a_plain_run_names_the_kernel(name, outcome, error, kernel, line):
    result = fault(name)
    assert (result["outcome"], result["cuda_error"], result["sticky"]) == (outcome, error, True)
    assert result["kernel"]["name"].endswith(kernel)
    assert line is None or result["kernel"]["line"] == line_of(FAULTS, line)


@pytest.mark.quick
def test_blocking_gives_the_launch_and_never_the_victim():
    result = fault("tile", "--blocking", "--guard")
    assert result["launched_at"]["line"] == line_of(FAULTS, "double_all[(4,)]")


@pytest.mark.quick
def test_a_healthy_program_is_ok():
    result = fault("ok")
    assert (result["outcome"], result["sticky"], result["backend"]) == ("ok", False, "cuda")


def test_the_closing_synchronize_finds_an_unseen_fault_without_a_dump():
    result = fault("unseen", "--no-dump")
    assert (result["outcome"], result["exit_status"]) == ("illegal-access", 0)
    assert "put_one" in [each["kernel"] for each in result["possible_launches"]] + [
        (result["kernel"] or {}).get("name")
    ]


@pytest.mark.parametrize("options", [(), ("--guard",)])
def test_out_of_memory_leaves_the_context_alive(options):
    result = fault("too_large", *options)
    assert (result["outcome"], result["sticky"], result["exception"]) == ("out-of-memory", False, "OutOfMemoryError")


@pytest.mark.parametrize(
    "name, where, distance, cause",
    [
        ("tile", "after", 96, "tile-overrun"),
        ("under", "before", 4, "negative-index"),
        ("wrapped", "before", 2**32, "wrapped-offset"),
    ],
)
def test_deep_finds_the_tensor_and_the_cause(name, where, distance, cause):
    result = fault(name, "--deep")
    assert (result["access"]["where"], result["access"]["distance"], kinds(result)) == (where, distance, [cause])
    assert result["access"]["tensor"]["allocated_at"]["file"] == str(FAULTS)
    assert result["launched_at"]["text"].startswith(result["kernel"]["name"])


def test_deep_finds_a_real_pytorch_fault_that_raises_no_error():
    program = PROGRAMS / "live" / "06-multilabel-margin-class-ids.py"
    result = run_python("--deep", args=[program]).result
    assert "multilabel_margin_loss_forward_kernel" in result["kernel"]["name"]
    assert result["launched_at"]["line"] == line_of(program, "multilabel_margin_loss(")
    assert any("A plain run passed" in note for note in result["notes"])


def test_guard_pages_do_not_hide_a_use_after_free():
    result = run_python("--guard", args=[PROGRAMS / "live" / "18-graph-replay-freed-input.py"]).result
    assert (result["guard"], kinds(result)) == ("end", ["use-after-free"])


@needs_sanitizer
@pytest.mark.quick
def test_the_sanitizer_sees_one_element_past_a_tensor():
    result = fault("over", "--sanitize")
    assert (result["outcome"], result["kernel"]["name"]) == ("illegal-access", "put_one")
    assert (result["access"]["where"], result["access"]["distance"]) == ("after", 4)


@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_a_healthy_program_passes_the_sanitizer(tool):
    assert fault("ok", f"--sanitize={tool}")["outcome"] == "ok"


@needs_sanitizer
def test_a_sanitizer_that_checked_nothing_is_never_ok():
    finished = doctor("run", "--json", "--sanitize", "--", "true")
    assert (finished.status, finished.result["outcome"]) == (2, None)


@pytest.mark.alone
@pytest.mark.parametrize("name", [pytest.param("spin", marks=pytest.mark.quick), "spin_in_a_loop"])
def test_a_spinning_kernel_is_a_hang(name):
    result = fault(name, "--stall", "3")
    assert (result["outcome"], result["hang"]["gpu"], result["kernel"]["name"]) == ("hang", "spinning", "wait_for_flag")
    assert result["kernel"]["grid"] == [8, 1, 1] and "wait_for_flag[" in result["launched_at"]["text"]
    assert result["hang"]["processes"][0]["at"]["function"] == name


@pytest.mark.alone
def test_a_thread_that_waits_for_a_spinning_kernel_is_no_progress():
    result = fault("spin_in_a_thread", "--stall", "3")
    assert (result["outcome"], result["kernel"]["name"]) == ("hang", "wait_for_flag")


@needs_sanitizer
@pytest.mark.alone
def test_the_sanitizers_idle_launchers_are_no_hang():
    assert fault("silent", "--sanitize", "--stall", "3")["outcome"] == "ok"


@pytest.mark.alone
def test_a_busy_gpu_is_no_hang():
    assert fault("busy", "--stall", "3")["outcome"] == "ok"


def test_a_synchronize_straight_after_a_stray_store_raises_as_it_does_alone():
    code = "import faults, torch; faults.unseen(); torch.cuda.synchronize(); print('went on')"
    finished = run_python(args=["-c", code], cwd=PROGRAMS)
    assert finished.result["launched_at"]["line"] == line_of(FAULTS, "put_one[(1,)](floats(), 2**40)")
    assert "went on" not in finished.stderr.splitlines()
