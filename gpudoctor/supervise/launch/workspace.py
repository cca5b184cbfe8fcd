"""The folders that one attempt works in, and the environment that points its processes at them."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

from gpudoctor.errors import DoctorError, ignoring
from gpudoctor.evidence.run import Settings
from gpudoctor.probe import protocol
from gpudoctor.store.saved_run import DUMP_FOLDER
from gpudoctor.supervise.launch.native_build import cache_folder, guard_library
from gpudoctor.system import mps, nvml
from gpudoctor.system.toolkit import driver_major, find_tool

log = logging.getLogger(__name__)

PROBE = Path(__file__).resolve().parents[2] / "probe"
# Memory is left out, which keeps a dump small and the user's data out of it. With skip_abort the program goes on, so
# that its own handlers run and the line where the error surfaces is seen.
_WITHOUT_CODE = "skip_nonrelocated_elf_images,"  # those are what a replay loads
_DUMP_FLAGS = f"{_WITHOUT_CODE}skip_global_memory,skip_shared_memory,skip_local_memory,skip_abort"
_FIRST_DRIVER_WITH_ALL_FLAGS = 560
_DRIVER_OF_CUDA_13_2 = 595
_FIRST_CUDA_WITH_TENSOR_MEMORY = 13050
_RECENT_SIGNALS_BYTES = 64 << 10
_OUR_UNBUFFERED = "2"  # it means the same as the 1 that people write, and can be told from it
# JAX and TensorFlow then ask the driver for each array by its true size.
_WITHOUT_POOLS = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_GPU_ALLOCATOR": "cuda_malloc_async",
}


def light_dump(driver: int | None, cuda: int = 0) -> dict[str, str]:
    """A driver that knows no flags would write out all of the GPU's memory, so an old one gets the old variables too.

    It still gets the flags, because a container may bring a newer libcuda, and CUDA 13 has dropped those variables.
    `cuda` is the driver's version of CUDA. A flag that it does not know might void the others.
    """
    if driver is None or driver >= _FIRST_DRIVER_WITH_ALL_FLAGS:
        newest = ",skip_tensor_memory" * (cuda >= _FIRST_CUDA_WITH_TENSOR_MEMORY)
        return {"CUDA_COREDUMP_GENERATION_FLAGS": f"{_DUMP_FLAGS},skip_constbank_memory{newest}"}
    return {
        "CUDA_COREDUMP_GENERATION_FLAGS": _DUMP_FLAGS,
        "CUDA_ENABLE_LIGHTWEIGHT_COREDUMP": "1",
        "CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION": "0",
    }


def _light_dump_here(with_code: bool) -> dict[str, str]:
    """Starting NVML would delay the job, so it is asked only about a driver that may be new enough."""
    driver = driver_major()
    cuda = nvml.query("nvmlSystemGetCudaDriverVersion") if (driver or 0) > _DRIVER_OF_CUDA_13_2 else None
    variables = light_dump(driver, cuda or 0)
    return {name: value.removeprefix(_WITHOUT_CODE * with_code) for name, value in variables.items()}


def _line_tables() -> dict[str, str]:
    """For kernels that are compiled at run time. torch would not rebuild an extension for a flag that only nvcc sees.

    So it builds in a folder of gpudoctor's, and the user's own builds stay as they are.
    """
    added = {protocol.LINE_TABLES_VARIABLE: "1"}
    if find_tool("nvcc"):
        added["NVCC_APPEND_FLAGS"] = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo".strip()
        if "TORCH_EXTENSIONS_DIR" not in os.environ:
            added["TORCH_EXTENSIONS_DIR"] = str(cache_folder() / "torch-extensions")
    return added


class Workspace:
    """`folder` is kept, and may be on a shared file system. `scratch` is temporary and on this machine.

    The probe's events go to `probe`, inside `folder`, so that they are there even if everything is killed. Mapped files
    and pipes go to `scratch`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.is_in_use = False  # by background work, which still needs the folders that its environment names
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="gpudoctor-")).absolute()
            self._link_dumps()
        except OSError as error:
            raise DoctorError(f"No temporary folder can be made: {error.strerror}.", "Set TMPDIR.") from None
        self.probe = self.scratch
        with ignoring(log, f"prepare {folder}", OSError):
            (folder / DUMP_FOLDER).mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
            (folder / protocol.PROBE_FOLDER).mkdir(mode=0o700, exist_ok=True)
            self.probe = self.folder / protocol.PROBE_FOLDER

    def repair(self) -> None:
        """Make `scratch` again if TMPDIR has been emptied, by tmpwatch or by the job."""
        with ignoring(log, f"make {self.scratch} again", OSError):
            if not self.scratch.exists():
                self.scratch.mkdir(mode=0o700)
                self._link_dumps()

    def close(self) -> None:
        shutil.rmtree(self.folder / protocol.PROBE_FOLDER, ignore_errors=True)
        if not self.is_in_use:
            shutil.rmtree(self.scratch, ignore_errors=True)
            with ignoring(log, "remove the folder for dumps", OSError):
                (self.folder / DUMP_FOLDER).rmdir()

    def dump_pipe(self, pid: int | str) -> Path:
        return self.scratch / f"{pid}.pipe"

    def dumps(self) -> dict[int, Path]:
        with ignoring(log, "list the dumps", OSError):
            paths = (self.folder / DUMP_FOLDER).glob("*.core")
            return {int(path.stem): path for path in paths if path.stem.isdigit()}
        return {}

    def handled_at(self, pid: int, number: int) -> list[float]:
        """When the probe lately saw that process call its handler for that signal."""
        path = self.scratch / protocol.HANDLED_SIGNALS_FILE
        with ignoring(log, "read which signals were handled", OSError, ValueError), path.open("rb") as file:
            file.seek(max(path.stat().st_size - _RECENT_SIGNALS_BYTES, 0))
            return [float(line.split()[-1]) for line in file if line.startswith(f"{pid} {number} ".encode())]
        return []

    def environment(self, settings: Settings) -> dict[str, str]:
        """What to add to the supervisor's own environment. The variables in `settings` have the last word."""
        given = {name: value for name, value in settings.environment.items() if name != "PYTHONPATH"}
        return {**self._for_the_probe(settings), **self._for_the_gpu(settings), **given}

    def _link_dumps(self) -> None:
        """The driver expands `%` in a path and limits its length."""
        (self.scratch / DUMP_FOLDER).symlink_to(self.folder / DUMP_FOLDER)

    def _for_the_probe(self, settings: Settings) -> dict[str, str]:
        paths = filter(
            None, (str(PROBE / "boot"), settings.environment.get("PYTHONPATH", os.environ.get("PYTHONPATH")))
        )
        added = {
            "PYTHONPATH": os.pathsep.join(paths),
            protocol.FOLDER_VARIABLE: str(self.probe),
            protocol.LOCAL_FOLDER_VARIABLE: str(self.scratch),
        }
        with ignoring(log, "identify this machine", OSError):
            added[protocol.MACHINE_VARIABLE] = Path(protocol.BOOT_ID).read_text().strip()
        if not settings.passthrough and "PYTHONUNBUFFERED" not in os.environ:
            # In a pipe Python would hold its output back, and lose it to a kill.
            added["PYTHONUNBUFFERED"] = added[protocol.LINE_BUFFERED_VARIABLE] = _OUR_UNBUFFERED
        if settings.stall is not None:
            added[protocol.STALL_VARIABLE] = str(settings.stall)
        return added

    def _for_the_gpu(self, settings: Settings) -> dict[str, str]:
        if settings.backend == "cpu":
            return {protocol.BACKEND_VARIABLE: "cpu", "TRITON_INTERPRET": "1"}
        added = {protocol.MPS_VARIABLE: "1"} if mps.is_active({**os.environ, **settings.environment}) else {}
        if settings.guard:
            added.update({protocol.GUARD_VARIABLE: settings.guard, protocol.LIBRARY_VARIABLE: str(guard_library())})
            added.update({name: value for name, value in _WITHOUT_POOLS.items() if name not in os.environ})
        if settings.guard and settings.poison:
            added[protocol.POISON_VARIABLE] = "1"
        if settings.blocking:
            added.update({protocol.BLOCKING_VARIABLE: "1", "CUDA_LAUNCH_BLOCKING": "1"})
        if settings.memory_history:
            added[protocol.MEMORY_HISTORY_VARIABLE] = "1"
        if settings.deep:
            added.update(_line_tables())
        if settings.sanitize:
            added[protocol.SANITIZED_VARIABLE] = "1"
        if settings.arms_dump:
            added.update(
                CUDA_ENABLE_COREDUMP_ON_EXCEPTION="1",
                CUDA_COREDUMP_FILE=str(self.scratch / DUMP_FOLDER / "%p.core"),
                **_light_dump_here(settings.replay),
                CUDA_ENABLE_USER_TRIGGERED_COREDUMP="1",
                CUDA_COREDUMP_PIPE=str(self.dump_pipe("%p")),
            )
        return added
