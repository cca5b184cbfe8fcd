"""A data loader's worker that crashes as it is shut down, told from a crash that ends the job."""

import subprocess
import sys

import pytest
from log_stories import DONE, EXIT, STEPS, judged, of_rank, raised

ABORT = "terminate called without an active exception\n"
LOST_WORKER = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Aborted."
IGNORED = "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__ at 0x7f1b52c0e430>\n"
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


@pytest.mark.parametrize(
    "text",
    [
        ABORT + STEPS,
        STEPS + DONE + ABORT + IGNORED + raised(LOST_WORKER, "__del__"),
        ABORT + IGNORED + raised(LOST_WORKER, "__del__").replace("line 3", "line -1") + STEPS,
        ABORT + IGNORED + raised(LOST_WORKER, "__del__") + STEPS + ABORT + STEPS,
    ],
)
def test_a_crash_that_the_job_outlives_is_only_noted(text):
    diagnosis = judged(text)
    assert diagnosis.outcome == "ok"
    assert any("survived" in note for note in diagnosis.notes)


STORIES = {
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
    "a killed worker, and nothing more": (
        STEPS + IGNORED + raised(LOST_WORKER.replace("Aborted", "Killed"), "__del__"),
        "crash",
        "Killed",
    ),
    "an abort, and the others' last step": (STEPS + ABORT + "step 60 loss 2.0\n" * 7, "crash", "terminate"),
    "an abort, steps, an exit": (ABORT + STEPS + EXIT, "crash", "terminate"),
}


@pytest.mark.parametrize(("text", "outcome", "words"), STORIES.values(), ids=STORIES)
def test_the_line_that_ended_the_job_is_shown(text, outcome, words):
    diagnosis = judged(text)
    assert diagnosis.outcome == outcome and words in diagnosis.message


@pytest.mark.slow
def test_a_real_loaders_worker_may_crash_as_it_is_shut_down(tmp_path):
    script = ["sh", "-c", 'ulimit -c 0; "$0" -c "$1" 2>&1', sys.executable, LOADER]
    log = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    diagnosis = judged(log)
    assert diagnosis.outcome == "ok" and ABORT.strip() in diagnosis.notes[0]
