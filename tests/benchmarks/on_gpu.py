"""gpudoctor beside its peers, in one run: `python tests/benchmarks/on_gpu.py [--repeats N] [SECTION...]`.

It needs the GPU to itself. Peers take turns, and each figure is the median of the repeats, with their range.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

PYTHON = [sys.executable]
DOCTOR = [*PYTHON, "-m", "gpudoctor"]
WORKLOADS = [*PYTHON, str(Path(__file__).with_name("workloads.py"))]
CONTEXT = [
    *PYTHON,
    "-c",
    "import ctypes; driver = ctypes.CDLL('libcuda.so.1'); context = ctypes.c_void_p()\n"
    "assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))",
]
PROGRAMS = Path(__file__).parent.parent / "programs"
FAULTS = [*PYTHON, str(PROGRAMS / "faults.py")]
FULL_GPU_FAULT = [*PYTHON, str(PROGRAMS / "live" / "18-graph-replay-freed-input.py")]
READ_NAME = (
    "import pathlib, sys; from gpudoctor.evidence.coredump.reader import read_dump\n"
    "print(read_dump(pathlib.Path(sys.argv[1])).kernel.name)"
)
MEMCHECK = ["compute-sanitizer"]
UNCACHED_SANITIZER = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer"]
TUNED_MEMCHECK = [*UNCACHED_SANITIZER, "--padding", "4096"]
WHEN_TOLD = (
    "import runpy, sys, transformers.models.llama.modeling_llama; print(flush=True); input()\n"
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
GUARD = [*DOCTOR, "run", "--guard", "--"]
GUARDED = [*DOCTOR, "run", "--guard=both", "--"]
CELL_LIMIT_S = 20
# Each seeded bug in faults.py, and the kernel that has it.
BUGS = {
    "over": "put_one",
    "read_over": "get_one",
    "odd_size": "put_one",
    "tile": "double_all",
    "under": "put_one",
    "wild": "put_one",
    "wrapped": "first_of_rows",
    "freed": "get_one",
    "freed_and_cached": "get_one",
    "misaligned": "get_one",
    "in_graph": "get_one",
    "unseen": "put_one",
}


def timed(command, typed="", limit_s=None):
    started, pipes = time.perf_counter(), dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = psutil.Popen(command, text=True, errors="replace", **pipes)
    try:
        said, was_cut_off = process.communicate(typed, limit_s), False
    except subprocess.TimeoutExpired:
        signal_family(process, signal.SIGKILL)
        said, was_cut_off = process.communicate(), True
    done = subprocess.CompletedProcess(command, process.returncode, *said)
    done.seconds, done.was_cut_off = time.perf_counter() - started, was_cut_off
    return done


def signal_family(root, number):
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def in_turns(commands, repeats, typed=""):
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            runs[name].append(timed(command, typed))
            assert runs[name][-1].returncode == 0, (
                command,
                runs[name][-1].stdout[-2000:],
                runs[name][-1].stderr[-2000:],
            )
    return runs


def seconds(runs):
    return [run.seconds for run in runs]


def show(work, ours, theirs, unit):
    ours_text, theirs_text = (
        f"{median(each):.3f} {unit} ({min(each):.3f} to {max(each):.3f})" for each in (ours, theirs)
    )
    print(f"{work}: {ours_text}, {theirs_text}, {median(ours) / median(theirs):.3f} times, n={len(ours)}", flush=True)


class Stepper:
    """The workloads in a process that lives through many turns. It and its supervisor are stopped between them."""

    def __init__(self, prefix):
        self.process = psutil.Popen([*prefix, *WORKLOADS], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step_ms(self, name, count):
        signal_family(self.process, signal.SIGCONT)
        print(name, count, file=self.process.stdin, flush=True)
        milliseconds = float(self.process.stdout.readline())
        signal_family(self.process, signal.SIGSTOP)
        return milliseconds

    def close(self):
        signal_family(self.process, signal.SIGCONT)
        said = self.process.communicate()[0]
        assert self.process.returncode == 0, said


def steps(repeats):
    """Short turns, since a host's speed drifts by more than is being measured. Each holds a poll by the supervisor."""
    ways = {"plain": [], "run": [*DOCTOR, "run", "--"], "guard": GUARD}
    with contextlib.ExitStack() as stack:
        steppers = {way: stack.enter_context(contextlib.closing(Stepper(prefix))) for way, prefix in ways.items()}
        for name, count in (("train", 35), ("generate", 250)):
            times = {way: [] for way in ways}
            for stepper in steppers.values():
                stepper.step_ms(name, 10)
            for order in itertools.islice(itertools.cycle(itertools.permutations(ways)), 4 * repeats):
                for way in order:
                    times[way].append(steppers[way].step_ms(name, count))
            for way in ("run", "guard"):
                show(f"a step of {name} under {way}, against plain", times[way], times["plain"], "ms")


def whole_command(repeats):
    """The time that torch takes to import varies by more than `run` adds, so a program without it is timed as well."""
    for work, command, rounds in (("20 training steps", WORKLOADS, repeats), ("a bare context", CONTEXT, 3 * repeats)):
        runs = in_turns({"plain": command, "run": [*DOCTOR, "run", "--", *command]}, rounds, "train 20")
        show(f"{work} under run, against plain", seconds(runs["run"]), seconds(runs["plain"]), "s")


def memcheck(repeats):
    """Two steps at a time, since memcheck is slow."""
    commands = {"guard": [*GUARD, *WORKLOADS], "memcheck": [*TUNED_MEMCHECK, *WORKLOADS]}
    runs = in_turns(commands, 1, "train 2\n" * repeats)
    guard, checked = ([*map(float, re.findall(r"^\d+\.\d+$", run.stdout, re.MULTILINE))] for [run] in runs.values())
    show("a step of train under guard, against tuned memcheck", guard, checked, "ms")


def recorder(repeats):
    done = timed(
        [
            *DOCTOR,
            "run",
            "--passthrough",
            "--",
            *PYTHON,
            str(Path(__file__).with_name("recorder_cost.py")),
            str(100 * repeats),
        ]
    )
    assert done.returncode == 0, done.stderr[-2000:]
    print(done.stdout, end="", flush=True)


def autopsy(repeats):
    """From the fault to a diagnosis with the exact address. The rerun is cut off once it has taken 20 times as long.

    Put compute-sanitizer 2025.4.1 or later on PATH: under 2025.3 the job's tensors fill the GPU before the fault.
    """
    job = [*PYTHON, str(PROGRAMS / "first_run.py"), "late"]
    timed([*DOCTOR, "run", "--", *job, "0"])  # a fresh machine has none of the tools in its page cache
    done = timed([*DOCTOR, "run", "--json", "--", *job, "20"])
    ours = time.time() - float(re.search(r"faulting at (\S+)", done.stderr)[1])
    [result] = json.loads(done.stdout)["results"]
    assert result["access"]["address"] and not result["access"]["inferred"], result["access"]
    steps = re.search(r"(\d+) steps", done.stderr)[1]
    print(f"{steps} steps, then a fault: {ours:.2f} s to the address", flush=True)
    rerun = timed([*MEMCHECK, *job, f"{steps} steps"], limit_s=20 * ours + 1)
    if "Invalid __global__" in rerun.stdout:
        ending = "found it"
    elif rerun.was_cut_off:
        ending = "was cut off"
    else:
        ending = f"ended with {(rerun.stdout[:600] + rerun.stderr[-600:])!r}"
    print(f"memcheck {ending} after {rerun.seconds:.0f} s", flush=True)


def bisect(repeats):
    """Once, since the serial search takes minutes."""
    search = [*DOCTOR, "bisect", "rope-offset", "--seqs", "256,257", "--json"]
    runs = in_turns({"forked": search, "serial": [*search, "--no-fork", "--jobs", "1"]}, 1)
    answers = [json.loads(run[0].stdout) for run in runs.values()]
    assert answers[0]["smallest"] == answers[1]["smallest"], answers
    work = f"bisect to {answers[0]['smallest']}, against serial ({answers[0]['trials']}, {answers[1]['trials']} trials)"
    show(work, seconds(runs["forked"]), seconds(runs["serial"]), "s")


def cases(repeats):
    """The times that tests/gpu does not judge, and what the cases give with no guard pages."""
    for run in in_turns({"all": [*DOCTOR, "run", "all", "--json"]}, repeats)["all"]:
        results = json.loads(run.stdout)["results"]
        hangs = {each["name"]: each["seconds"] for each in results if each["outcome"] == "hang"}
        print(f"run all: {len(results)} cases in {run.seconds:.0f} s; the seconds of each hang: {hangs}", flush=True)
    [run] = in_turns({"bisect": [*DOCTOR, "bisect", "--seqs", "--json"]}, 1)["bisect"]
    print(f"bisect --seqs: {json.loads(run.stdout)['smallest']} in {run.seconds:.0f} s", flush=True)
    unguarded = timed([*DOCTOR, "run", "thd-sink", "scan-overflow", "rope-offset", "--no-guard", "--json"])
    for each in json.loads(unguarded.stdout)["results"]:
        print(f"{each['name']} with --no-guard: {each['outcome']}", flush=True)


def dump(repeats):
    """One of a few blocks, and one of a full GPU."""
    for program, kernel in (([*FAULTS, "wrapped"], BUGS["wrapped"]), (FULL_GPU_FAULT, "vectorized_elementwise_kernel")):
        result = json.loads(timed([*DOCTOR, "run", "--json", "--", *program]).stdout)["results"][0]
        [core] = Path(result["run_dir"]).glob("*/dumps/*.core")
        commands = {
            "explain": [*DOCTOR, "explain", str(core)],
            "reader": [*PYTHON, "-c", READ_NAME, str(core)],
            "cuda-gdb": ["cuda-gdb", "-batch", "-ex", f"target cudacore {core}", "-ex", "info cuda kernels"],
        }
        runs = in_turns(commands, repeats)
        assert all(kernel in run[0].stdout for run in runs.values())
        work = f"the kernel's name from a {core.stat().st_size >> 20} MB dump, against cuda-gdb"
        show(work, seconds(runs["explain"]), seconds(runs["cuda-gdb"]), "s")
        show(
            "the same from the reader alone, with no instruction",
            seconds(runs["reader"]),
            seconds(runs["cuda-gdb"]),
            "s",
        )


def start_up(repeats):
    runs = in_turns({"help": [*DOCTOR, "--help"], "torch": [*PYTHON, "-c", "import torch"]}, repeats)
    show("--help, against import torch", seconds(runs["help"]), seconds(runs["torch"]), "s")


def env(repeats):
    runs = in_turns({"env": [*DOCTOR, "env"], "torch": [*PYTHON, "-m", "torch.utils.collect_env"]}, repeats)
    show("env, against collect_env", seconds(runs["env"]), seconds(runs["torch"]), "s")


def suite(repeats):
    source = (
        "import pytest, torch\n\n@pytest.mark.parametrize('n', range(1, 201))\ndef test_sum(n):\n"
        "    assert torch.ones(n, device='cuda').sum().item() == n\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_healthy.py").write_text(source)
        plain = [*PYTHON, "-m", "pytest", "-q", folder]
        runs = in_turns({"plain": plain, "plugin": [*plain, "--gpudoctor"]}, repeats)
    show("200 healthy tests with --gpudoctor, against plain", seconds(runs["plugin"]), seconds(runs["plain"]), "s")
    sessions = [float(re.search(r"passed.* in ([\d.]+)s", run.stdout)[1]) for run in runs["plain"]]
    show("plain pytest's session, against its whole command", sessions, seconds(runs["plain"]), "s")


def detection(repeats):
    ways = {
        "plain": [],
        "blocking": ["env", "CUDA_LAUNCH_BLOCKING=1"],
        "memcheck": MEMCHECK,
        "tuned memcheck": TUNED_MEMCHECK,
        "--guard=both": GUARDED,
    }
    detection_table({bug: ([*FAULTS, bug], kernel) for bug, kernel in BUGS.items()}, ways)


def silent(repeats):
    """The cases that raise no error in a plain run. tests/gpu/test_deep.py has what --deep makes of them."""
    ways = {
        "tuned memcheck": TUNED_MEMCHECK,
        "initcheck": [*UNCACHED_SANITIZER, "--tool", "initcheck"],
        "racecheck": ["compute-sanitizer", "--tool", "racecheck"],
        "--guard=both": GUARDED,
    }
    with tempfile.TemporaryDirectory() as folder:
        detection_table(dict(silent_cases(Path(folder))), ways)


def detection_table(programs, ways):
    """Once each, and one at a time: no other program may run beside one that faults with a core dump armed."""
    print(f"{'':18}" + "".join(f"{way:18}" for way in ways))
    for name, (command, kernel) in programs.items():
        cells = (detection_cell([*prefix, *command], kernel) for prefix in ways.values())
        print(f"{name[:17]:18}" + "".join(f"{text:18}" for text in cells), flush=True)


def detection_cell(command, kernel):
    done = timed(command, limit_s=CELL_LIMIT_S)
    text = done.stdout + done.stderr
    named = re.search(rf"(?:=+ .*?at|Kernel) +(?:void |\S*::)?{kernel}", text)
    caught = named or re.search("illegal memory access|misaligned address|ILLEGAL ACCESS|  Warning  ", text)
    nothing = "cut off" if done.was_cut_off else "cannot run" if done.returncode else "misses it"
    verdict = "names it" if named else "catches it" if caught else nothing
    return f"{verdict}, {done.seconds:.0f} s"


def silent_cases(folder):
    for case in json.loads((PROGRAMS / "cases" / "index.json").read_text()):
        source = PROGRAMS / "cases" / case["file"]
        command = [*PYTHON, str(source)] if source.suffix == ".py" else [str(folder / source.stem)]
        if source.suffix == ".cu":
            subprocess.run(["nvcc", "-arch=native", "-lineinfo", source, "-o", *command], check=True)
        if case["silent"] and case["outcome"] != "hang":
            yield source.stem, (command, case["kernel"])


def real_sizes(repeats):
    """Guard pages where shapes vary and where small tensors are many. The job prints its own times and memory.

    All the processes import torch at once, and each is then stopped until its turn, with nothing yet on the GPU.
    """
    job, ways = [*PYTHON, "-c", WHEN_TOLD, str(PROGRAMS / "jobs" / "perf.py")], {"plain": [], "guard": GUARD}
    pipes, figures, failures = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}, {}, []
    turns = [(way, arguments) for arguments in [["varlen"]] * repeats + [["moe", "12000"]] for way in ways]
    processes = [psutil.Popen([*ways[way], *job, *arguments], **pipes) for way, arguments in turns]
    for process in processes:
        process.stdout.readline()
        signal_family(process, signal.SIGSTOP)
    for (way, _), process in zip(turns, processes, strict=True):
        signal_family(process, signal.SIGCONT)
        said = process.communicate("\n")[0]
        for work, *values in re.findall(r"RESULT (.*): n=(\d+) median (\S+) ms mean (\S+) ms.* (\S+) GiB", said):
            figures.setdefault(work, {each: [] for each in ways})[way].append([*map(float, values)])
        failures += [(way, said[-2000:])] * bool(process.returncode)
    assert not failures, failures  # only now, so that no process is left stopped
    for work, runs in figures.items():
        for column, (what, unit) in enumerate((("steps", ""), ("median", "ms"), ("mean", "ms"), ("memory", "GiB"))):
            guarded, plain = ([run[column] for run in runs[way]] for way in ("guard", "plain"))
            show(f"{work}, {what}, guarded against plain", guarded, plain, unit)


SECTIONS = {
    function.__name__: function
    for function in (
        steps,
        recorder,
        whole_command,
        real_sizes,
        memcheck,
        autopsy,
        bisect,
        cases,
        dump,
        start_up,
        env,
        suite,
        detection,
        silent,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    if not shutil.which("nvidia-smi"):
        parser.error("these benchmarks need an NVIDIA GPU")
    print(timed(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]).stdout, end="")
    with tempfile.TemporaryDirectory() as runs:
        os.environ["GPUDOCTOR_RUNS"] = runs
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](arguments.repeats)
