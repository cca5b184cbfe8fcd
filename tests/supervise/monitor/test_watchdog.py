import json
import signal
import subprocess
import sys

import pytest
from doctor import doctor, run_code, run_python

from gpudoctor.evidence.code import SourceLine
from gpudoctor.supervise.monitor.watchdog import ProcessVitals, is_compiling, stuck_workers

SLEEPER = "[sys.executable, '-c', 'import time\\ntime.sleep(100)']"
LAUNCH = f"child = subprocess.Popen({SLEEPER})\n"
POLL = "lambda: [time.sleep(0.05) for _ in range(2000)]"
MONITOR = "lambda: [(subprocess.run(['sleep', '0.3']), time.sleep(2)) for _ in range(50)]"
LOGGER = "lambda: [(print('x' * 99, file=open('/dev/null', 'w')), time.sleep(0.05)) for _ in range(2000)]"
LIGHT = "[time.sleep(0.05) for _ in range(70)]"
PRELUDE = "import ctypes, hashlib, multiprocessing, queue, subprocess, sys, threading, time\n"
COMPUTE = "def compute():\n    end = time.monotonic() + 4\n    while time.monotonic() < end: sum(range(1000))\n"
# It gives up the GIL and never sleeps, as a synchronize does.
NATIVE = "hashlib.pbkdf2_hmac('sha256', b'', b'', {})"
COMPUTE_NATIVELY = COMPUTE.replace("sum(range(1000))", NATIVE.format(100_000))
IN_THREAD = "thread = threading.Thread(target={}); thread.start(); thread.join()"
STUCK = {
    "sleep": "time.sleep(100)",
    "a lock": "lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "a native call that holds the GIL": "ctypes.PyDLL(None).sleep(100)",
    "beside a polling thread": f"threading.Thread(target={POLL}).start(); time.sleep(100)",
    "in a thread": IN_THREAD.format("lambda: time.sleep(100)"),
    "spinning natively in a thread": IN_THREAD.format("lambda: " + NATIVE.format(10**9)),
    "beside a native spinner and a polling thread": (
        f"threading.Thread(target=lambda: {NATIVE.format(10**9)}).start(); "
        f"threading.Thread(target={POLL}).start(); time.sleep(100)"
    ),
    "spinning natively beside a computing thread": (
        f"threading.Thread(target=lambda: [x for x in range(10**10) if x < 0]).start(); {NATIVE.format(10**9)}"
    ),
    "under a polling launcher": LAUNCH + "while child.poll() is None: time.sleep(0.05)",
    "under a spinning launcher": LAUNCH + "while child.poll() is None: pass",
    "under a chatty launcher": LAUNCH + "while child.poll() is None: print('.'); time.sleep(0.1)",
    "after its child has ended": "subprocess.run([sys.executable, '-c', 'pass']); time.sleep(100)",
    "beside a thread that starts programs": f"threading.Thread(target={MONITOR}).start(); time.sleep(100)",
    "in a pool's task": "def task(): time.sleep(100)\nmultiprocessing.get_context('fork').Pool(2).apply(task)",
    "beside an idle pool": "pool = multiprocessing.Pool(2); time.sleep(100)",
    "beside a thread that logs to a file": f"threading.Thread(target={LOGGER}).start(); time.sleep(100)",
    "writing to a pipe that nobody reads": "import os; os.write(os.pipe()[1], bytes(1 << 20))",
    "beside a healthy worker": LAUNCH + "subprocess.run([sys.executable, '-c', 'while True: pass'])",
}
HEALTHY = {
    "silent Python": COMPUTE + "compute()",
    "short native calls": "for _ in range(40): time.sleep(0.1)",
    "in a thread": COMPUTE + IN_THREAD.format("compute"),
    "short native calls in a thread": COMPUTE_NATIVELY + IN_THREAD.format("compute"),
    "short native calls under asyncio": COMPUTE_NATIVELY + "import asyncio; asyncio.run(asyncio.to_thread(compute))",
    "in a thread, on a kernel that counts no switches": (
        "import re; sys.modules['_gpudoctor_probe.threads']._STATUS = re.compile(rb'State:.(.)(absent)?')\n"
        + (COMPUTE + IN_THREAD.format("compute"))
    ),
    "in 32 threads": COMPUTE + "import multiprocessing.pool as p; p.ThreadPool(32).starmap(compute, [()] * 32)",
    "in a thread behind 100 that sleep": (
        COMPUTE
        + "for _ in range(100): threading.Thread(target=lambda: time.sleep(100), daemon=True).start()\n"
        + IN_THREAD.format("compute")
    ),
    "in a thread that is awaited in native code": (
        COMPUTE + "done = queue.SimpleQueue(); threading.Thread(target=lambda: done.put(compute())).start(); done.get()"
    ),
    "beside an idle pool": COMPUTE + "with multiprocessing.get_context('fork').Pool(2): compute()",
    "beside a fork server's idle pool": COMPUTE + "with multiprocessing.get_context('forkserver').Pool(2): compute()",
    "beside an idle pool, lightly": "with multiprocessing.get_context('fork').Pool(2): " + LIGHT,
    "beside an idle executor, polling a file": (
        "import concurrent.futures as f, os\nwith f.ProcessPoolExecutor(2) as pool:\n"
        "    pool.submit(int).result(); end = time.monotonic() + 4\n"
        "    while time.monotonic() < end: os.path.exists('absent')"
    ),
    "beside a worker of its own that waits on a queue": (
        "multiprocessing.Process(target=multiprocessing.Queue().get, daemon=True).start()\n" + LIGHT
    ),
    "beside a sleep in the background": f"child = subprocess.Popen(['sleep', '100']); {LIGHT}; child.kill()",
    "in a child": f"subprocess.run([sys.executable, '-c', {PRELUDE + COMPUTE + 'compute()'!r}])",
    "native output": "ctypes.CDLL(None).system(b'for i in 1 2 3 4 5 6 7 8; do echo $i; sleep 0.5; done')",
    "compiling": "exec(compile('time.sleep(4)', '/site-packages/triton/compiler/compiler.py', 'exec'))",
}


def slow_but(programs, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in programs]


@pytest.mark.parametrize("name", slow_but(STUCK, "sleep", "under a polling launcher", "in a thread"))
def test_stuck(name):
    result = run_code(PRELUDE + STUCK[name], "--stall", "1.5", "--timeout", "40").result
    assert result["outcome"] == "hang" and result["hang"]["seconds"] < 20
    [stuck] = [process for process in result["hang"]["processes"] if process["stuck"]]
    assert stuck["at"]["line"] == 2


@pytest.mark.parametrize("name", slow_but(HEALTHY, "beside an idle pool, lightly"))
def test_healthy(name):
    assert run_code(PRELUDE + HEALTHY[name], "--stall", "2").result["outcome"] == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(
    "method, script",
    [("forkserver", "job.py"), ("spawn", "job.py"), ("fork", "resource_tracker.py"), ("fork", "compile_worker.py")],
)
def test_a_stuck_worker_is_not_taken_for_one_of_pythons_helpers(tmp_path, method, script):
    (tmp_path / script).write_text(
        "import multiprocessing, time\n"
        "def work(): time.sleep(100)\n"
        "if __name__ == '__main__':\n"
        f"    worker = multiprocessing.get_context({method!r}).Process(target=work)\n"
        "    worker.start()\n"
        "    while worker.is_alive(): time.sleep(0.05)\n"
    )
    result = run_python("--stall", "1.5", "--timeout", "20", args=[tmp_path / script]).result
    assert result["outcome"] == "hang"
    assert [process["at"]["function"] for process in result["hang"]["processes"] if process["stuck"]] == ["work"]


@pytest.mark.slow
@pytest.mark.parametrize("tidying_s, outcome", [(1, "ok"), (100, "hang")])
def test_a_wrapper_with_no_heartbeat_gets_the_whole_limit_after_its_program_ends(tidying_s, outcome):
    program = [sys.executable, "-c", PRELUDE + COMPUTE + "compute()"]
    wrapper = f"import subprocess, time; subprocess.run({program!r}); time.sleep({tidying_s})"
    assert run_python("--stall", "2.5", "--timeout", "40", args=["-I", "-c", wrapper]).result["outcome"] == outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, outcome",
    [
        ("timeout 4 gzip < /dev/urandom > /dev/null; true", "ok"),
        ('"$0" -c "$1" | gzip > /dev/null', "ok"),
        ('gzip < /dev/urandom > /dev/null & "$0" -c "import time; time.sleep(100)"', "hang"),
    ],
)
def test_a_tool_that_moves_data_is_not_stuck_and_masks_nothing(script, outcome):
    writer = "import os, time\nend = time.monotonic() + 4\nwhile time.monotonic() < end: os.write(1, os.urandom(4096))"
    words = ["--stall", "2", "--timeout", "40", "--", "sh", "-c", script, sys.executable, writer]
    assert doctor("run", "--json", *words).result["outcome"] == outcome


@pytest.mark.slow
def test_a_timeout_is_a_hang_only_without_progress():
    assert run_code("import time\nwhile True: time.sleep(0.05)", "--timeout", "3").result["outcome"] == "timeout"
    polls = "import time\nwhile open('/proc/uptime').read(): time.sleep(0.05)"
    assert run_python("--stall", "1.5", "--timeout", "3", args=["-I", "-c", polls]).result["outcome"] == "timeout"
    assert run_code("import time; time.sleep(100)", "--timeout", "4").result["outcome"] == "hang"
    assert doctor("run", "--json", "--stall", "1", "--", "sleep", "100").result["outcome"] == "hang"


@pytest.mark.slow
def test_stacks_need_no_ptrace(tmp_path):
    (tmp_path / "stuck.py").write_text("import ctypes\n\ndef wait():\n    ctypes.PyDLL(None).sleep(100)\n\nwait()\n")
    code = "from gpudoctor.supervise import stacks; stacks._by_py_spy = lambda pid: []\nimport gpudoctor.__main__"
    words = ["run", "--json", "--stall", "1", "--", sys.executable, tmp_path / "stuck.py"]
    [result] = json.loads(subprocess.run([sys.executable, "-c", code, *words], capture_output=True).stdout)["results"]
    assert [frame["text"] for frame in result["hang"]["processes"][0]["stack"]] == [
        "wait()",
        "ctypes.PyDLL(None).sleep(100)",
    ]


@pytest.mark.slow
def test_with_no_limit_a_stall_is_only_reported_and_ctrl_c_then_gives_hang():
    code = "from gpudoctor.supervise import watchdog; watchdog.REPORT_AFTER_S = 1.5\nimport gpudoctor.__main__"
    program = (
        "import ctypes, sys\nassert ctypes.CDLL(None).sleep(5) == 0\nprint('unharmed')\nctypes.CDLL(None).sleep(100)"
    )
    child = subprocess.Popen(
        [sys.executable, "-c", code, "run", "--json", "--", sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    for wanted in ("left running", "unharmed", "left running"):
        assert any(wanted in line for line in iter(child.stderr.readline, ""))
    child.send_signal(signal.SIGINT)
    assert json.loads(child.communicate()[0])["results"][0]["outcome"] == "hang" and child.returncode == 130


def on_gpu(pid=2, **facts):
    return ProcessVitals(
        **{
            "pid": pid,
            "parent": 1,
            "name": "python",
            "silent_s": 5,
            "no_output_s": 5,
            "probed": True,
            "uses_gpu": True,
            **facts,
        }
    )


@pytest.mark.parametrize(
    "facts, gpu, is_stuck",
    [
        ({"cpu_share": 1}, "spinning", True),
        ({}, "idle", True),
        ({}, None, True),
        ({"cpu_share": 1}, "working", False),
        ({"cpu_share": 1}, "shared", False),
        ({"cpu_share": 1}, "idle", False),
        ({"silent_s": 61}, "working", True),
        ({"silent_s": 0}, "spinning", True),
        ({"silent_s": 0, "cpu_share": 1, "polls": True}, "spinning", True),
        ({"silent_s": 0, "cpu_share": 1}, "spinning", False),
        ({"silent_s": 0, "no_output_s": 1}, "spinning", False),
        ({"silent_s": 0, "polls": True}, "working", False),
        ({"silent_s": 0}, "shared", False),
    ],
)
def test_a_gpu_worker(facts, gpu, is_stuck):
    assert bool(stuck_workers([on_gpu(**facts)], 3, 5, gpu, 5)) == is_stuck


@pytest.mark.parametrize("gpu", ["idle", None])
def test_a_neighbour_may_hold_up_the_driver_for_a_minute(gpu):
    assert not stuck_workers([on_gpu()], 3, 5, gpu, has_neighbour=True)
    assert stuck_workers([on_gpu(silent_s=61)], 30, 61, gpu, has_neighbour=True)
    assert stuck_workers([on_gpu(uses_gpu=False)], 3, 5, gpu, has_neighbour=True)


def test_data_loaders_neither_mask_a_stuck_trainer_nor_count_as_stuck():
    loader = ProcessVitals(3, 2, "python", silent_s=0, no_output_s=9, probed=True)
    assert stuck_workers([on_gpu(), loader], 3, 5, "spinning", 5) == [on_gpu()]
    idle_loader = ProcessVitals(3, 2, "python", silent_s=9, no_output_s=9, probed=True)
    assert stuck_workers([on_gpu(silent_s=0, cpu_share=1), idle_loader], 3, 5, "working", 5) == []


@pytest.mark.parametrize("silent_s, stuck", [(0, []), (9, [4])])
def test_a_wrapper_is_judged_by_the_program_that_its_helpers_started(silent_s, stuck):
    workers = [
        ProcessVitals(1, 0, "compute-sanitizer", silent_s=9, no_output_s=9),
        ProcessVitals(2, 1, "TreeLauncher", silent_s=9, no_output_s=9, serves=True),
        ProcessVitals(3, 2, "TreeLauncher", silent_s=9, no_output_s=9, serves=True),
        ProcessVitals(4, 3, "python", silent_s=silent_s, no_output_s=9, cpu_share=1, probed=True),
    ]
    assert [worker.pid for worker in stuck_workers(workers, 3, 9)] == stuck


def test_an_autotuner_that_waits_for_its_kernel_is_not_compiling():
    compiling = (SourceLine("/x/torch/_inductor/compile_fx.py", 1, "compile_fx"),)
    assert is_compiling(compiling)
    assert not is_compiling((*compiling, SourceLine("/x/torch/cuda/__init__.py", 1, "synchronize")))
