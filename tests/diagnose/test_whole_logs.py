"""What a whole log holds and an excerpt leaves out: the job script's own errors, hours of work, and its end."""

import subprocess
import sys

import pytest
from log_samples import ILLEGAL_ACCESS
from log_stories import (
    CHATTER,
    DONE,
    DURING,
    EXIT,
    NO_MEMORY,
    PANIC,
    STEPS,
    TORCHRUN,
    WATCHDOG,
    in_thread,
    judged,
    of_rank,
    raised,
)

CONDA = "CondaError: Run 'conda init' before 'conda activate'\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T23:31:45 DUE TO TIME LIMIT ***\n"
ACCEPTED = (
    "Installed CUDA version 12.2 does not match the version torch was compiled with 12.8 but since the APIs are "
    "compatible, accepting this combination\n"
)
NO_LIBRARY = "libnvinfer.so.7: cannot open shared object file: No such file or directory\n"
NO_COMMAND = "/var/spool/slurmd/job7/slurm_script: line 5: module: command not found\n"
DEAD_WORKER = "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
ANSWER = 'INFO:     127.0.0.1:59064 - "POST /v1/completions HTTP/1.1" {}\n'
BAR = "".join(f"\r {number}%|#  | {number}/100 [47:59<26:30, 229.96s/it]" for number in range(60)) + "\n"
HYDRA_EXITS = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"


@pytest.mark.parametrize(
    "text",
    [
        *(CONDA + work for work in (STEPS, BAR, CHATTER)),
        *(in_thread("EOFError") + work for work in (STEPS, BAR)),
        raised("KeyError: 'a'") + STEPS + "Training complete\n",
        raised("KeyError: 'a'", "fetch") + BAR,
        NO_LIBRARY + BAR,
        STEPS + DONE + in_thread("EOFError"),
        raised("KeyError: 'a'", "ask") + 'INFO - HTTP Request: POST http://a/chat "HTTP/1.1 200 OK"\n' * 3,
        raised("ValueError: the prompt is too long", "serve") + ANSWER.format("400 Bad Request"),
    ],
)
def test_a_side_error_that_work_follows_is_only_noted(text):
    diagnosis = judged(text)
    assert diagnosis.outcome == "ok"
    assert any("survived" in note for note in diagnosis.notes)


@pytest.mark.parametrize(
    "text",
    [ACCEPTED, NO_COMMAND, NO_LIBRARY + BAR + "Training complete\n", "Terminated\n" + STEPS, "Terminated\nDone\n"],
)
def test_what_healthy_jobs_print_is_no_failure(text):
    assert judged(text).outcome == "ok"


STORIES = {
    "nothing after conda": (CONDA + "Loading\n", "error", "CondaError"),
    "conda, then what it led to": (CONDA + raised("ModuleNotFoundError: No module named 'a'"), "error", "CondaError"),
    "conda, work, an exception": (CONDA + CHATTER + raised("KeyError: 'a'") + EXIT, "error", "KeyError"),
    "conda, the time limit": (CONDA + TIME_LIMIT, "timeout", "TIME LIMIT"),
    "conda, work, the time limit": (CONDA + BAR + TIME_LIMIT, "timeout", "TIME LIMIT"),
    "a traceback, and a wait until the time limit": (raised("KeyError: 'a'") + TIME_LIMIT, "error", "KeyError"),
    "a rank's error, and the others' work": ("[rank1]: KeyError: 'a'\n" + STEPS, "error", "KeyError"),
    "a traceback, buffered output, its exit": (raised(NO_MEMORY) + STEPS + EXIT, "out-of-memory", "memory"),
    "the same under torchrun": (raised(NO_MEMORY) + STEPS + TORCHRUN, "out-of-memory", "memory"),
    "a caught error, work, an exit": (raised(NO_MEMORY, "step") + STEPS + EXIT, "error", "exit code 1"),
    "a traceback, a later run, the time limit": (raised(NO_MEMORY) + STEPS + TIME_LIMIT, "timeout", "TIME LIMIT"),
    "a traceback, buffered output": (raised("KeyError: 'a'") + STEPS, "error", "KeyError"),
    "Hydra's traceback, buffered output": (raised("KeyError: 'a'", "fit") + HYDRA_EXITS + STEPS, "error", "KeyError"),
    "a dead thread, and no progress": (in_thread("KeyError: 'a'") + CHATTER, "error", "KeyError"),
    "a thread's fault": (in_thread(ILLEGAL_ACCESS) + STEPS, "illegal-access", "illegal"),
    "a shortage with no traceback": ("RuntimeError: CUDA out of memory.\n" + CHATTER, "out-of-memory", "memory"),
    "an error with no label, an exit": ("python: can't open file 'a.py'\n" + EXIT, "error", "a.py"),
    "the same, far apart": ("python: can't open file 'a.py'\n" + "...\n" * 5 + EXIT, "error", "exit code 1"),
    "click, buffered output": ("Error: No such option: --rate\nusing bf16\n", "error", "--rate"),
    "argparse, buffered output": ("a.py: error: unrecognized arguments: -r\nLoading\n", "error", "unrecognized"),
    "a toolkit that DeepSpeed accepts": (ACCEPTED + raised("KeyError: 'a'"), "error", "KeyError"),
    "a missing library, work, an exception": (NO_LIBRARY + BAR + raised("KeyError: 'a'"), "error", "KeyError"),
    "a missing library, and no progress": (NO_LIBRARY + CHATTER, "environment", "libnvinfer"),
    "Ctrl-C, a later run": (raised("KeyboardInterrupt") + raised("KeyError: 'a'"), "error", "KeyError"),
    "a shell's error, the job's, an exit": (NO_COMMAND + "ERROR: the config is old\n" + EXIT, "error", "config"),
    "the same with no label": (NO_COMMAND + "python: can't open file 'a.py'\n" + EXIT, "error", "a.py"),
    "a panic, the time limit": (PANIC + TIME_LIMIT, "error", "panicked"),
    "a panic, and no progress": (PANIC + CHATTER, "error", "panicked"),
    "a panic, what it led to": (PANIC + "Error: the channel is closed\n", "error", "panicked"),
    "the same, and a long shutdown": (PANIC + raised("OSError: closed") + CHATTER, "error", "panicked"),
    "a panic, no progress, an exit": (PANIC + CHATTER + EXIT, "error", "panicked"),
    "a known failure, the time limit": ("RuntimeError: Duplicate GPU detected\n" + TIME_LIMIT, "error", "Duplicate"),
    "a dead thread, work, an exit": (in_thread("EOFError") + STEPS + EXIT, "error", "exit code 1"),
    "a fatal error beside a bad request": (raised("KeyError: 'a'") + ANSWER.format(400), "error", "KeyError"),
    "a shell's error, an exit": (NO_COMMAND + EXIT, "error", "command not found"),
    "SIGTERM in a bar": (BAR.rstrip() + "Terminated\n", "crash", "Terminated"),
    "the end of a file": (raised("StopIteration", "read") + DURING + raised("OSError: short"), "error", "short"),
    "an assertion, a failed clean-up": (
        raised("AssertionError", "f") + DURING + raised("OSError: a"),
        "error",
        "Assert",
    ),
    "another job's timeout": (raised("RuntimeError: address already in use") + WATCHDOG, "error", "already in use"),
    "a lost actor": (raised("ray.exceptions.ActorUnavailableError: The actor") + DEAD_WORKER, "crash", "worker died"),
    "a request that fails": (raised("KeyError: 'a'", "serve") + ANSWER.format(500), "error", "KeyError"),
    "a shortage beside a bad request": (raised(NO_MEMORY, "serve") + ANSWER.format(400), "out-of-memory", "memory"),
    "a caught error, and an idle server": (raised("KeyError: 'a'", "serve") + CHATTER, "error", "KeyError"),
    "vLLM with no GPU": (raised("RuntimeError: Failed to infer device type, please"), "environment", "device type"),
    "a thread loses its peer in mid-run": (DONE + STEPS + in_thread("EOFError"), "error", "EOFError"),
    "the same at the end, and an exit": (STEPS + DONE + in_thread("EOFError") + EXIT, "error", "EOFError"),
    "a thread cannot save at the end": (STEPS + DONE + in_thread("OSError: not saved"), "error", "not saved"),
    "a traceback, buffered output, no results": (
        raised("KeyError: 'a'") + STEPS + "No results saved\n",
        "error",
        "Key",
    ),
    "a checkpoint, and a thread loses its peer": (STEPS + "Saved model\n" + in_thread("EOFError"), "error", "EOFError"),
}


@pytest.mark.parametrize(("text", "outcome", "words"), STORIES.values(), ids=STORIES)
def test_the_line_that_ended_the_job_is_shown(text, outcome, words):
    diagnosis = judged(text)
    assert diagnosis.outcome == outcome and words in diagnosis.message


def test_a_real_programs_buffered_output_does_not_excuse_its_traceback(tmp_path):
    (tmp_path / "fit.py").write_text("for step in range(5): print('step', step)\nprint('Training complete')\n{}['a']")
    script = ["sh", "-c", '"$0" -E -m fit 2>&1; echo Done', sys.executable]
    log = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True).stdout
    assert log.index("KeyError") < log.index("step 4")
    diagnosis = judged(log)
    assert diagnosis.exception == "KeyError" and "buffered" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("text", "cures"),
    [
        (raised("asyncio.exceptions.CancelledError") + DURING + raised("KeyboardInterrupt"), ["interrupted"]),
        (raised("KeyboardInterrupt") + in_thread("EOFError"), ["interrupted"]),
        (raised("KeyboardInterrupt", "_bootstrap") + raised("AssertionError"), ["interrupted"]),
        (of_rank(0, raised("KeyboardInterrupt")) + of_rank(1, raised("OSError: a")), ["interrupted"]),
        (of_rank(0, raised("KeyboardInterrupt")) + of_rank(0, raised("OSError: a")), []),
        (raised("api.SignalException: Process 12 got signal: 2"), ["interrupted"]),
        (raised("KeyError: 'a'") + raised("KeyboardInterrupt"), []),
        (raised("KeyboardInterrupt: terminated"), ["terminated"]),  # vLLM's, at SIGTERM
    ],
)
def test_ctrl_c_is_the_cause_only_of_what_follows_it(text, cures):
    assert [cure.name for cure in judged(text).cures] == cures


@pytest.mark.parametrize(
    "program",
    [
        "try:\n    stop()\nfinally:\n    assert False",
        "try:\n    stop()\nexcept BaseException as error:\n    raise OSError('not saved') from error",
        "def fit():\n    try:\n        stop()\n    finally:\n        {}['a']\nfit()",
        "child = multiprocessing.get_context('fork').Process(target=stop)\nchild.start()\nchild.join()\nassert False",
    ],
)
def test_what_fails_on_the_way_out_does_not_hide_a_real_ctrl_c(program):
    start = "import multiprocessing\ndef stop():\n    raise KeyboardInterrupt\n"
    log = subprocess.run([sys.executable, "-c", start + program], capture_output=True, text=True).stderr
    diagnosis = judged(log)
    assert (diagnosis.exception, [cure.name for cure in diagnosis.cures]) == ("KeyboardInterrupt", ["interrupted"])
