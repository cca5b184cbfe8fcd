"""The supervisor, on real children that misbehave."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from doctor import COMMAND, doctor, is_running, run_code, start, wait_until
from log_samples import ILLEGAL_ACCESS

from gpudoctor.supervise.launch.capped_log import PART_BYTES
from gpudoctor.supervise.launch.workspace import light_dump


def start_code(code, *options, **more):
    return start("run", *options, "--", sys.executable, "-c", code, **more)


def saved_log(result):
    [log] = Path(result["run_dir"]).glob("*/output.log")
    return log.read_bytes()


@pytest.mark.parametrize(
    "code, outcome",
    [
        ("pass", "ok"),
        ("raise SystemExit(3)", "error"),
        ("import ctypes; ctypes.string_at(0)", "crash"),
        ("import os; os.abort()", "crash"),
        ("import os; os.kill(os.getpid(), 9)", "crash"),
        ("raise MemoryError", "out-of-memory"),
        (f"raise RuntimeError({ILLEGAL_ACCESS.partition(': ')[2]!r})", "illegal-access"),
        (f"print({ILLEGAL_ACCESS!r})", "ok"),
        ("print('RuntimeError: CUDA out of memory. Tried to allocate 2 GiB'); {}['key']", "error"),
    ],
)
def test_outcomes_of_python(code, outcome):
    finished = run_code(code)
    assert (finished.result["outcome"], finished.status) == (outcome, int(outcome != "ok"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, outcome",
    [
        ("true", "ok"),
        ("exit 7", "error"),
        ("kill -SEGV $$", "crash"),
        ("sh -c 'kill -SEGV $$' 2>/dev/null; exit $?", "crash"),
        ("echo 'CUDA error: misaligned address'; exit 1", "illegal-access"),
        ("echo 'CUDA error 719 at trace.cu:208'", "context-corruption"),
    ],
)
def test_other_commands_are_judged_on_status_and_output(script, outcome):
    assert doctor("run", "--json", "--", "sh", "-c", script).result["outcome"] == outcome


def test_streams_stay_apart_and_bytes_stay_bytes():
    code = r"import os, sys; os.write(1, b'\xff\xfe\0' + sys.stdin.buffer.read() + b'\n'); os.write(2, b'oops\n')"
    done = subprocess.run([*COMMAND, "run", "--", sys.executable, "-c", code], input=b"typed", capture_output=True)
    assert done.stdout.startswith(b"\xff\xfe\0typed\n") and done.stderr == b"oops\n" and done.returncode == 0


def test_output_is_live():
    child = start_code("print('first'); input()", stdin=subprocess.PIPE)
    assert child.stdout.readline() == "first\n"
    child.communicate("\n")
    assert child.returncode == 0


def test_a_terminal_stays_a_terminal():
    code = (
        "import os; print('ask', all(map(os.isatty, (0, 1, 2))), os.get_terminal_size().columns); print(input()[::-1])"
    )
    pid, terminal = pty.fork()
    if not pid:
        subprocess.run(["stty", "cols", "97", "rows", "30"])
        os.execv(COMMAND[0], [*COMMAND, "run", "--", sys.executable, "-c", code])
    seen = b""
    while b"97\r\n" not in seen:
        seen += os.read(terminal, 1000)
    os.write(terminal, b"hello\n")
    while b"Evidence" not in seen:
        seen += os.read(terminal, 1000)
    assert b"ask True 97\r\n" in seen and b"olleh\r\n" in seen and b"\r\r" not in seen
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.slow
def test_a_flood_keeps_its_start_its_first_error_and_its_end():
    script = f"echo START; yes | head -c 30000000; echo '{ILLEGAL_ACCESS}'; yes | head -c 30000000; echo END; exit 1"
    child = start("run", "--json", "--", "sh", "-c", script, stderr=subprocess.DEVNULL)
    [result] = json.loads(child.communicate()[0])["results"]
    log = saved_log(result)
    assert result["outcome"] == "illegal-access"
    assert log.startswith(b"START") and ILLEGAL_ACCESS.encode() in log and log.endswith(b"END\n")
    assert len(log) < 3 * PART_BYTES


@pytest.mark.slow
def test_no_descendant_outlives_the_run(tmp_path):
    code = f"""
        import os, signal, time
        if not os.fork():
            os.setsid()
            if not os.fork():
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
                os.execve("/bin/sleep", ["sleep", "100"], {{}})
            os._exit(0)
        pid_file = {str(tmp_path / "pid")!r}
        while not os.path.exists(pid_file) or not open(pid_file).read(): time.sleep(0.02)
        while open(f"/proc/{{open(pid_file).read()}}/comm").read() != "sleep\\n": time.sleep(0.02)
    """
    result, pid = run_code(textwrap.dedent(code)).result, int((tmp_path / "pid").read_text())
    assert result["outcome"] == "ok" and not is_running(pid)
    assert f"Background work was ended with the job: sleep ({pid})" in result["notes"][0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_child(number):
    code = (
        f"import signal, sys, time; signal.signal({number}, lambda *_: sys.exit('saved')); print('up'); time.sleep(100)"
    )
    child = start_code(code)
    child.stdout.readline()
    child.send_signal(number)
    stdout, stderr = child.communicate()
    assert (child.returncode, stderr) == (128 + number, "saved\n") and "INTERRUPTED" in stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "words, number",
    [
        (["run", "fail-case"], signal.SIGTERM),
        (["run", "fail-case"], signal.SIGINT),
        (["bisect", "--seqs"], signal.SIGTERM),
        (["compare", "fail-case"], signal.SIGHUP),
    ],
)
def test_a_signal_while_torch_is_imported_gives_its_own_status(tmp_path, words, number):
    pid_file = tmp_path / "pid"
    (tmp_path / "torch.py").write_text(
        f"import os, time\nopen('{pid_file}', 'w').write(str(os.getpid()))\ntime.sleep(99)"
    )
    child = start(*words, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    importer = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    child.send_signal(number)
    assert "Traceback" not in child.communicate()[1]
    assert child.returncode == 128 + number and not is_running(importer)


@pytest.mark.slow
def test_a_closed_pipe_does_not_harm_the_job(tmp_path):
    child = start_code(f"for i in range(200000): print(i)\nopen({str(tmp_path / 'done')!r}, 'w')")
    child.stdout.readline()
    child.stdout.close()
    assert (child.wait(), child.stderr.read()) == (0, "") and (tmp_path / "done").exists()


def test_a_vanished_run_folder_costs_only_the_saved_run(runs):
    finished = run_code(f"import shutil; shutil.rmtree({str(runs)!r}); print('on'); 1 / 0")
    result = finished.result
    assert (result["exception"], result["run_dir"]) == ("ZeroDivisionError", None)
    assert "could not be saved" in result["notes"][0]


def test_a_disk_that_takes_no_more_costs_only_the_saved_run():
    """A limit on file size stands in for a full disk: every write to a file fails, the probe's included."""
    code = (
        "import os, resource, time\n"
        "for pid in (os.getppid(), 0): resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))\n"
        f"time.sleep(0.5); print('still here'); raise RuntimeError({ILLEGAL_ACCESS.partition(': ')[2]!r})"
    )
    finished = run_code(code)
    assert (finished.result["outcome"], finished.result["run_dir"]) == ("illegal-access", None)
    assert "still here" in finished.stderr


@pytest.mark.slow
def test_ctrl_z_suspends_the_job_and_is_no_hang():
    child = start_code("import os, time\nprint(os.getpid())\nfor _ in range(15): time.sleep(0.1)", "--stall", "2.5")
    status = Path(f"/proc/{int(child.stdout.readline())}/status")
    child.send_signal(signal.SIGTSTP)
    wait_until(lambda: "T (stopped)" in status.read_text())
    time.sleep(3.5)
    child.send_signal(signal.SIGCONT)
    assert child.wait() == 0


@pytest.mark.slow
def test_many_runs_at_once_leave_nothing_behind(tmp_path, runs):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    children = [start_code(f"raise SystemExit({index % 2})", "--json", env=environment) for index in range(20)]
    results = [json.loads(child.communicate()[0])["results"][0] for child in children]
    assert [result["outcome"] for result in results] == ["ok", "error"] * 10
    assert len({result["run_dir"] for result in results}) == 20 and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_200_runs_in_a_row_leak_nothing(tmp_path):
    count = tmp_path / "count"
    script = f"echo $(ls /proc/$PPID/fd | wc -l) $(ls /proc/$PPID/task | wc -l) >> {count}; sleep 100 &"
    (tmp_path / "tmp").mkdir()
    result = doctor(
        "run", "--json", "--repeat", 200, "--", "sh", "-c", script, env={"TMPDIR": str(tmp_path / "tmp")}
    ).result
    counts = [list(map(int, line.split())) for line in count.read_text().splitlines()]
    assert result["repeat"]["runs"] == len(counts) == 200 and not list((tmp_path / "tmp").iterdir())
    assert all(last <= first + 8 for first, last in zip(counts[0], counts[-1], strict=True))


def test_a_read_only_home_and_odd_paths(tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's 100%p files"
    folder.mkdir()
    (folder / "été run.py").write_text("import ctypes\nctypes.string_at(0)\n")
    for name in ("GPUDOCTOR_RUNS", "XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    environment = {"HOME": "/proc/nowhere", "TMPDIR": str(folder)}
    result = doctor("run", "--json", "--guard", "--", sys.executable, folder / "été run.py", env=environment).result
    assert (result["outcome"], result["surfaced_at"]["text"]) == ("crash", "ctypes.string_at(0)")
    assert result["run_dir"].startswith(str(folder))


@pytest.mark.skipif(os.getuid() or not shutil.which("setpriv"), reason="only root can become another user")
@pytest.mark.slow
def test_a_user_who_is_not_root_and_has_no_account():
    """The user keeps one right of root's, to read: this Python may be installed in root's home."""
    user = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    if subprocess.run([*user, "true"]).returncode:
        pytest.skip("this container does not allow it")
    program = ["sh", "-c", 'exec "$0" -c "import time; time.sleep(100)"', sys.executable]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, 54321, 54321)
        command = [*user, *COMMAND, "run", "--json", "--guard", "--stall", "2", "--", *program]
        done = subprocess.run(command, capture_output=True, env={"PATH": os.defpath, "TMPDIR": folder}, cwd=folder)
        [result] = json.loads(done.stdout)["results"]
        assert (result["outcome"], result["hang"]["processes"][0]["at"]["line"]) == ("hang", 1)
        assert Path(result["run_dir"], "run.json").stat().st_uid == 54321


@pytest.mark.slow
def test_a_recipe_dies_with_a_killed_supervisor(tmp_path):
    recipe = tmp_path / "slow.py"
    recipe.write_text(
        "import os, subprocess, time\nfrom gpudoctor.recipes import Case, Recipe\n"
        "def run(p):\n    print(os.getpid(), subprocess.Popen(['sleep', '100']).pid); time.sleep(100)\n"
        "RECIPE = Recipe('slow', 'sleeps', [Case('one')], run=run)\n"
    )
    child = start("run", "--recipe", recipe, "--stall", "100", env={**os.environ, "TMPDIR": str(tmp_path)})
    pids = set(map(int, child.stdout.readline().split()))
    pids |= {each.pid for each in psutil.Process(child.pid).children(recursive=True)}
    child.kill()
    assert len(pids) == 3  # with the fork server
    wait_until(lambda: not any(map(is_running, pids)), 20)


@pytest.mark.parametrize("cuda, is_skipped", [(0, False), (13020, False), (13050, True)])
def test_tensor_memory_is_left_out_of_a_dump_only_by_a_driver_that_knows_the_flag(cuda, is_skipped):
    assert ("skip_tensor_memory" in light_dump(610, cuda)["CUDA_COREDUMP_GENERATION_FLAGS"]) == is_skipped
