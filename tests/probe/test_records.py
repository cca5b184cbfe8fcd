"""What the probe records of each process, how it is read back, and how much of it stays."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from doctor import doctor, run_code
from hypothesis import given, settings
from hypothesis import strategies as some

from gpudoctor.evidence.probe_evidence import with_probe_evidence
from gpudoctor.evidence.run import Attempt
from gpudoctor.probe import protocol
from gpudoctor.store import saved_run
from gpudoctor.supervise.monitor.probe_folder import KEPT_AT_EACH_END


def attempt_of(*command, env=None):
    result = doctor("run", "--json", "--", *command, env=env).result
    return saved_run.load(Path(result["run_dir"])).attempts[0]


def python(code, **options):
    return attempt_of(sys.executable, "-c", textwrap.dedent(code), **options)


def test_a_program_behind_a_wrapper_is_told_from_one_that_python_started(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os, subprocess, sys\nsubprocess.run([sys.executable, '-m', 'json.tool', '/'])\n"
        "subprocess.run([sys.executable, '-c', '1 / 0']); os.abort()"
    )
    program, *_, helper = attempt_of("bash", "-c", '"$0" "$1" | cat; echo done', sys.executable, script).processes
    assert (program.name, program.crash.signal, program.finished) == ("train.py", "Aborted", False)
    assert [(above.program, above.probed) for above in program.ancestors] == [("bash", False)]
    assert (helper.name, helper.uncaught.type, helper.exit_status) == ("-c", "ZeroDivisionError", 1)
    assert (helper.ancestors[0].pid, helper.ancestors[0].probed) == (program.pid, True)


def test_a_shells_second_try_is_kept(tmp_path):
    once = f"import os; os.mkdir({str(tmp_path / 'a')!r}) if os.path.exists({str(tmp_path / 'b')!r}) else 1 / 0"
    script = f'"$0" -c "$1"; touch {tmp_path}/b; "$0" -c "$1"; true'
    first, second = attempt_of("sh", "-c", script, sys.executable, once).processes
    assert first.command_hash == second.command_hash and first.uncaught and second.finished and not second.uncaught


def test_an_exception_that_a_test_runner_left_behind_did_not_end_the_program():
    code = """
        import sys
        def runner():
            try: 1 / 0
            except Exception as error: sys.last_value = error
        runner()
    """
    [process] = python(code).processes
    assert process.uncaught and process.exit_status == 0


@pytest.mark.slow
@pytest.mark.parametrize("code, status", [("raise SystemExit(3)", 3), ("exit('no')", 1), ("import os; os._exit(4)", 4)])
def test_the_status_that_a_wrapper_hides_is_recorded(code, status):
    [process] = attempt_of("sh", "-c", '"$0" -c "$1"; true', sys.executable, code).processes
    assert process.exit_status == status


@pytest.mark.slow
@pytest.mark.parametrize("devices, asks, found_none", [(0, True, True), (0, False, False), (2, True, False)])
def test_a_program_that_asks_for_a_gpu_and_finds_none(tmp_path, devices, asks, found_none):
    (tmp_path / "torch.py").write_text(f"class _C: _cuda_getDeviceCount = lambda: {devices}")
    code = f"import torch; assert not {asks} or torch._C._cuda_getDeviceCount() == {devices}"
    attempt = python(code, env={"PYTHONPATH": str(tmp_path)})
    assert (attempt.status, attempt.processes[0].found_no_gpu) == (0, found_none)


def test_a_mere_tool_beside_a_healthy_program_does_not_make_its_words_a_fault():
    code = (
        "import os; print('RuntimeError: CUDA error: an illegal memory access was encountered'); os.system('sleep 1')"
    )
    assert (
        doctor("run", "--json", "--", "sh", "-c", '"$0" -c "$1"; true', sys.executable, code).result["outcome"] == "ok"
    )


@pytest.mark.slow
def test_a_process_with_the_driver_and_no_probe_is_recorded(stand_in_driver):
    hidden = "import ctypes, time; ctypes.CDLL('libcuda.so.1'); time.sleep(3)"
    attempt = python(f"import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {hidden!r}])")
    assert attempt.unprobed and [(each.probed, each.used_gpu) for each in attempt.processes][1:] == [(False, True)]


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["RANK", "PMI_RANK"])
@pytest.mark.parametrize("launcher", ["torchrun", "launch.py"])
def test_a_launcher_is_no_rank_though_its_node_has_one(tmp_path, variable, launcher):
    (tmp_path / launcher).write_text(
        "import os, subprocess, sys\n"
        "for n in '01': subprocess.run([sys.executable, '-c', ''], env={**os.environ, 'RANK': n, 'LOCAL_RANK': n})"
    )
    attempt = attempt_of(sys.executable, tmp_path / launcher, env={variable: "0"})
    assert [process.rank for process in attempt.processes] == [None, 0, 1]


def test_a_process_on_another_machine_stays_out_of_the_folder():
    code = f"import os, subprocess, sys; os.environ[{protocol.MACHINE_VARIABLE!r}] = 'elsewhere'\n"
    attempt = python(code + "subprocess.run([sys.executable, '-c', '1 / 0'])")
    assert [process.uncaught for process in attempt.processes] == [None]


@pytest.mark.parametrize(
    "ending, most_kept",
    [
        ("os._exit(0)", 0),
        ("os.kill(os.getpid(), 9)", 0),
        ("os.execvp('true', ['true'])", 0),
        ("sys.last_value = KeyError(); os._exit(1)", 2 * KEPT_AT_EACH_END),
    ],
)
@pytest.mark.slow
def test_children_that_came_and_went_leave_a_bounded_number_of_files(ending, most_kept):
    code = f"""
        import os, sys, time
        for _ in range(100):
            if not os.fork(): {ending}
            os.wait()
        while len(os.listdir(os.environ[{protocol.FOLDER_VARIABLE!r}])) > {3 * most_kept + 3}: time.sleep(0.05)
    """
    result = run_code(textwrap.dedent(code), "--timeout", "30").result
    assert result["outcome"] == "ok"
    assert any("36 more processes failed" in note for note in result["notes"]) == bool(most_kept)


def write_events(folder, *lines):
    (folder / f"7.{protocol.EVENTS_SUFFIX}").write_text("\n".join(lines))
    return with_probe_evidence(Attempt(), folder, {})


@pytest.mark.parametrize(
    "line",
    [
        '{"event": "uncaught", "time": 2, "type": "KeyE',
        '{"event": "unheard-of", "time": 2}',
        '{"event": "joined", "time": 2, "rank": "one", "world_size": 2}',
        '{"event": "uncaught", "time": 2, "type": "KeyError", "message": "", "stack": [3]}',
        "[]",
    ],
)
def test_what_fails_to_decode_is_said_and_costs_nothing_else(tmp_path, line):
    attempt = write_events(tmp_path, '{"event": "start", "time": 1}', line, '{"event": "exit", "time": 3}')
    assert attempt.processes[0].finished
    assert attempt.notes == ("1 of the probe's records could not be read (process 7), so evidence may be missing.",)


VALUES = some.recursive(
    some.none() | some.booleans() | some.integers() | some.text(max_size=3),
    lambda inner: some.lists(inner, max_size=3) | some.dictionaries(some.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
RECORDS = some.sampled_from(list(protocol.EVENT_NAMES.items())).flatmap(
    lambda pair: some.fixed_dictionaries(
        {"event": some.just(pair[1]), "time": some.just(1)}, optional=dict.fromkeys(pair[0]._fields, VALUES)
    )
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(some.lists(RECORDS, max_size=5))
def test_any_records_give_one_process(tmp_path_factory, records):
    attempt = write_events(tmp_path_factory.mktemp("probe"), *map(json.dumps, records))
    assert [process.pid for process in attempt.processes] == [7]


@settings(derandomize=True, database=None)
@given(
    some.integers(0, 255), some.lists(some.booleans(), min_size=4, max_size=4), some.none() | some.integers(0, 999_999)
)
def test_a_heartbeat_fits_a_threads_name(beats, flags, rank):
    heartbeat = protocol.Heartbeat(beats, *flags, rank)
    assert protocol.Heartbeat.from_thread_name(os.fsdecode(heartbeat.thread_name()[:15])) == heartbeat
