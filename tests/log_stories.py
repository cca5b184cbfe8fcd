"""The parts that tests put a log together from, and its diagnosis."""

import textwrap

from log_samples import read

from gpudoctor.diagnose.judge import diagnose
from gpudoctor.evidence.run import Attempt

EXIT = "srun: error: n1: task 0: Exited with exit code 1\n"
TORCHRUN = (
    "E0301 10:00:00.000000 1 api.py:874] failed (exitcode: 1) local_rank: 0 (pid: 9) of binary: python\n"
    'Traceback (most recent call last):\n  File "torchrun", line 8, in <module>\nerrors.ChildFailedError:\n'
)
NO_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
WATCHDOG = "[E ProcessGroupNCCL.cpp:828] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)\n"
PANIC = "thread 'loader' panicked at src/read.rs:7:9:\n"
STEPS = "".join(f"step {number} loss 2.0\n" for number in range(60))
CHATTER = "[2026-01-04 19:45:10] INFO reading the next shard\n" * 60
DONE = "Training complete\n"


def raised(error, function="<module>"):
    return f'Traceback (most recent call last):\n  File "train.py", line 3, in {function}\n{error}\n'


def in_thread(error):
    return "Exception in thread Thread-3:\n" + raised(error, "_bootstrap_inner")


def of_rank(rank, text):
    return textwrap.indent(text, f"[rank{rank}]: ")


def judged(text):
    return diagnose(Attempt(log=read(text)))
