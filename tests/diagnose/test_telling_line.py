"""Of the errors of several ranks, GPUs and tools, and behind their prefixes, the line that tells the cause."""

import io
import logging
import sys
import textwrap

import pytest
from log_samples import ILLEGAL_ACCESS
from log_stories import (
    NO_MEMORY,
    WATCHDOG,
    judged,
    of_rank,
    raised,
)
from rich.console import Console
from rich.logging import RichHandler

TIMED_OUT = WATCHDOG.replace("SeqNum=1", "SeqNum=1, OpType=BROADCAST")
ABSURD = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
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


STORIES = {
    "a timeout, its rank's shortage": (TIMED_OUT + of_rank(1, raised(NO_MEMORY)), "hang", "Watchdog"),
    "a timeout, another rank's shortage": (TIMED_OUT + of_rank(0, raised(NO_MEMORY)), "out-of-memory", "2.00 GiB"),
    "a shortage, its rank's timeout": (of_rank(1, raised(NO_MEMORY)) + TIMED_OUT, "out-of-memory", "2.00 GiB"),
    "a timeout, an absurd size": (TIMED_OUT + raised(ABSURD), "hang", "Watchdog"),
    "an absurd size alone": (raised(ABSURD), "out-of-memory", "1EB"),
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


@pytest.mark.parametrize("prefix", ["(pid=) W0718 19:14:23 3 a.cc:8] ", "2026-07-30 10:02:28 | ERROR | stderr | "])
def test_a_wrappers_prefix_neither_makes_nor_hides_a_failure(prefix):
    assert judged(prefix + "Started the server\n" + prefix + "Warning: unable to dump it\n").outcome == "ok"
    assert judged(prefix + ILLEGAL_ACCESS).message == ILLEGAL_ACCESS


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
