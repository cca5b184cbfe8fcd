"""The driver gives up the core dumps of some assertions. The assertion's own text then picks the launches."""

import pytest
from doctor import doctor, line_of, run_python

JOB = """from launching import *
import sys
gather, scale = kernel("_ZN2at6native6gatherIfEEvPT_Pi", ""), kernel("scale")
def look_up():
    driver.cuLaunchKernel(gather, 1, 1, 1, 32, 1, 1, 0, c_void_p(STREAM), None, None)
look_up()  # finished
synchronize()
look_up()  # first
if sys.argv[2] == "twice":
    look_up()  # second
{later_launches}
for function in sys.argv[3:]:
    print(f"index.cu:16: {{function}}: block: [3,0,0], thread: [0,0,0] Assertion `i < {{len(function)}}` failed.")
sys.exit(bool(meet_error(int(sys.argv[1]))))
""".format(later_launches="launch(scale, 3, 4)\n" * 10)
SIGNATURE = "void at::native::<unnamed>::gather(T *, int *) [with T = float]"


@pytest.fixture
def job(tmp_path, recordable_driver):
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def callers(result):
    return [each["launched_at"]["stack"][0]["line"] for each in result["possible_launches"]]


@pytest.mark.parametrize(
    ("options", "error", "function"), [([], 719, "gather"), ([], 719, SIGNATURE), (["--no-dump"], 710, "gather")]
)
def test_only_the_asserting_kernels_launches_remain(job, options, error, function):
    result = run_python(*options, args=[job, error, "twice", function]).result
    assert (result["outcome"], result["cuda_error"]) == ("device-assert", 710)
    assert (result["launched_at"]["line"], result["launched_at"]["inferred"]) == (line_of(job, "(gather, 1"), True)
    assert callers(result) == [line_of(job, "# first"), line_of(job, "# second")]
    assert any("no core dump" in note for note in result["notes"]) == (not options)
    assert "One of these:" in doctor("explain").stdout


def test_a_single_one_is_the_guilty_launch(job):
    launched_at = run_python(args=[job, 719, "once", "gather"]).result["launched_at"]
    assert (launched_at["stack"][0]["line"], launched_at["inferred"]) == (line_of(job, "# first"), False)


@pytest.mark.parametrize("functions", [["operator()"], ["ather"], ["other::gather"], ["gather", "check_index"]])
def test_a_function_that_is_no_kernel_clears_no_launch(job, functions):
    result = run_python(args=[job, 719, "once", *functions]).result
    assert (result["outcome"], result["launched_at"]) == ("device-assert", None)
    assert "scale" in {each["kernel"] for each in result["possible_launches"]}


@pytest.mark.parametrize(("options", "outcome"), [([], "device-assert"), (["--no-dump"], "illegal-access")])
def test_only_an_armed_dump_turns_an_assertion_into_error_700(job, options, outcome):
    result = run_python(*options, args=[job, 700, "once", "gather"]).result
    assert (result["outcome"], result["launched_at"]) == (outcome, None)
