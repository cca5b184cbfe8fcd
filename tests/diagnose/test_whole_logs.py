"""What a whole log holds and an excerpt leaves out: the job script's own errors, hours of work, and its end."""

import io
import logging
import subprocess
import sys
import textwrap

import pytest
from log_samples import ILLEGAL_ACCESS, read
from rich.console import Console
from rich.logging import RichHandler

from gpudoctor.diagnose.judge import diagnose
from gpudoctor.evidence.run import Attempt

CONDA = "CondaError: Run 'conda init' before 'conda activate'\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T23:31:45 DUE TO TIME LIMIT ***\n"
EXIT = "srun: error: n1: task 0: Exited with exit code 1\n"
TORCHRUN = (
    "E0301 10:00:00.000000 1 api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 9) of binary: python\n"
    'Traceback (most recent call last):\n  File "torchrun", line 8, in <module>\nerrors.ChildFailedError:\n'
)
NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ACCEPTED = (
    "Installed CUDA version 12.2 does not match the version torch was compiled with 12.8 but since the APIs are "
    "compatible, accepting this combination\n"
)
NO_LIBRARY = "libnvinfer.so.7: cannot open shared object file: No such file or directory\n"
NO_COMMAND = "/var/spool/slurmd/job7/slurm_script: line 5: module: command not found\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
WATCHDOG = "[E ProcessGroupNCCL.cpp:828] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)\n"
DEAD_WORKER = "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
ANSWER = 'INFO:     127.0.0.1:59064 - "POST /v1/completions HTTP/1.1" {}\n'
PANIC = "thread 'loader' panicked at src/read.rs:7:9:\n"
STEPS = "".join(f"step {number} loss 2.0\n" for number in range(60))
BAR = "".join(f"\r {number}%|#  | {number}/100 [47:59<26:30, 229.96s/it]" for number in range(60)) + "\n"
CHATTER = "[2026-01-04 19:45:10] INFO reading the next shard\n" * 60
HYDRA_EXITS = "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
DONE = "Training complete\n"
TIMED_OUT = WATCHDOG.replace("SeqNum=1", "SeqNum=1, OpType=BROADCAST")
ABSURD = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
ABORT = "terminate called without an active exception\n"
LOST_WORKER = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Aborted."
IGNORED = "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__ at 0x7f1b52c0e430>\n"
BUILD = "RuntimeError: Error building extension 'a': [1/2] nvcc -c a.cu\nFAILED: a.o\nnvcc -c a.cu\n"
SPAWN = "Exception: \n\n-- Process 0 terminated with the following error:"
LINK = "NVRM: Xid (PCI:0000:4c:00): 74, pid=3, NVLink: fatal error detected on link 8\n"
FIRMWARE = "NVRM: Xid (PCI:0000:0e:00): 119, pid=4, Timeout after 45s of waiting for RPC response from GPU1 GSP!\n"
NO_HANDLE = "Unable to determine the device handle for GPU0000:04:00.0: Unknown Error\n"
OFF_THE_BUS = "NVRM: Xid (PCI:0000:04:00): 79, pid=5, GPU has fallen off the bus.\n"
PEER_ACCESS = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
DEEPEP = "DeepEP dispatch NVL receiver timeout, channel: 8, RDMA: 1, nvl: 5, src RDMA: 1, src nvl: 1\n"
TRAP = "RuntimeError: CUDA error: unspecified launch failure"
SIGQUIT = "[2025-02-06 12:40:17] Received sigquit from a child process. It usually means the child failed.\n"
WORKER_STOPPED = "ERROR 07-11 14:21:39 utils.py:120] Worker VllmWorkerProcess pid 8 died, exit code: -15\n"


def raised(error, function="<module>"):
    return f'Traceback (most recent call last):\n  File "train.py", line 3, in {function}\n{error}\n'


def in_thread(error):
    return "Exception in thread Thread-3:\n" + raised(error, "_bootstrap_inner")


def of_rank(rank, text):
    return textwrap.indent(text, f"[rank{rank}]: ")


def judged(text):
    return diagnose(Attempt(log=read(text)))


@pytest.mark.parametrize(
    "text",
    [
        *(CONDA + work for work in (STEPS, BAR, CHATTER)),
        *(in_thread("EOFError") + work for work in (STEPS, BAR)),
        raised("KeyError: 'a'") + STEPS + "Training complete\n",
        raised("KeyError: 'a'", "fetch") + BAR,
        NO_LIBRARY + BAR,
        ABORT + STEPS,
        STEPS + DONE + in_thread("EOFError"),
        STEPS + DONE + ABORT + IGNORED + raised(LOST_WORKER, "__del__"),
        ABORT + IGNORED + raised(LOST_WORKER, "__del__").replace("line 3", "line -1") + STEPS,
        ABORT + IGNORED + raised(LOST_WORKER, "__del__") + STEPS + ABORT + STEPS,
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


@pytest.mark.parametrize("prefix", ["(pid=) W0718 19:14:23 3 a.cc:8] ", "2026-07-30 10:02:28 | ERROR | stderr | "])
def test_a_wrappers_prefix_neither_makes_nor_hides_a_failure(prefix):
    assert judged(prefix + "Started the server\n" + prefix + "Warning: unable to dump it\n").outcome == "ok"
    assert judged(prefix + ILLEGAL_ACCESS).message == ILLEGAL_ACCESS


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
    "a timeout, its rank's shortage": (TIMED_OUT + of_rank(1, raised(NO_MEMORY)), "hang", "Watchdog"),
    "a timeout, another rank's shortage": (TIMED_OUT + of_rank(0, raised(NO_MEMORY)), "out-of-memory", "2.00 GiB"),
    "a shortage, its rank's timeout": (of_rank(1, raised(NO_MEMORY)) + TIMED_OUT, "out-of-memory", "2.00 GiB"),
    "a timeout, an absurd size": (TIMED_OUT + raised(ABSURD), "hang", "Watchdog"),
    "an absurd size alone": (raised(ABSURD), "out-of-memory", "1EB"),
    "a worker's abort that is raised": (ABORT + raised(LOST_WORKER) + STEPS, "crash", "Aborted"),
    "an abort, and other ranks' work": (of_rank(1, ABORT) + of_rank(0, STEPS), "crash", "terminate"),
    "a worker's abort, work, the job's own": (ABORT + STEPS + ABORT, "crash", "terminate"),
    "an ignored one, and no progress": (ABORT + IGNORED + raised(LOST_WORKER, "__del__"), "crash", "terminate"),
    "an ignored one, work, a crash": (
        ABORT + IGNORED + raised(LOST_WORKER, "__del__") + STEPS + "Segmentation fault (core dumped)\n",
        "crash",
        "Segmentation",
    ),
    "another rank's crash beside an ignored one": (
        "[rank1]: Segmentation fault\n" + of_rank(0, IGNORED + raised(LOST_WORKER, "__del__") + STEPS),
        "crash",
        "Segmentation",
    ),
    "a build's first error": (raised(BUILD + "a.cu(2): error: no b\na.cu(3): error: no c"), "error", "no b"),
    "a build's known error": (raised(BUILD + "nvcc fatal   : Unsupported gpu architecture"), "environment", "gpu arch"),
    "spawn's bare exception": (raised(SPAWN) + raised("KeyError: 'a'", "fit"), "error", "KeyError"),
    "a link, a firmware timeout": (LINK + FIRMWARE, "hardware", "link 8"),
    "a firmware timeout, a link": (FIRMWARE + LINK, "hardware", "GSP"),
    "nvidia-smi, a link, the lost GPU": (NO_HANDLE + LINK + OFF_THE_BUS, "hardware", "off the bus"),
    "nvidia-smi, and a neighbour's link": (NO_HANDLE + LINK, "hardware", "device handle"),
    "a host's assertion after a label": ("Error: [worker 3] Assertion `n > 0` failed.\n", "error", "n > 0"),
    "a lost peer's memory, the launcher's error": (
        of_rank(5, raised(PEER_ACCESS)) + raised("RuntimeError: the ranks failed"),
        "context-corruption",
        "peer GPU memory",
    ),
    "DeepEP's timeout, its trap": (DEEPEP + raised(TRAP), "hang", "receiver timeout"),
    "a fault, DeepEP's timeout": (raised(TRAP) + DEEPEP, "context-corruption", "launch failure"),
    "SGLang kills itself": (SIGQUIT + "Killed\n", "error", "sigquit"),
    "SGLang is killed": ("Killed\n" + SIGQUIT, "crash", "Killed"),
    "a worker stopped in mid-run": ("Processed prompts:  40%|#  | 4/10\n" + WORKER_STOPPED, "error", "-15"),
    "a thread loses its peer in mid-run": (DONE + STEPS + in_thread("EOFError"), "error", "EOFError"),
    "the same at the end, and an exit": (STEPS + DONE + in_thread("EOFError") + EXIT, "error", "EOFError"),
    "a thread cannot save at the end": (STEPS + DONE + in_thread("OSError: not saved"), "error", "not saved"),
    "a fault met while TensorRT cleans up": (
        "[E] 1: Error Code 1: Myelin (Error 700 destroying stream '0x31'.)\n" * 2,
        "illegal-access",
        "700",
    ),
    "an old error, and a fatal one": (
        "ERROR: CUDA is not available\nINFO Reading\nFATAL: the config has no key 'lr', exiting\n",
        "error",
        "no key",
    ),
    "an old error, a refusal with its reason": (
        "error: not enough memory for the model's table\nerror: unable to load model: bad magic\n",
        "error",
        "bad magic",
    ),
    "another thing's error, a bare refusal": (
        "error: not enough memory for the table\nerror: unable to load model\n",
        "error",
        "load model",
    ),
    "a cancelled enqueue ends the job": (raised("CancelledError: Enqueue operation was cancelled"), "error", "Enqueue"),
    "no way round": ("ERROR: no GPU was found, and nothing will run without one\n", "environment", "no GPU"),
    "no way round a shortage": (raised(NO_MEMORY) + "No job will proceed without more\n", "out-of-memory", "memory"),
    "a later record's wrapped line": (
        raised("ValueError: shapes") + "INFO     A hint for those with\n" + " " * 29 + "insufficient memory\n",
        "error",
        "shapes",
    ),
    "a killed worker, and nothing more": (
        STEPS + IGNORED + raised(LOST_WORKER.replace("Aborted", "Killed"), "__del__"),
        "crash",
        "Killed",
    ),
    "an abort, and the others' last step": (STEPS + ABORT + "step 60 loss 2.0\n" * 7, "crash", "terminate"),
    "an abort, steps, an exit": (ABORT + STEPS + EXIT, "crash", "terminate"),
    "a traceback, buffered output, no results": (
        raised("KeyError: 'a'") + STEPS + "No results saved\n",
        "error",
        "Key",
    ),
    "a checkpoint, and a thread loses its peer": (STEPS + "Saved model\n" + in_thread("EOFError"), "error", "EOFError"),
    "each caller gives up": (
        "load: error loading model: unknown architecture 'a'\ninit: failed to load model\n"
        "main: error: unable to load model\n",
        "error",
        "unknown architecture",
    ),
}


@pytest.mark.parametrize(("text", "outcome", "words"), STORIES.values(), ids=STORIES)
def test_the_line_that_ended_the_job_is_shown(text, outcome, words):
    diagnosis = judged(text)
    assert diagnosis.outcome == outcome and words in diagnosis.message


@pytest.mark.parametrize("work", ["step 1 loss 2.0\nstep 2 loss 1.9\n", CHATTER], ids=["progress", "chatter"])
@pytest.mark.parametrize("end", ["", EXIT])
@pytest.mark.parametrize("last", ["Error: config: invalid type\n", raised("TypeError: invalid type")])
def test_an_old_error_gives_way_to_the_last_runs_and_is_noted(work, last, end):
    diagnosis = judged(PANIC + work + last + end)
    assert diagnosis.outcome == "error" and "invalid type" in diagnosis.message
    assert any("panicked" in note for note in diagnosis.notes)


def test_a_real_programs_buffered_output_does_not_excuse_its_traceback(tmp_path):
    (tmp_path / "fit.py").write_text("for step in range(5): print('step', step)\nprint('Training complete')\n{}['a']")
    script = ["sh", "-c", '"$0" -E -m fit 2>&1; echo Done', sys.executable]
    log = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True).stdout
    assert log.index("KeyError") < log.index("step 4")
    diagnosis = judged(log)
    assert diagnosis.exception == "KeyError" and "buffered" in diagnosis.notes[0]


LOADER = """import os, torch
from torch.utils.data._utils import worker
def abort_at_the_end(*args, loop=worker._worker_loop):
    loop(*args)
    os.write(2, b"terminate called without an active exception\\n")
    os.abort()
worker._worker_loop = abort_at_the_end
for epoch in range(2):
    next(iter(torch.utils.data.DataLoader(range(99), num_workers=2, multiprocessing_context="fork")))
    for step in range(3):
        print("step", step, flush=True)
"""


@pytest.mark.slow
def test_a_real_loaders_worker_may_crash_as_it_is_shut_down(tmp_path):
    script = ["sh", "-c", 'ulimit -c 0; "$0" -c "$1" 2>&1', sys.executable, LOADER]
    log = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    diagnosis = judged(log)
    assert diagnosis.outcome == "ok" and ABORT.strip() in diagnosis.notes[0]


@pytest.mark.parametrize("label", ["node7: ", "trainer/0 ", "i.pretrain/12 [default2]:"])
def test_a_launchers_label_hides_neither_the_rank_nor_its_error(label):
    text = of_rank(2, raised("KeyError: 'a'")) + "[rank0]: RuntimeError: Connection closed by peer [192.0.2.1]\n"
    diagnosis = judged(textwrap.indent(text, label))
    assert (diagnosis.rank, diagnosis.message) == (2, "KeyError: 'a'")


def test_a_fault_after_deepeps_timeout_is_not_shown_as_certain():
    diagnosis = judged(DEEPEP + raised(ILLEGAL_ACCESS))
    assert diagnosis.outcome == "illegal-access" and "Line 1 shows a timeout in DeepEP" in diagnosis.notes[0]


@pytest.mark.parametrize("width", range(70, 130, 7))
def test_a_message_is_read_wherever_richs_log_handler_breaks_it(width):
    console = Console(file=io.StringIO(), width=width)
    handler = RichHandler(console=console, show_path=False, rich_tracebacks=True)
    try:
        raise RuntimeError("A status came back from a node. " * 6 + "Failed to allocate memory for requested buffer")
    except RuntimeError:
        handler.emit(logging.makeLogRecord({"levelname": "ERROR", "msg": "No answer", "exc_info": sys.exc_info()}))
    assert judged(console.file.getvalue()).outcome == "out-of-memory"


def test_a_skipped_tactics_reason_is_not_said_to_be_followed_by_progress():
    diagnosis = judged(
        "[E] Error[1]: Error Code 1: Cuda Runtime (out of memory)\n[E] Error[9]: Skipping tactic 0x0\n"
        "[E] Error[10]: Error Code 10: Internal Error (Could not find any implementation for node a.)\n"
    )
    assert (diagnosis.outcome, diagnosis.notes) == ("out-of-memory", ())


@pytest.mark.parametrize(
    "prefix",
    [
        "[2026-02-26 21:49:41,118][jax._src.xla_bridge][{}] - ",
        "[2026-02-26 21:49:41,118][Second pass][{}] - ",
        "Fri, 12 May 2026 20:16:30  {} backend: ",
    ],
)
def test_a_level_counts_behind_any_prefix(prefix):
    text = prefix + "Unable to initialize backend 'tpu'\n"
    assert [judged(text.format(level)).outcome for level in ("INFO", "WARNING", "ERROR")] == ["ok", "ok", "error"]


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


FAILING = """import sys
def load():
    try:
        {}["path"]
    except KeyError:
        raise OSError("no data")
def fit():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
def tune():
    {}["lr"]
def save():
    {}["folder"]
print("Loading config")
globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("start", [["train.py"], ["-u", "train.py"], ["-m", "train"]])
@pytest.mark.parametrize(
    ("stages", "victims", "separate"),
    [
        (["fit", "tune"], [], ["KeyError: 'lr'"]),
        (["tune", "save"], [], ["KeyError: 'folder'"]),
        (["load", "tune"], ["OSError: no data"], ["KeyError: 'lr'"]),
        (["fit", "load"], [], ["KeyError: 'path'", "OSError: no data"]),
        (["load"], ["OSError: no data"], []),
        (["tune", "tune"], [], []),
    ],
)
def test_a_later_runs_error_is_no_victim(tmp_path, start, stages, victims, separate):
    (tmp_path / "train.py").write_text(FAILING)
    with open(tmp_path / "train.log", "a") as log:
        for stage in stages:
            subprocess.run([sys.executable, *start, stage], cwd=tmp_path, stdout=log, stderr=log)
    diagnosis = judged((tmp_path / "train.log").read_text())
    assert [victim.text for victim in diagnosis.victims] == victims
    assert [note.partition("this one: ")[2] for note in diagnosis.notes] == separate


@pytest.mark.parametrize(
    "text",
    [
        raised("KeyError: 'a'") + DURING + raised("OSError: not saved"),
        raised("KeyError: 'a'") + raised("RuntimeError: a worker failed").replace("train.py", "launch.py"),
        of_rank(0, raised("KeyError: 'a'")) + of_rank(1, raised("RuntimeError: Connection closed by peer [10.0.0.1]")),
        of_rank(0, raised(ILLEGAL_ACCESS)) + of_rank(1, raised(ILLEGAL_ACCESS).replace("line 3", "line 9")),
    ],
)
def test_an_error_that_is_tied_to_the_cause_is_its_victim(text):
    diagnosis = judged(text)
    assert (len(diagnosis.victims), diagnosis.notes) == (1, ())


def test_the_ranks_that_an_odd_one_doomed_are_all_its_victims():
    others = "".join(of_rank(rank, raised("RuntimeError: the broadcast failed")) for rank in (0, 1, 2, 4, 5))
    diagnosis = judged(of_rank(3, raised("ValueError: nan")) + others)
    assert (diagnosis.rank, [victim.rank for victim in diagnosis.victims], diagnosis.notes) == (3, [0, 1, 2, 4, 5], ())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (of_rank(0, raised("KeyError: 'a'")) + TORCHRUN + of_rank(1, raised("OSError: b")) + TORCHRUN, "OSError: b"),
        (of_rank(0, raised("KeyError: 'a'")) + of_rank(0, raised("OSError: b")), "OSError: b"),
        (raised("KeyError: 'a'") + raised("KeyboardInterrupt"), "KeyboardInterrupt"),
    ],
)
def test_what_comes_after_a_runs_end_is_a_note(text, error):
    diagnosis = judged(text)
    assert error not in [victim.text for victim in diagnosis.victims]
    assert [note.partition("this one: ")[2] for note in diagnosis.notes] == [error]


def test_the_later_errors_that_are_not_quoted_are_counted():
    notes = judged("".join(raised(f"{name}Error: a") for name in ("Key", "OS", "Type", "Value", "Name", "Index"))).notes
    assert len(notes) == 4 and notes[-1] == "The same holds for 2 more, from line 6."
