"""What the flight recorder costs: `gpudoctor run -- python tests/benchmarks/recorder_cost.py [TURNS]`.

Separate processes differ by up to 10%, so the modes take turns in one, in random order. A second "off" is the control.
"""

import ctypes
import os
import random
import sys
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from workloads import step_ms, warmed_up

MODES = {"off": 0, "control": 0, "on": 1}


def host_share(step):
    """The part of a step that the host takes to queue it. Near 1, the step is bound by launches on this machine."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return (queued - started) / (time.perf_counter() - started)


def compare(name, step, steps, turns, is_on):
    times = {mode: [] for mode in MODES}
    for _ in range(turns):
        for mode in random.sample(list(MODES), len(MODES)):
            is_on.value = MODES[mode]
            step()  # untimed: a job keeps one mode, and never pays for the caches that a switch leaves cold
            times[mode].append(step_ms(step, steps))
    is_on.value = 1
    print(
        f"{name}: {median(times['off']):.3f} ms, n={turns}; "
        f"the host's share is {median(host_share(step) for _ in range(15)):.2f}",
        *(f"  {mode}: {against(times[mode], times['off'])}" for mode in ("on", "control")),
        sep="\n",
        flush=True,
    )


def against(times, plain):
    """The median ratio, with its 95% interval from the ranks. Only the total counts rare costs, such as a held wait."""
    ratios = sorted(a / b for a, b in zip(times, plain, strict=True))
    low = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return (
        f"{median(ratios):.4f} times ({ratios[low]:.4f} to {ratios[-1 - low]:.4f}), "
        f"and {sum(times) / sum(plain):.4f} in total"
    )


def llama():
    """One token through a small Llama, whose Python stacks are deep."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=1000)).cuda().bfloat16()
    token = torch.zeros(1, 1, dtype=torch.long, device="cuda")
    return torch.no_grad()(lambda: model(token))


def million_launches():
    def footprint():
        files = Path(os.environ["GPUDOCTOR_RECORDER_DIR"]).iterdir()
        memory, disk = psutil.Process().memory_info().rss, sum(each.stat().st_size for each in files)
        return f"{memory / 2**20:.1f} MiB of memory, {disk / 2**20:.2f} MiB on disk"

    one = torch.zeros(8, device="cuda")
    step_ms(lambda: one.add_(1), 100_000)
    before = footprint()
    step_ms(lambda: one.add_(1), 1_000_000)
    print(f"before a million launches {before}; after them {footprint()}")


if __name__ == "__main__":
    random.seed(0)
    turns = int(sys.argv[1]) if sys.argv[1:] else 200
    switch = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "gpudoctor_recorder_on")
    compare("training step", warmed_up("train"), 2, turns, switch)
    compare("launch-bound step", warmed_up("generate"), 4, 3 * turns, switch)
    compare("launch-bound Llama step", llama(), 2, 3 * turns, switch)
    million_launches()
