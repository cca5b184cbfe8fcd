import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from doctor import doctor, start, wait_until

from gpudoctor.supervise.launch.forkable import can_fork


@pytest.fixture
def program(tmp_path):
    """Writes a program of the number `n`, which logs each run, and gives its command."""

    def write(body, prelude=""):
        log = str(tmp_path / "log")
        (tmp_path / "repro.py").write_text(
            f"import os, sys, time\n{prelude}\nn = int(sys.argv[1])\nprint(n, file=open({log!r}, 'a'))\n{body}\n"
        )
        return ["--", sys.executable, tmp_path / "repro.py", "{n}"]

    return write


@pytest.mark.slow
def test_bare_seqs_on_the_cpu():
    finished = doctor("bisect", "--seqs", "--json", "--backend", "cpu")
    answer = finished.json
    assert (finished.status, answer["schema"], answer["outcome"]) == (0, 1, "illegal-access")
    assert (answer["smallest"], answer["confirmed"]) == ({"seqs": [1]}, True)
    assert "lengths are not the trigger" in answer["conclusions"][0]
    assert {"softmax": "vanilla"} in answer["cures"] and {"head_dim": 128} in answer["cures"]
    assert "import gpudoctor" not in Path(answer["reproducer"]["script"]).read_text()


@pytest.mark.slow
def test_a_reproducer_that_ran_while_the_search_went_on_is_the_answers():
    code = "from gpudoctor.supervise import trial_pool; trial_pool.MOST_AT_ONCE = 1\nimport gpudoctor.__main__"
    recipe = Path(__file__).parents[2] / "docs" / "examples" / "my_recipe.py"
    words = ["bisect", "--recipe", recipe, "--vary", "n=128..200", "--backend", "cpu", "--json"]
    answer = json.loads(subprocess.run([sys.executable, "-c", code, *words], capture_output=True).stdout)
    assert (answer["smallest"], answer["confirmed"]) == ({"n": 129}, True)
    assert "n=129" in Path(answer["reproducer"]["script"]).read_text()


@pytest.mark.slow
def test_another_failure_is_neither_a_pass_nor_the_bug(program):
    command = program(
        "if n < 6: raise ValueError('rejected')\nif n in (9, 10): raise MemoryError\nif n >= 11: os.abort()"
    )
    answer = doctor("bisect", "--vary", "n=1..16", "--json", *command).json
    assert (answer["outcome"], answer["smallest"], answer["passing"][0]) == ("crash", {"n": 11}, {"n": 8})
    assert answer["reproducer"]["command"].endswith("repro.py 11") and answer["reproducer"]["unaided"]


@pytest.mark.slow
def test_the_error_number_is_part_of_the_failure(program, stand_in_driver):
    command = program("import stand_in_gpu; stand_in_gpu.fault(700 if n >= 7 else 716)")
    assert doctor("bisect", "--vary", "n=1..9", "--json", *command).json["smallest"] == {"n": 7}


@pytest.mark.slow
def test_lengths_and_choices_are_arguments_and_other_braces_stay():
    code = (
        "import sys; assert sys.argv[3] == '{\"a\": 1}' and not ('7' in sys.argv[1].split(',') and sys.argv[2] != 'a')"
    )
    words = ["--seqs", "3,7,9", "--vary", "mode=a,$(b) ;,c", "--json", "--", sys.executable, "-c", code]
    answer = doctor("bisect", *words, "{seqs}", "{mode}", '{"a": 1}').json
    assert answer["smallest"] == {"seqs": [7], "mode": "$(b) ;"}


@pytest.mark.slow
def test_trials_that_clash_side_by_side_are_run_again_alone(program, tmp_path):
    lock = f"import fcntl; held = open({str(tmp_path / 'lock')!r}, 'w'); fcntl.flock(held, 6); time.sleep(0.2)"
    answer = doctor("bisect", "--vary", "n=1..8", "--json", *program(f"{lock}\nif n >= 5: os.abort()")).json
    assert (answer["smallest"], answer["passing"][0], answer["start_failures"]) == (
        {"n": 5},
        {"n": 4},
        answer["start_runs"],
    )


@pytest.mark.slow
def test_a_budget_and_ctrl_c_give_the_best_so_far_and_resume_goes_on(program, tmp_path):
    words = ["bisect", "--vary", "n=1..5000", "--jobs", "1", "--json"]
    command = program("if n >= 1234: os.abort()")
    first = doctor(*words, "--max-trials", "5", *command)
    assert (first.status, first.json["trials"], first.json["complete"]) == (0, 5, False)
    (tmp_path / "log").write_text("")
    child = start(*words, "--resume", *command)
    wait_until(lambda: len((tmp_path / "log").read_text().split()) >= 4)
    child.send_signal(signal.SIGINT)
    second = json.loads(child.communicate()[0])
    assert (child.returncode, second["stopped_by"]) == (130, "interrupt") and second["trials"] > 5
    last = doctor("bisect", "--resume", "--json").json
    assert (last["smallest"], last["complete"]) == ({"n": 1234}, True)
    assert "5000" not in (tmp_path / "log").read_text().split()


@pytest.mark.slow
def test_resume_takes_a_search_that_was_killed_in_its_first_trial(program, tmp_path, runs):
    assert doctor("bisect", "--vary", "n=1..1", "--", "false", "{n}").status == 0
    hold = tmp_path / "hold"
    hold.touch()
    child = start("bisect", "--vary", "n=2..2", *program(f"while os.path.exists({str(hold)!r}): time.sleep(0.05)\n1/0"))
    wait_until((tmp_path / "log").exists)
    assert "still running" in doctor("bisect", "--resume").stderr
    child.kill()
    child.communicate()
    hold.unlink()
    resumed = doctor("bisect", "--resume", "--json")
    assert resumed.json["smallest"] == {"n": 2} and "resuming" in resumed.stderr
    Path(resumed.json["run_dir"], "bisect.json").write_text('{"format": 1, "req')
    damaged = doctor("bisect", "--resume")
    assert damaged.status == 2 and "cannot be read" in damaged.stderr


@pytest.mark.slow
def test_a_forked_replay_that_differs_is_not_trusted(program):
    command = program(
        "if n >= 3 and 'fork_server' not in open('/proc/self/cmdline').read(): os.abort()", "if 0: import torch"
    )
    answer = doctor("bisect", "--vary", "n=1..4", "--json", *command).json
    assert answer["smallest"] == {"n": 3} and "fresh process" in answer["notes"][0]


@pytest.mark.parametrize(
    "source, is_safe",
    [
        ("import argparse, numpy\nimport torch\nimport os; os.environ['A'] = '1'", True),
        ("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nimport torch", False),
        ("import torch, os\nos.environ['TRITON_INTERPRET'] = '1'\nimport triton", False),
        ("import my_settings\nfrom torch import nn", False),
        ("def main():\n    os.putenv('A', '1')\n    import torch", False),
        ("print('no torch')", False),
        ("import torch(", False),
    ],
)
def test_which_scripts_may_be_forked(tmp_path, source, is_safe):
    (tmp_path / "a.py").write_text(source)
    assert can_fork(["python3", str(tmp_path / "a.py")]) == is_safe
    assert not can_fork(["torchrun", str(tmp_path / "a.py")])


@pytest.mark.slow
@pytest.mark.parametrize(
    "words, said",
    [
        (["--vary", "n=1..4", "--", "true", "{n}"], "did not fail"),
        (["--vary", "n=1..4", "--", "false", "{n}", "--batch", "{batch}"], "{batch}"),
        (["--vary", "n=1..4", "--", "false"], "{n}"),
        (["--", "false"], "nothing to vary"),
        ([], "nothing to shrink"),
        (["--vary", "n=9..1", "--", "false", "{n}"], "backwards"),
        (["--resume"], "No such search"),
        (["--seqs", "--max-trials", "0"], "above zero"),
    ],
)
def test_bad_input(words, said, runs):
    finished = doctor("bisect", *words)
    assert (finished.status, finished.stdout) == (2, "") and said in finished.stderr.splitlines()[-1]
    assert not list(runs.iterdir())
