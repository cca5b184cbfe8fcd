"""`--guard` beneath a framework other than torch, on the stand-in driver, where the host makes a kernel's accesses."""

import subprocess
import sys
import textwrap

import pytest
from doctor import doctor, line_of

START = """\
import ctypes, os
from ctypes import byref, c_size_t, c_uint64, c_void_p
from guarded_memory import faults
from launching import *
def free(address): return driver.cuMemFree_v2(c_uint64(address))
def allocate_on_stream(size, pool=1):
    address = c_uint64()
    driver.cuMemAllocFromPoolAsync(byref(address), c_size_t(size), c_void_p(pool), c_void_p(STREAM))
    return address.value
def free_on_stream(address): driver.cuMemFreeAsync(c_uint64(address), c_void_p(STREAM))
"""
PLAIN_C = """
#include <string.h>
typedef unsigned long u64;
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuMemAlloc_v2(u64 *, u64);
void *stand_in_new_context(void);
u64 in_a_library(u64 size);
int main(int count, char **words) {
    void *context;
    u64 values;
    cuInit(0), stand_in_new_context(), cuDevicePrimaryCtxRetain(&context, 0), cuMemAlloc_v2(&values, 1000);
    memset((void *)values, 0, count > 1 ? 1004 : 1000);
    return values % 256 || (in_a_library(4096) + 4096) % (2 << 20) == 0;
}
"""
LIBRARY_C = (
    "int cuMemAlloc_v2(long *, long); long in_a_library(long size) { long at; cuMemAlloc_v2(&at, size); return at; }"
)


@pytest.fixture
def program(tmp_path):
    return tmp_path / "job.py"


@pytest.fixture
def guarded(recordable_driver, program):
    def run(code, *options):
        program.write_text(START + textwrap.dedent(code))
        return doctor("run", "--json", *(options or ["--guard"]), program)

    return run


def test_the_drivers_allocations_lie_against_a_guard_and_go_when_they_are_freed(guarded):
    finished = guarded("""
        for values in (allocate(3584), allocate_on_stream(3584)):
            assert values % 256 == 0 and not faults(values + 3583) and faults(values + 3584)
        values = allocate(512)
        assert free(values) == 0 and faults(values)
        assert "cuda_async" == os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"]
    """)
    assert (finished.status, finished.result["notes"]) == (0, []), finished.stderr
    assert finished.result["checks"] == [{"name": "guard", "ran": True, "reason": None}]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "free(values)", "os._exit(0)", "raise ValueError"])
def test_a_write_within_the_alignment_is_found_with_its_kernel(guarded, program, ending):
    result = guarded(f"""
        values, other = allocate(6000), allocate(64)
        launch(kernel("_ZN2at6native4fillEv"), values, 0), launch(kernel("elsewhere"), other, 0)
        launch(kernel("face_areas"), values, 0)  # guilty
        ctypes.memset(values + 6000, 0, 4)
        {ending}
    """).result
    access, kernel = result["access"], result["kernel"]
    assert (result["outcome"], access["where"], access["distance"]) == ("illegal-access", "after", 4)
    assert (kernel["name"], kernel["inferred"], access["tensor"]["size"]) == ("face_areas", True, 6000)
    assert line_of(program, "# guilty") in [frame["line"] for frame in result["launched_at"]["stack"]]
    assert doctor("explain", "--json").result["access"] == access


@pytest.mark.slow
@pytest.mark.parametrize("size, written", [(48, 64), (15480, 15488), (12, 64)])
def test_flash_attentions_harmless_overrun_is_let_pass(guarded, size, written):
    finished = guarded(f"""
        from guarded_memory import allocate as tensor, free as free_tensor, library, mapped
        launch(kernel("starts_the_recorder"), 0, 0)
        for _ in range(3):
            lse = tensor({size})
            launch(kernel("_ZN13pytorch_flash32flash_fwd_splitkv_combine_kernelI"), 0, lse)
            assert not faults(lse + {written} - 1)
            ctypes.memset(lse, 0, {written})
            free_tensor(lse)
        assert faults(lse + {written})
        library.guard_empty_cache()
        assert mapped.value == 0
    """)
    assert finished.result["outcome"] == "ok", finished.stderr


def test_two_kernels_that_had_the_tensor_are_both_suspects(guarded):
    result = guarded("""
        values = allocate(6000)
        launch(kernel("first"), values, 0), launch(kernel("second"), values + 64, 0)
        ctypes.memset(values + 6000, 0, 4)
    """).result
    assert result["kernel"] is None and [each["kernel"] for each in result["possible_launches"]] == ["first", "second"]


def test_a_freed_tensor_is_unmapped_once_a_kernel_is_given_it(guarded):
    finished = guarded("""
        stale, temporary = allocate_on_stream(4096), allocate_on_stream(4096)
        free_on_stream(stale)
        assert not faults(stale)
        launch(kernel("get_one"), stale + 20, 0)
        assert faults(stale)
        # One call that frees a temporary and launches on it, as an operator in C++ may.
        word = c_uint64(temporary)
        pointers = (c_void_p * 2)(ctypes.addressof(word), ctypes.addressof(word))
        for call, arguments in (
            (driver.cuMemFreeAsync, (word, c_void_p(STREAM))),
            (driver.cuLaunchKernel, (kernel("k"), 1, 1, 1, 1, 1, 1, 0, c_void_p(STREAM), pointers, None)),
        ):
            call(*arguments)
        assert not faults(temporary)
    """)
    assert finished.status == 0, finished.stderr


def test_a_write_to_freed_memory_is_a_use_after_free(guarded):
    result = guarded("""
        stale = allocate_on_stream(4096)
        free_on_stream(stale)
        allocate_on_stream(4096)
        ctypes.memset(stale + 64, 0, 4)
    """).result
    assert [each["kind"] for each in result["causes"]] == ["use-after-free"]
    assert result["access"]["text"] == "write 64 bytes into a freed 4 KiB tensor"


def test_what_is_left_to_the_driver_is_counted(guarded):
    finished = guarded("""
        kept = allocate(64)
        free_on_stream(allocate_on_stream(64, pool=9))
        with Graph().capture():
            allocate_on_stream(64)
            free(kept)
        assert not faults(kept)
    """)
    assert finished.status == 0 and "2 of 3 allocations had no guard pages" in finished.result["notes"][0]


def test_the_share_of_small_tensors_with_guard_pages_is_said(guarded):
    finished = guarded("variable('capacity', c_uint64).value = 1 << 30\nvalues = [allocate(512) for _ in range(200)]")
    assert finished.status == 0 and "16% of 200 allocations had guard pages" in finished.result["notes"][0]


def test_sharing_guarded_memory_is_no_bug_of_the_programs(guarded):
    finished = guarded("""
        variable("refuses_ipc").value = 1
        assert driver.cuIpcGetMemHandle(ctypes.create_string_buffer(64), c_uint64(allocate(64))) == 0
    """)
    assert (finished.status, finished.result["outcome"]) == (2, None) and "CUDA IPC" in finished.result["unable"]


def test_cupy_is_made_to_ask_for_each_array_and_its_line_is_the_programs(guarded, program, tmp_path):
    (tmp_path / "cupy").mkdir()
    (tmp_path / "cupy" / "__init__.py").write_text(
        textwrap.dedent("""
            import ctypes, types
            allocators = []
            cuda = types.SimpleNamespace(set_allocator=allocators.append)
            def empty(size):
                address = ctypes.c_uint64()
                ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
                return address.value
        """)
    )
    result = guarded("""
        import cupy
        assert cupy.allocators == [None] and faults(cupy.empty(6000) + 6000)
        ctypes.memset(cupy.empty(20) + 20, 0, 1)  # made here
    """).result
    assert result["exception"] is None
    assert result["access"]["tensor"]["allocated_at"]["line"] == line_of(program, "# made here")


@pytest.mark.slow
def test_poison(guarded):
    code = "assert ctypes.string_at(allocate(8), 8) == b'\\xff\\x7f' * 4"
    assert (guarded(code, "--guard", "--poison").status, guarded(code).status) == (0, 1)
    assert "Add --guard" in doctor("run", "--poison", "--", sys.executable).stderr


@pytest.mark.parametrize("arguments, outcome", [((), "ok"), (("overrun",), "illegal-access")])
def test_a_program_in_c_is_guarded_and_nccls_own_memory_is_not(
    recordable_driver, recordable_driver_folder, tmp_path, arguments, outcome
):
    driver, library, program = recordable_driver_folder / "libcuda.so.1", tmp_path / "libnccl.so.2", tmp_path / "job"
    for source, more in ((LIBRARY_C, ["-shared", "-fPIC", "-o", library]), (PLAIN_C, [library, "-o", program])):
        subprocess.run(["cc", "-xc", "-", "-xnone", driver, *more], input=source, text=True, check=True)
    result = doctor("run", "--json", "--guard", "--", program, *arguments).result
    assert (result["outcome"], result["exit_status"]) == (outcome, 0)
