"""Timed GPU work. For each line `train|generate STEPS` on standard input, it prints the milliseconds of a step."""

import functools
import sys
import time

import torch
from torch import nn


def transformer(width, heads):
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, dropout=0.0, device="cuda")
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).bfloat16()


def train():
    """Bound by the GPU: six layers of width 1024 on 8 x 1024 tokens."""
    model = transformer(1024, 16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    batch = torch.randn(8, 1024, 1024, device="cuda", dtype=torch.bfloat16)

    def step():
        model(batch).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def generate():
    """Bound by launches: one token through six narrow layers, each operation a kernel of its own."""
    model = transformer(512, 8)  # left in training mode, which keeps torch from fusing the layer
    token = torch.randn(1, 1, 512, device="cuda", dtype=torch.bfloat16)
    return torch.no_grad()(lambda: model(token).argmax())


@functools.cache
def warmed_up(name):
    step = {"train": train, "generate": generate}[name]()
    for _ in range(3):
        step()
    return step


def step_ms(step, steps):
    """Timed together, so that launches overlap the GPU's work as they do in a real loop."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps * 1e3


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, steps in map(str.split, sys.stdin):
        print(step_ms(warmed_up(name), int(steps)), flush=True)
