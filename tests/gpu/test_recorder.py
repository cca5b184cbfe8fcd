"""The recorder beside healthy programs: it sees the kernels that torch's profiler sees, and changes no result."""

import json
import re
import subprocess
import sys

import pytest
from doctor import PROGRAMS, doctor, run_python

COUNTING = PROGRAMS / "counting.py"


def figures(output):
    [line] = [line for line in output.splitlines() if line.startswith("figures ")]
    return json.loads(line.removeprefix("figures "))


@pytest.mark.parametrize("names", ["resnet sdpa gemm rnn graph two_streams", "llama", "compiled", "jax"])
def test_it_counts_what_the_profiler_counts_and_changes_no_result(names):
    plain = subprocess.Popen([sys.executable, COUNTING, *names.split()], stdout=subprocess.PIPE, text=True)
    finished = run_python(args=[COUNTING, *names.split()])
    wanted = figures(plain.communicate()[0])
    assert finished.result["outcome"] == "ok", finished.stderr[-3000:]
    for name, (values, (recorded, profiled)) in figures(finished.stderr).items():
        assert values == pytest.approx(wanted[name][0], rel=1e-3)
        assert recorded == profiled > 0, name


def test_three_nccl_ranks():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "3"]
    finished = doctor("run", "--json", "--", *launcher, PROGRAMS / "first_run.py", "ranks")
    assert finished.result["outcome"] == "ok", finished.stderr[-3000:]
    assert sorted(re.findall(r"rank (\d) has 81.0, and counts \[3, 3\]", finished.stderr)) == ["0", "1", "2"], (
        finished.stderr
    )
