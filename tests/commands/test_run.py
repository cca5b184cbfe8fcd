"""`gpudoctor run` and `list`, as a user meets them."""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from doctor import doctor, line_of, run_code

import gpudoctor
from gpudoctor.store import location

ROOT = Path(__file__).parents[2]
CPU = ("--backend", "cpu")


@pytest.mark.slow
def test_fail_case_is_found_on_the_cpu():
    finished = doctor("run", "fail-case", "--json", *CPU)
    result = finished.result
    assert finished.status == 0 and finished.json["schema"] == 1
    assert (result["name"], result["outcome"], result["expected"]) == (
        "thd-sink/fail",
        "illegal-access",
        "illegal-access",
    )
    assert (result["backend"], result["cuda_error"], result["sticky"], result["skipped"]) == ("cpu", None, None, None)
    assert result["kernel"]["line"] == line_of(ROOT / "kernels" / "thd_sink.py", result["kernel"]["text"])
    assert "dense_length" in result["kernel"]["text"] and result["launched_at"]["file"].endswith("thd_sink.py")
    assert "smaller one" in result["notes"][0]


@pytest.mark.slow
def test_every_case_is_as_expected_or_skipped_with_a_reason():
    finished = doctor("run", "all", "--json", *CPU)
    results = finished.json["results"]
    assert finished.status == 0 and len(results) == 24
    for result in results:
        needs_gpu = result["name"].startswith("poisoned-context")
        assert result["outcome"] == (None if needs_gpu else result["expected"])
        assert result["skipped"] == ("it needs a GPU" if needs_gpu else None)
    causes = {result["name"]: [cause["kind"] for cause in result["causes"]] for result in results}
    assert causes["scan-overflow/batch-26"] == ["wrapped-offset"]
    assert causes["rope-offset/left-padded"] == ["negative-index"]
    assert causes["thd-sink/fail"] == []


@pytest.mark.parametrize(
    "words, status",
    [
        (["poisoned-context"], 2),
        (["rope-offset/left-padded", "--seqs", "2,", "3"], 1),
        (["rope-offset/left-padded", "--seqs", "[2]+[3]*2", "--expect", "illegal-access"], 0),
        (["fail-case", "--softmax", "vanilla", "--set", "seqs=5,7"], 0),
    ],
)
@pytest.mark.slow
def test_what_a_case_is_expected_to_give(words, status):
    assert doctor("run", *words, *CPU).status == status


@pytest.mark.parametrize("code, status", [("pass", 0), ("import os; os.abort()", 1), ("1 / 0", 125)])
def test_git_bisect(code, status):
    assert run_code(code, "--git-bisect", "crash").status == status


@pytest.mark.slow
@pytest.mark.parametrize(
    "words, said",
    [
        (["fail-cse"], "Did you mean fail-case"),
        (["fail-case", "--seqs", "2,x"], "not a list of sequence lengths"),
        (["fail-case", "--seqs", "__import__('os')"], "not a list of sequence lengths"),
        (["fail-case", "--seqs", "[1]*9999999999"], "more than 100,000"),
        (["fail-case", "--seqs", "-3"], "not a sequence length"),
        (["fail-case", "--seqs"], "needs lengths"),
        (["fail-case", "--set", "head_dm=3"], "Did you mean head_dim"),
        (["fail-case", "--set", "head_dim"], "NAME=VALUE"),
        ([], "nothing to run"),
        (["--"], "no command"),
        (["--", "no-such-program"], "was not found"),
        (["missing.py"], "no file 'missing.py'"),
        (["sh", "x"], "put `--` before sh"),
        (["--out", "/proc/nowhere", "--", "true"], "cannot be saved"),
        (["--guard", "both", "--", "true"], "--guard=both"),
        (["--guard=middle", "--", "true"], "Choose from end, start, both"),
        (["--stall", "nan", "--", "true"], "above zero"),
        (["--repeat", "0", "--", "true"], "above zero"),
        (["--expect", "fine", "--", "true"], "Choose from ok"),
        (["--deep", "--blocking", "--", "true"], "its own choices"),
        (["--recipe", "missing.py"], "no recipe file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(words, said, runs):
    finished = doctor("run", *words)
    assert (finished.status, finished.stdout) == (2, "")
    assert said in finished.stderr and len(finished.stderr.splitlines()) == 1
    assert not [path for path in runs.iterdir() if path.is_dir()]


def test_a_script_gets_the_words_after_it(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys; print('got', sys.argv[1:])  # it has a --timeout")
    assert "got ['--lr', '3', '--json']" in doctor("run", script, "--lr", "3", "--json").stdout
    assert "got ['--timeout', '3']" in doctor("run", script, "--timeout", "3").stdout
    assert doctor("run", script, "--json").result["outcome"] == "ok"


@pytest.mark.slow
def test_a_users_own_recipe():
    example = ROOT / "docs" / "examples" / "my_recipe.py"
    finished = doctor("run", "--recipe", example, "--json", *CPU)
    assert finished.status == 0 and {result["outcome"] for result in finished.json["results"]} == {
        "ok",
        "illegal-access",
    }


@pytest.mark.slow
def test_a_users_own_triton_kernel_on_the_cpu(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "import torch, triton, triton.language as tl\n@triton.jit\ndef fill(x, TILE: tl.constexpr):\n"
        "    tl.store(x + tl.program_id(0) * TILE + tl.arange(0, TILE), 1.0)\n"
        "try:\n    fill[(2,)](torch.zeros(100), TILE=64)\nexcept Exception:\n    pass\n"
    )
    result = doctor("run", "--json", *CPU, "--", sys.executable, script).result
    assert (result["outcome"], result["kernel"]["line"], result["launched_at"]["line"]) == ("illegal-access", 4, 6)
    assert [cause["kind"] for cause in result["causes"]] == ["tile-overrun"]


def test_repeat_gives_a_rate_and_keeps_each_kind(tmp_path):
    counter = tmp_path / "count"
    code = f"import os\nn = os.write(os.open({str(counter)!r}, 1089), b'x') and os.path.getsize({str(counter)!r})\n"
    finished = run_code(code + "if n == 2: os.abort()\nassert n % 3", "--repeat", "9")
    repeat = finished.result["repeat"]
    assert (finished.status, repeat["runs"], repeat["failures"]) == (1, 9, 4)
    assert repeat["interval"] == pytest.approx([0.1888, 0.7333], abs=1e-4)
    assert [(group["outcome"], group["count"]) for group in repeat["groups"]] == [("error", 3), ("crash", 1)]
    assert all(Path(finished.result["run_dir"], group["folder"], "output.log").exists() for group in repeat["groups"])


def test_a_command_runs_once(tmp_path, stand_in_driver):
    run_code(f"import stand_in_gpu; stand_in_gpu.fault(); open({str(tmp_path / 'count')!r}, 'a').write('x')", "--guard")
    assert (tmp_path / "count").read_text() == "x"


def test_a_saved_run_is_private_and_has_a_format():
    folder = Path(run_code("print(1)").result["run_dir"])
    assert json.loads((folder / "run.json").read_text())["format"] == 1
    assert [path for path in (folder, *folder.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_pruning_spares_the_newest_the_running_and_what_was_saved_with_out(runs):
    def saved(out=None, finish=True):
        folder = location.new_folder("run", out)
        (folder / "run.json").write_bytes(bytes(1000))
        if finish:
            location.release(folder)
        return folder

    named, running, old, middle, newest = saved(runs), saved(finish=False), saved(), saved(), saved()
    for age, folder in enumerate((named, running, old, middle, newest)):
        os.utime(folder, (age, age))
    location.prune(runs, keep=newest, kept_bytes=2500)
    assert [folder.exists() for folder in (named, running, old, middle, newest)] == [True, True, False, True, True]
    location.prune(runs, keep=newest, kept_bytes=1)
    assert [folder.exists() for folder in (named, running, middle, newest)] == [True, True, False, True]


def test_hostile_text_stays_text():
    finished = doctor("run", "--", sys.executable, "-c", r"raise ValueError('[red]x[/bold] \x1b]0;title\x07\x1b[2J')")
    assert "ValueError: [red]x[/bold]" in finished.stdout and "\x1b" not in finished.stdout


def test_list_shows_what_the_report_saw_beside_what_is_expected():
    text = doctor("list").stdout
    assert re.search(r"thd-sink/ok-long597 .*\n +expected illegal-access; the report saw: fine\n +\w", text)
    assert len(doctor("list", "--json").json["recipes"]) == 5


def test_version():
    assert doctor("--version").stdout == f"gpudoctor {gpudoctor.__version__}\n"


@pytest.mark.slow
def test_the_supervisor_never_imports_torch():
    code = "import atexit, sys; atexit.register(lambda: print(sorted({'torch', 'triton'} & set(sys.modules))))\n"
    command = [sys.executable, "-c", code + "import gpudoctor.__main__", "run", "rope-offset/equal", *CPU]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("[]\n")


@pytest.mark.parametrize("option", ["--deep", "--guard"])
def test_nothing_that_provokes_faults_runs_under_mps(tmp_path, option):
    (tmp_path / "control").touch()
    done = doctor("run", option, "--", "echo", "ran", env={"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)})
    assert (done.status, done.stdout) == (2, "") and "MPS" in done.stderr


@pytest.mark.parametrize(
    "options, record, replay", [([], True, True), (["--no-replay"], True, False), (["--no-record"], False, False)]
)
def test_the_recorder_and_replay_are_on_unless_switched_off(runs, options, record, replay):
    doctor("run", *options, "--", "true")
    [saved] = runs.glob("*/run.json")
    settings = json.loads(saved.read_text())["attempts"][0]["settings"]
    assert (settings["record"], settings["replay"]) == (record, replay)
