"""A killed process leaves no traceback, so its last launch says how far it got."""

import sys

import pytest
from doctor import doctor, line_of

from gpudoctor.supervise.launch import recorder

PROGRAM = """
import os, sys, time
from launching import *
graph, tensor = Graph(), allocate(4096)
with graph.capture():
    launch(kernel("captured"), tensor, 1)
graph.instantiate()
launch(kernel("early"), tensor, 1)
launch(kernel("late"), tensor, 1)  # the last launch
if "graph" in sys.argv:
    graph.replay()
for _ in range(10_000 if "copies" in sys.argv else 0):
    copy(tensor, tensor)
synchronize()
if "raises" in sys.argv:
    raise ValueError("no labels")
if "lives" not in sys.argv:
    os.kill(os.getpid(), 9)
"""
# The killed rank's recording has been removed by the time that the job ends.
LAUNCHER = f"""
import os, subprocess, sys, time
for rank, how in enumerate(["lives", "dies"]):
    done = subprocess.run([sys.executable, sys.argv[1], how], env=dict(os.environ, RANK=str(rank)))
time.sleep({2.5 * recorder._SWEEP_S})
sys.exit("[rank0]: RuntimeError: Connection closed by peer [127.0.0.1]:29500")
"""


@pytest.fixture
def program(tmp_path, recordable_driver):
    path = tmp_path / "train.py"
    path.write_text(PROGRAM)
    return path


def reached(result):
    last = result["last_launch"]
    return last and (last["kernel"], (last["replayed_at"] or last["launched_at"])["stack"][0]["line"])


def test_the_last_launch_is_shown_and_saved_and_not_blamed(program):
    result = doctor("run", "--json", program).result
    assert reached(result) == ("late", line_of(program, "# the last launch"))
    assert (result["outcome"], result["kernel"], result["launched_at"], result["blame"]) == ("crash", None, None, None)
    shown = " ".join(doctor("explain", result["run_dir"]).stdout.split())
    assert "Got as far as" in shown and "# the last launch" in shown and "need not be the cause" in shown


@pytest.mark.slow
def test_it_is_found_behind_many_other_calls(program):
    result = doctor("run", "--json", "--", sys.executable, program, "copies").result
    assert reached(result) == ("late", line_of(program, "# the last launch"))


@pytest.mark.slow
def test_a_replay_counts_as_a_launch(program):
    result = doctor("run", "--json", "--", sys.executable, program, "graph").result
    assert reached(result) == ("a CUDA graph", line_of(program, "graph.replay()"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, outcome, is_shown",
    [
        ("{run}; exit $?", "crash", True),
        ("{run}; {run} lives x", "ok", False),
        ("{run}; {run} raises", "error", False),
        ("{run} || exit 3", "crash", True),
        ("{run}; {run} lives x; kill -9 $$", "crash", False),
    ],
)
def test_under_a_shell_it_is_shown_only_for_the_death_that_ended_the_job(program, script, outcome, is_shown):
    result = doctor("run", "--json", "--", "sh", "-c", script.format(run=f"{sys.executable} {program}")).result
    assert (result["outcome"], result["last_launch"] is not None) == (outcome, is_shown)


@pytest.mark.slow
def test_a_rank_that_was_killed_long_before_the_job_ended(program):
    result = doctor("run", "--json", "--", sys.executable, "-c", LAUNCHER, program).result
    assert (result["outcome"], result["rank"]) == ("crash", 1)
    assert reached(result) == ("late", line_of(program, "# the last launch"))
