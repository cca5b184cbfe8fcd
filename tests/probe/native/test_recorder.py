"""What the recorder keeps of launches and allocations, and what it does at a fault."""

import uuid

import pytest

from gpudoctor.evidence.recorder.files import REFUSED
from gpudoctor.supervise.launch.recorder import _dump_command


def test_every_way_to_launch_is_recorded_with_its_arguments(recorded):
    recorded.run("""
        mixed, entry = kernel("mixed", "1842", is_kernel=True), c_void_p()
        launch(mixed, 1, 2, 3, 4)
        driver.cuGetProcAddress_v2(b"cuLaunchKernel", byref(entry), 13000, c_uint64(2), None)
        launch(mixed, 5, 6, 7, 8, stream=0, entry=ctypes.CFUNCTYPE(c_int)(entry.value))
        packed, size = (c_uint64 * 3)(9, 10, 11 + (12 << 32)), c_size_t(22)
        extra = (c_void_p * 5)(1, ctypes.addressof(packed), 2, ctypes.addressof(size), 0)
        driver.cuLaunchKernel(mixed, 1, 1, 1, 1, 1, 1, 0, None, None, extra)
        launch(mixed, 0, 0, 0, 0, blocks=0)
    """)
    seen = [([word.value for _, word in each.shape.words()], each.stream, each.flags) for each in recorded.launches()]
    assert seen == [([1, 2, 3, 4], 7, 0), ([5, 6, 7, 8], 2, 0), ([9, 10, 11, 12], 1, 0), ([0, 0, 0, 0], 7, REFUSED)]


def test_a_handle_that_passes_to_another_kernel_gets_the_new_name(recorded):
    recorded.run("""
        function = kernel("before")
        launch(function, 1, 2)
        driver.cuModuleUnload(None)
        ctypes.memmove(function, b"after\\0", 6)
        launch(function, 1, 2)
    """)
    assert [each.shape.function.symbol for each in recorded.launches()] == ["before", "after"]


def test_the_allocations_at_the_error_are_kept_with_their_lines(recorded):
    kept = recorded.run("""
        result = allocate(1000)  # kept
        driver.cuMemFree_v2(c_uint64(allocate(2000)))
        meet_error()
        driver.cuMemFree_v2(c_uint64(result))
    """)
    [allocation] = recorded.recording.allocations
    assert (allocation.address, allocation.size, recorded.recording.header.error) == (kept, 1000, 700)
    assert recorded.lines([recorded.recording.stack(allocation.stack)]) == [recorded.line("# kept")]


@pytest.mark.parametrize(
    "wait",
    [
        "synchronize()",
        "driver.cuMemcpyDtoH_v2(c_uint64(8), c_uint64(8), c_size_t(4))",
        "driver.cuEventSynchronize(None)",
    ],
)
def test_no_wait_succeeds_once_a_dump_has_been_written(recorded, wait):
    code = f"""
        launch(kernel("gather"), 1, 2)
        result = [{wait}]
        variable("late_error").value, variable("queries_until_error").value = 700, 5
        write_dump(b"dump")
        result.append({wait})
    """
    assert recorded.run(code, CUDA_COREDUMP_FILE=_dump_command(recorded.folder, recorded.folder)) == [0, 700]
    assert [path.read_bytes() for path in recorded.folder.glob("*.core")] == [b"dump"]


def test_a_second_dump_leaves_the_first_as_it_is(recorded):
    code = """
        launch(kernel("gather"), 1, 2)
        write_dump(b"first")
        write_dump(bytes(1 << 20))
    """
    (dumps := recorded.folder / "it's a $folder *").mkdir()
    recorded.run(code, CUDA_COREDUMP_FILE=_dump_command(dumps, recorded.folder))
    assert [path.read_bytes() for path in dumps.iterdir()] == [b"first"]


def test_no_wait_succeeds_while_the_gpu_is_held_for_a_rescue(recorded):
    code = """
        import socket, threading
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind("\\0" + os.environ["GPUDOCTOR_RESCUE_SOCKET"])
        listener.listen()
        launch(kernel("gather"), 1, 2)
        threading.Thread(target=write_dump, args=[b"dump"]).start()
        helper = listener.accept()[0]
        variable("late_error").value, variable("queries_until_error").value = 700, 5
        threading.Timer(0.3, helper.close).start()
        result = synchronize()
    """
    command = _dump_command(recorded.folder, recorded.folder)
    assert recorded.run(code, CUDA_COREDUMP_FILE=command, GPUDOCTOR_RESCUE_SOCKET=f"gpudoctor-{uuid.uuid4()}") == 700


def test_a_full_disk_costs_only_the_recording(recorded):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        result = [launch(kernel("gather"), 1, 2), meet_error()]
    """
    assert recorded.run(code) == [1, 700]
    assert recorded.recording is None
