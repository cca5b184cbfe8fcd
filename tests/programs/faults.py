"""Small GPU programs with one known behaviour each: `python faults.py NAME`."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
import triton.language as tl

SPIN_NS = 20 * 10**9


@triton.jit
def put_one(target, index):
    tl.store(target + index, 1.0)


@triton.jit
def get_one(source, result, index):
    tl.store(result, tl.load(source + index))


@triton.jit
def double_all(values, TILE: tl.constexpr):
    places = values + tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(places, 2 * tl.load(places))


@triton.jit
def first_of_rows(table, result, stride):
    row = tl.program_id(0)
    tl.store(result + row, tl.load(table + row * stride))


@triton.jit
def wait_for_flag(flag, limit_ns):
    deadline = tl.extra.cuda.globaltimer() + limit_ns
    while (tl.load(flag, volatile=True) == 0) & (tl.extra.cuda.globaltimer() < deadline):
        pass


@triton.jit
def give_up(result):
    tl.store(result, tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1))


def floats(count=1024):
    return torch.zeros(count, device="cuda")


def write_at(index):
    target, neighbour = floats(), floats()
    put_one[(1,)](target, index)
    print(neighbour.mean().item())


def ok():
    write_at(0)


def over():
    write_at(1024)


def under():
    write_at(-1)


def wild():
    write_at(2**40)


def read_over():
    source, result = floats(), floats()
    get_one[(1,)](source, result, 1024)
    print(result.sum().item())


def odd_size():
    """One past a tensor whose size is no multiple of 16 bytes."""
    target = floats(1001)
    put_one[(1,)](target, 1001)
    print(target.sum().item())


def tile():
    values = floats(1000)
    double_all[(4,)](values, TILE=256)
    print(values.sum().item())


def wrapped():
    table = torch.empty(5, 2**29, dtype=torch.float16, device="cuda")
    result = torch.empty(5, dtype=torch.float16, device="cuda")
    first_of_rows[(5,)](table, result, table.stride(0))
    print(result.sum().item())


def freed():
    source, result = floats(2**23), floats()
    graph = torch.cuda.CUDAGraph()
    get_one[(1,)](source, result, 5)
    with torch.cuda.graph(graph):
        get_one[(1,)](source, result, 5)
    del source
    torch.cuda.empty_cache()
    graph.replay()
    print(result.sum().item())


def freed_and_cached():
    """The memory stays in the allocator's cache, so nothing can fault."""
    source, result = floats(), floats()
    address, dangling = source.data_ptr(), triton.reinterpret(result, tl.float32)
    dangling.data_ptr = lambda: address
    del source
    get_one[(1,)](dangling, result, 5)
    print(result.sum().item())


def misaligned():
    values = floats(1028)
    skewed = triton.reinterpret(values.view(torch.uint8)[1:], tl.float32)
    get_one[(1,)](skewed, floats(), 2)
    print(values.sum().item())


def in_graph():
    source, result = floats(), floats()
    graph = torch.cuda.CUDAGraph()
    get_one[(1,)](source, result, 2)
    with torch.cuda.graph(graph):
        get_one[(1,)](source, result, 1025)
    graph.replay()
    print(result.sum().item())


def unseen():
    put_one[(1,)](floats(), 2**40)


def unseen_hard_exit():
    unseen()
    os._exit(0)


def swallowed():
    try:
        wild()
    except RuntimeError:
        print("carrying on")


def in_grandchild():
    subprocess.run(["sh", "-c", '"$@" 2>/dev/null; true', "sh", sys.executable, __file__, "swallowed"])


def bad_index():
    table = torch.nn.Embedding(10, 4).cuda()
    print(table(torch.tensor([10], device="cuda")).sum().item())


def trap():
    result = torch.zeros(4, dtype=torch.int32, device="cuda")
    give_up[(1,)](result)
    time.sleep(0.2)
    print(result.sum().item())


def start_spinning():
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    wait_for_flag[(8,)](flag, SPIN_NS)
    return flag


def spin():
    start_spinning().item()


def spin_in_a_loop():
    flag, done = start_spinning(), torch.cuda.Event()
    done.record()
    while not done.query():
        time.sleep(0.01)
    return flag


def spin_in_a_thread():
    with ThreadPoolExecutor() as pool:
        pool.submit(spin).result()


def busy():
    square = torch.randn(16384, 16384, device="cuda", dtype=torch.bfloat16)
    for _ in range(500):
        square @ square
    torch.cuda.synchronize()


def silent():
    values, deadline = floats(), time.monotonic() + 6
    while time.monotonic() < deadline:
        sum(range(1000))
    values.sum().item()


def too_large():
    torch.empty(2**40, device="cuda")


def race():
    """The consumer does not wait for the producer, so it reads an index that is not ready."""
    source = floats()
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    index = torch.full((1,), 2**40, device="cuda")
    wait_for_flag[(1,)](flag, 1000)  # loading a kernel would wait for the GPU, so each runs once first
    source[torch.zeros_like(index).zero_()]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        wait_for_flag[(1,)](flag, 2 * 10**8)
        index.zero_()
    print(source[index].item())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
