"""The guard allocator against a driver built on mmap. Each scenario runs in a process of its own, and asserts there."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

SCENARIOS = {
    "the end guard is exact to 16 bytes": """
        for size in (16, 4096, 2 * MIB, 2 * MIB + 16, 1001):
            address = allocate(size)
            assert address % 16 == 0 and not faults(address) and not faults(address + size - 1)
            assert faults(address + -(-size // 16) * 16)
        assert allocate(0) is None
    """,
    "it says whether anything was allocated": """
        assert summary() is None
        free(allocate(64))
        assert summary().paged == 1
    """,
    "the start guard is exact": """
        configure("start")
        for size in (1, 1001, 3 * MIB):
            address = allocate(size)
            assert faults(address - 1) and not faults(address) and not faults(address + size - 1)
    """,
    "a wrapped offset lands in no other tensor": """
        addresses = [allocate(3 << 30) for _ in range(3)]
        for address in addresses:
            assert all(faults(address + (2 << 30) - (size << 32)) for size in (1, 2, 4, 8))
    """,
    "a freed block is reused on its own stream and device alone": """
        address = allocate(UNHELD, stream=1)
        free(address)
        assert allocate(UNHELD, stream=2) != address and allocate(UNHELD, stream=1, device=1) != address
        assert allocate(UNHELD, stream=1) == address
    """,
    "a recorded stream holds a block back": """
        address = allocate(64)
        record_stream(address, 3)
        busy[3] = 1
        free(address)
        assert allocate(64) != address
        busy[3] = 0
        assert allocate(64) == address
    """,
    "emptying the cache unmaps and never gives the address out again": """
        gone, kept = allocate(64), allocate(64)
        free(gone)
        assert not faults(gone)
        library.guard_empty_cache()
        assert faults(gone) and not faults(kept) and mapped.value == 2 * MIB
        assert gone not in [allocate(64) for _ in range(50)] and faults(gone)
        assert [each.state for each in table() if each.address == gone] == ["unmapped"]
    """,
    "nothing is unmapped after a fault": """
        address = allocate(64)
        free(address)
        variable("error").value = 700
        library.guard_empty_cache()
        assert [each.state for each in table()] == ["freed"]
    """,
    "a graph keeps its memory until it is released": """
        outside = allocate(64, stream=5)
        record_stream(outside, 3)
        library.guard_begin_pool(0, Pool(1, 0))
        variable("capturing").value = 5
        free(outside)
        scratch = allocate(64, stream=5)
        free(scratch)
        assert scratch != outside and allocate(64, stream=5) == scratch
        free(scratch)
        library.guard_empty_cache()
        variable("capturing").value = -1
        library.guard_end_pool(0, Pool(1, 0))
        assert variable("misuses").value == 0
        assert scratch not in [allocate(64, stream=5) for _ in range(3)]
        library.guard_empty_cache()
        assert not faults(scratch)
        library.guard_release_pool(0, Pool(1, 0))
        library.guard_empty_cache()
        assert faults(scratch)
    """,
    "a full device first gives up the cache": """
        variable("capacity", c_uint64).value = 8 * MIB
        free(allocate(6 * MIB))
        assert allocate(4 * MIB) and mapped.value == 4 * MIB
        assert allocate(6 * MIB) is None and allocate(4 * MIB)
    """,
    "a memory fraction is a limit": """
        variable("capacity", c_uint64).value = 8 * MIB
        library.guard_set_fraction(ctypes.c_double(0.5), 0)
        assert allocate(4 * MIB) and allocate(1) is None
    """,
    "each device in use can reach the other's tensors": """
        allocate(64, device=0)
        assert list(variable("access", c_int * 2)) == [1, 0]
        allocate(64, device=1)
        assert list(variable("access", c_int * 2)) == [2, 2]
    """,
    "address space is bounded": """
        for _ in range(9000):
            free(allocate(64))
            library.guard_empty_cache()
        assert variable("reserved", c_uint64).value == 8192 * 130 * MIB
    """,
    "the table has each tensor's line, the latest first": """
        import sys
        line = sys._getframe().f_lineno
        free(allocate(1000))
        address = allocate(4096)
        child = os.fork()
        if not child:
            free(address)
            os._exit(0)
        os.wait()
        found = [(each.size, each.site.line - line, each.state) for each in table()]
        assert found == [(4096, 2, "live"), (1000, 1, "freed")], found
    """,
    "a site is the innermost line outside torch, and is written once": """
        from guarded_memory import __file__ as torch_file
        inside = {"allocate": allocate}
        exec(compile("def layer(n): return layer(n - 1) if n else allocate(16)", torch_file, "exec"), inside)
        exec(compile("def call(): return layer(3)", "/tmp/torchinductor_me/graph.py", "exec"), inside)
        exec(compile("def model():\\n layer(10)\\n call()", "model.py", "exec"), inside)
        for _ in range(3):
            inside["model"]()
        assert [(each.site.file, each.site.line) for each in table()] == [("model.py", 3), ("model.py", 2)] * 3
        assert len(Path(f"{os.getpid()}.sites").read_text().splitlines()) == 2
    """,
    "statistics are torch's": """
        from gpudoctor.probe.guard import _statistics
        free(allocate(3 * MIB))
        allocate(1000)
        statistics = _statistics(library, 0)
        expected = dict(current=1024, peak=3 * MIB, allocated=3 * MIB + 1024, freed=3 * MIB)
        assert statistics["allocated_bytes"]["all"] == expected
        assert statistics["reserved_bytes"]["all"]["current"] == 6 * MIB
        assert (statistics["num_oom_rejections"], statistics["reserved_bytes_by_private_pools"]) == (0, {})
        library.guard_reset_peaks(0)
        assert _statistics(library, 0)["requested_bytes"]["all"]["peak"] == 1000
    """,
    "a torch before 2.3 keeps its allocator and gets a note": """
        from unittest.mock import Mock
        from gpudoctor.probe import guard, protocol
        os.environ.update({protocol.LIBRARY_VARIABLE: str(guard_library()), protocol.FOLDER_VARIABLE: "."})
        torch = Mock(__file__="torch/__init__.py", __version__="2.2.2")
        del torch.cuda.memory.CUDAPluggableAllocator().allocator().set_begin_allocate_to_pool
        guard.install(torch, "end")
        events = Path(f"{os.getpid()}.jsonl").read_text()
        assert "torch 2.2.2 lacks" in events and "guarded" not in events
        assert not torch.cuda.memory.change_current_allocator.called
    """,
    "a torch before 2.3 has its switches read": """
        from unittest.mock import Mock
        from gpudoctor.probe import events, switches
        os.environ[events.FOLDER_VARIABLE] = "."
        torch = Mock(**{"cuda.get_allocator_backend.return_value": "cudaMallocAsync"})
        del torch.backends.cuda.cudnn_sdp_enabled
        switches.torch_on_gpu = lambda: torch
        switches.record([])
        assert '"allocator": "cudaMallocAsync"' in Path(f"{os.getpid()}.jsonl").read_text()
    """,
    "a larger block serves a smaller tensor, against the same guard": """
        large = allocate(200 * MIB)
        free(large)
        for _ in range(40):
            free(allocate(200 * MIB))
        address = allocate(UNHELD)
        assert address + UNHELD == large + 200 * MIB and mapped.value == 200 * MIB and faults(address + UNHELD)
        free(address)
        library.guard_empty_cache()
        assert {each.state for each in table()} == {"unmapped"}
    """,
    "growing sizes stay within the budget": """
        variable("is_dry").value, most = 1, 0
        for size in range(70 * MIB, 200 * MIB, 4 * MIB):
            tensors = [allocate(size) for _ in range(40)]
            most = max(most, mapped.value)
            list(map(free, tensors))
        assert most <= 1.65 * 40 * size + 1024 * MIB
    """,
    "a job that needs most of the device leaves room for memory that is not guarded": """
        variable("is_dry").value, most = 1, 0
        variable("capacity", ctypes.c_uint64).value = 13 << 30
        for size in range(70 * MIB, 200 * MIB, 4 * MIB):
            tensors = [allocate(size) for _ in range(40)]
            most = max(most, mapped.value)
            list(map(free, tensors))
        assert most <= 1.4 * 40 * size + 1024 * MIB
    """,
    "a tensor that outgrows its block gets room for the next size, and still lies against the guard": """
        free(allocate(80 * MIB))
        grown = allocate(88 * MIB)
        assert faults(grown + 88 * MIB)
        free(grown)
        before = mapped.value
        larger = allocate(100 * MIB)
        assert mapped.value == before and faults(larger + 100 * MIB)
    """,
    "a job that may need the whole device gets no headroom": """
        variable("capacity", ctypes.c_uint64).value = 400 * MIB
        free(allocate(80 * MIB))
        allocate(88 * MIB)
        assert mapped.value == (80 + 88) * MIB
    """,
    "a write in the last bytes is found, in a live tensor and in a freed one": """
        kept, gone, good = allocate(1001), allocate(4), allocate(7)
        ctypes.memset(kept, 0, 1003), ctypes.memset(gone + 8, 0, 4), ctypes.memset(good, 0, 7)
        free(gone)
        assert set(strays()) == {("after-end", gone, 8, 12), ("after-end", kept, 1001, 1003)}
    """,
    "a pattern that is still queued is not read": """
        address = allocate(4, stream=3)
        ctypes.memset(address, 0, 16)
        busy[3] = 1
        assert strays() == []
    """,
    "freed memory is held back, poisoned, and found if it is written": """
        import struct
        address = allocate(4096)
        free(address)
        ctypes.memset(address, 0, 8)  # torch would not have reused it yet
        assert allocate(4096) != address
        assert all(each != each for code in "efd" for each in struct.unpack_from(code, ctypes.string_at(address, 8)))
        ctypes.memset(address + 40, 0, 4)
        assert strays() == [("after-free", address, 40, 44)]
    """,
    "no poison is left for the next tensor": """
        first = allocate(4096)
        free(first)
        for _ in range(200):
            address = allocate(4096)
            assert b"\\xff\\x7f" not in ctypes.string_at(address, 4096)
            free(address)
        assert sum(each.address == first for each in table()) > 1 and strays() == []
    """,
    "fresh memory is poisoned on request": """
        os.environ["GPUDOCTOR_POISON"] = "1"
        assert ctypes.string_at(allocate(1002), 1002) == b"\\xff\\x7f" * 501 and strays() == []
    """,
    "many small tensors share pages, and another line still gets its own": """
        variable("capacity", c_uint64).value = 8192 * MIB
        many = [allocate(4096) for _ in range(3000)]
        assert mapped.value <= 512 * MIB and summary().paged + summary().in_slabs == 3000
        assert 128 < summary().paged < 256
        assert faults(allocate(4096) + 4096)
        shared = [each for each in many if (each + 4096) % (2 * MIB)]
        for each in shared:
            ctypes.memset(each, 1, 4096)
        assert strays() == []
        ctypes.memset(shared[5] + 4096, 0, 4), ctypes.memset(shared[900] - 8, 0, 8)
        assert sorted(strays()) == [("after-end", shared[5], 4096, 4100), ("before-start", shared[900], -8, 0)]
        list(map(free, many))
        library.guard_empty_cache()
        assert mapped.value == 2 * MIB
    """,
    "each step guards other small tensors": """
        variable("capacity", c_uint64).value = 8192 * MIB
        parameters, guarded = [allocate(1024) for _ in range(200)], []
        for _ in range(2):
            gradients = [allocate(4096) for _ in range(1000)]
            guarded.append({index for index, each in enumerate(gradients) if not (each + 4096) % (2 * MIB)})
            list(map(free, gradients))
        assert len(guarded[1] - guarded[0]) > 10
    """,
    "a correct program leaves every pattern whole": """
        import random
        chance, tensors = random.Random(0), {}
        variable("capacity", c_uint64).value = 1024 * MIB
        for turn in range(6000):
            if tensors and chance.random() < 0.45:
                address = chance.choice(list(tensors))
                size, value = tensors.pop(address)
                assert ctypes.string_at(address, size) == bytes([value]) * size
                free(address)
            else:
                size = chance.randint(1, chance.choice((40, 3000, 70000)))
                address = allocate(size, stream=chance.choice((0, 3)))
                tensors[address] = size, turn % 256
                ctypes.memset(address, turn % 256, size)
            if turn % 1500 == 0:
                library.guard_empty_cache()
        assert strays() == [] and summary().in_slabs
    """,
    "threads never share a block": """
        import random
        from concurrent.futures import ThreadPoolExecutor
        def churn(seed):
            chance, held = random.Random(seed), []
            for _ in range(1500):
                if held and chance.random() < 0.5:
                    address = held.pop(chance.randrange(len(held)))
                    assert ctypes.string_at(address, 1)[0] == seed
                    free(address)
                else:
                    held.append(allocate(chance.choice((16, 64, 3 * MIB))))
                    ctypes.memset(held[-1], seed, 1)
            return len(held)
        held = sum(ThreadPoolExecutor(4).map(churn, range(1, 5)))
        assert held == sum(each.state == "live" for each in table())
    """,
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_guard_allocator(name, stand_in_driver, tmp_path):
    run_scenario(SCENARIOS[name], tmp_path)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("new_abi", [0, 1])
def test_out_of_memory_is_torchs_own_exception(new_abi, stand_in_driver, tmp_path):
    source = Path(__file__).parents[2] / "programs" / "stand_in_c10.cpp"
    for name in ("libc10.so", "libtorch_python.so"):
        flags = ["-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={new_abi}", f"-Wl,-soname,{name}"]
        subprocess.run(["g++", *flags, source, "-o", tmp_path / name], check=True)
    scenario = """
        c10, bindings = ctypes.CDLL("./libc10.so"), ctypes.CDLL("./libtorch_python.so")
        bindings.out_of_memory_message.restype = ctypes.c_char_p
        message = bindings.out_of_memory_message(library.guard_malloc, c_size_t(1 << 40))
        assert message and message.startswith(b"CUDA out of memory. Tried to allocate 1048576.00 MiB."), message
    """
    run_scenario(scenario, tmp_path)


def run_scenario(scenario, folder):
    code = "from guarded_memory import *\nconfigure('end')\n" + textwrap.dedent(scenario)
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
