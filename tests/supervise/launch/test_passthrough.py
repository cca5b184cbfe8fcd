"""What --passthrough refuses and survives, and what the default does with the same streams."""

import subprocess
import sys

import pytest
from doctor import COMMAND, doctor, run_code
from jobs import Job, source
from log_samples import ILLEGAL_ACCESS


def passed_through(*command, options=(), **more):
    return doctor("run", "--passthrough", *options, "--", *command, **more)


def in_bash(line, folder, *words):
    with Job(["bash", "-c", line, "bash", *COMMAND, *words], folder) as job:
        return job.finish()


def test_the_diagnosis_goes_to_standard_error():
    done = passed_through("sh", "-c", f"echo '{ILLEGAL_ACCESS}'; exit 7")
    assert (done.status, done.stdout) == (7, ILLEGAL_ACCESS + "\n") and "ILLEGAL ACCESS" in done.stderr


def test_output_that_goes_straight_to_a_file_is_evidence_too(tmp_path):
    done = in_bash(
        '"$@" > out; true', tmp_path, "run", "--passthrough", "--", "sh", "-c", f"echo '{ILLEGAL_ACCESS}'; false"
    )
    assert b"ILLEGAL ACCESS" in done.stderr


def test_another_job_in_the_same_file_is_no_evidence(tmp_path):
    line = f"exec > log; (until [ -e up ]; do sleep .02; done; echo '{ILLEGAL_ACCESS}'; touch go) & \"$@\"; true"
    job = "touch up; until [ -e go ]; do sleep .02; done; false"
    done = in_bash(line, tmp_path, "run", "--passthrough", "--", "sh", "-c", job)
    assert b"ERROR" in done.stderr and b"ILLEGAL" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", ["--json", "--deep", "--repeat=2", "--expect=ok", "--git-bisect=hang", "--guard=both", "--timeout=-1"]
)
def test_refused_options(option):
    done = passed_through("echo", "ran", options=[option])
    assert (done.status, done.stdout) == (2, "") and option.partition("=")[0] in done.stderr


def test_a_case_is_refused():
    done = doctor("run", "--passthrough", "fail-case")
    assert done.status == 2 and "needs a command" in done.stderr


@pytest.mark.parametrize("command, status", [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_start_has_a_shells_status(command, status):
    done = passed_through(command)
    assert done.status == status and "cannot be started" in done.stderr and "unwatched" not in done.stderr


def with_broken(patch, *words):
    code = f"def fail(*given, **options): raise OSError(28, 'No space left')\n{patch} = fail\nimport gpudoctor.__main__"
    return subprocess.run([sys.executable, "-c", code, "run", "--passthrough", *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    "patch, said",
    [
        ("import pathlib; pathlib.Path.mkdir", "runs unwatched"),
        ("import pathlib; pathlib.Path.symlink_to", "runs unwatched"),
        ("from gpudoctor.supervise.monitor.monitor import Monitor; Monitor.look", "goes on unwatched"),
        ("from gpudoctor.diagnose import judge; judge.diagnose", "no diagnosis"),
        ("import os; os.fork", "ERROR"),
    ],
    ids=["no folder", "no TMPDIR", "the watching fails", "the judge fails", "no helpers"],
)
@pytest.mark.slow
def test_the_job_runs_once_whatever_fails_in_gpudoctor(patch, said):
    done = with_broken(patch, "--", "sh", "-c", "sleep 1; echo ran; exit 5")
    assert (done.returncode, done.stdout) == (5, "ran\n") and said in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("on_sigterm, status", [("signal.SIG_DFL", -15), ("lambda *_: os._exit(0)", 124)])
@pytest.mark.slow
def test_a_job_that_ran_out_of_time_does_not_succeed(on_sigterm, status):
    code = source(f"signal.signal(15, {on_sigterm}); until(lambda: False)")
    done = passed_through(sys.executable, "-c", code, options=["--timeout=2"])
    assert done.status == status and "TIMEOUT" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("buffering", ["", "PYTHONUNBUFFERED=1"])
def test_a_full_output_is_said_in_one_line(tmp_path, options, buffering):
    done = in_bash(f'{buffering} "$@" > /dev/full', tmp_path, "run", *options, "--", "echo", "lost")
    assert done.status == 2 and b"No space left" in done.stderr.splitlines()[-1] and b"Traceback" not in done.stderr


def test_a_full_standard_error_does_not_change_the_status(tmp_path):
    line = 'PYTHONUNBUFFERED=1 "$@" 2> /dev/full'
    assert in_bash(line, tmp_path, "run", "--passthrough", "--", "sh", "-c", "exit 7").status == 7


def test_a_shared_log_that_is_full_is_not_hidden(tmp_path):
    """A limit on file size stands in for a full disk."""
    done = in_bash('ulimit -f 64; "$@" >> log', tmp_path, "run", "--passthrough", "--", "seq", "100000")
    assert done.status == 2 and b"could not be written: File too large" in done.stderr


@pytest.mark.parametrize("options", [[], ["--passthrough"]])
@pytest.mark.slow
def test_a_flood_into_head_ends_and_is_no_crash(tmp_path, options):
    done = in_bash('"$@" | head -1; exit ${PIPESTATUS[0]}', tmp_path, "run", *options, "--", "yes")
    explained = doctor("explain").stdout
    assert (done.status, done.stdout) == (141, b"y\n") and "| head" in explained and "CRASH" not in explained


def test_ranks_print_whole_lines_without_passthrough(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    code = "import os\nforks = os.fork(), os.fork()\nfor _ in range(3000): print('rank', 'step')\n"
    code += "for pid in forks[::-1]:\n  if not pid: break\n  os.waitpid(pid, 0)"
    assert run_code(code).stderr.splitlines() == ["rank step"] * 12000


@pytest.mark.parametrize("env, is_unbuffered", [({}, False), ({"PYTHONUNBUFFERED": "1"}, True)])
def test_the_users_own_choice_of_buffering_stands(monkeypatch, env, is_unbuffered):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert run_code("import sys; print(sys.stdout.write_through)", env=env).stderr == f"{is_unbuffered}\n"


def test_output_in_a_pipe_keeps_to_columns():
    code = "raise ValueError('word ' * 40)"
    whole, narrow = (doctor("run", "--", sys.executable, "-c", code, env={"COLUMNS": each}) for each in ("", "60"))
    widths = [max(len(line) for line in done.stdout.splitlines() if "word word" in line and "raise" not in line)
              for done in (whole, narrow)]  # fmt: skip
    assert widths[0] > 200 and widths[1] <= 60


def test_verbose_gives_whole_lines_on_standard_error():
    done = doctor("--verbose", "run", "--", "sh", "-c", "printf half >&2; sleep 0.5; echo out")
    assert "runs sh" in done.stderr and "gpudoctor " not in done.stdout
    assert all(line == "half" or line.startswith("gpudoctor ") for line in done.stderr.splitlines())


def test_our_lines_stay_whole_beside_a_relay_that_writes_parts_of_lines():
    code = """if True:
        import os
        from gpudoctor.supervise.launch.screen import Screen, lock_file
        screen, _ = Screen(), lock_file()
        screen.say("ours")
        is_relay = not os.fork()
        for _ in range(100000 if is_relay else 999):
            screen.echo(2, b"x") if is_relay else screen.say("ours")
        is_relay or os.wait()
    """
    lines = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True).stderr.splitlines()
    assert lines.count("ours") == 1000 and all(line == "ours" or set(line) == {"x"} for line in lines)
