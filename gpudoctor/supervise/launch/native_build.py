"""Compile the libraries in probe/native on first use, and keep them."""

import atexit
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpudoctor.errors import DoctorError, ignoring
from gpudoctor.evidence.recorder.data import Unrecorded

log = logging.getLogger(__name__)
SOURCE = Path(__file__).resolve().parents[2] / "probe" / "native"
DRIVER_NAME = "libcuda.so.1"
# Exceptions pass through the guard allocator: it throws torch's out-of-memory error.
_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fexceptions", "-fvisibility=hidden", "-fno-plt")
# driver.c relies on this run path.
_RECORDER_FLAGS = (f"-Wl,-soname,{DRIVER_NAME},-rpath,$ORIGIN,--enable-new-dtags,-z,nodelete",)
_NEWEST_CALL_NEEDED = "cuFuncGetParamInfo"
_RECORDED_PROCESSORS = ("x86_64", "aarch64")
_RTLD_DI_LINKMAP = 2
_DYNAMIC_SYMBOLS = 11
_SYMBOL = struct.Struct("<IBxH16x")
_MACRO_BY_SYMBOL_TYPE = {1: "DATA", 2: "JUMP", 10: "JUMP"}
# A debugger looks these up by name in every library, and must find the driver's own.
_NOT_FORWARDED = ("cudbg", "gpudoctor_", "_")


class RecorderUnavailable(Exception):
    """The program will run unrecorded."""

    def __init__(self, reason: Unrecorded) -> None:
        super().__init__(reason)
        self.reason = reason


@functools.cache
def guard_library() -> Path:
    sources = _sources("guard", "*.c")
    return _built("guard", "", lambda folder: _compile("guard", folder / "guard.so", sources)) / "guard.so"


def recorder_folder() -> Path:
    """A folder whose libcuda.so.1 is the recorder, with the exports of this machine's driver."""
    driver = _driver_path()
    if platform.machine() not in _RECORDED_PROCESSORS or platform.libc_ver()[0] != "glibc":
        raise RecorderUnavailable("platform")
    short_name = driver.with_name("libcuda.so")  # Numba asks for this one first

    def build(folder: Path) -> None:
        (folder / "exports.h").write_text("".join(_exports(driver)))
        _compile("recorder", folder / DRIVER_NAME, (*_RECORDER_FLAGS, f"-I{folder}", *recorder_as_one_unit()))
        if short_name.exists() and short_name.samefile(driver):
            (folder / short_name.name).symlink_to(DRIVER_NAME)

    try:
        status = driver.stat()
        folder = _built("recorder", repr((str(driver.resolve()), status.st_size, status.st_mtime)), build)
    except (DoctorError, OSError) as error:
        log.debug("could not build the recorder: %s", error)
        raise RecorderUnavailable("no-compiler") from None
    # The loader would fail on a folder that is mounted noexec, and splits its path at these characters.
    if os.statvfs(folder).f_flag & os.ST_NOEXEC or set(":;$") & set(str(folder)):
        raise RecorderUnavailable("unusable-cache")
    return folder


def recorder_as_one_unit() -> list[str | Path]:
    """The compiler's arguments. A launch can then be inlined across files, with no need of a linker that does it."""
    *included, last = _sources("recorder", "*.c")
    return [*(word for each in included for word in ("-include", each)), last]


def _driver_path() -> Path:
    """Loading the driver neither starts CUDA nor touches a GPU."""
    try:
        driver = ctypes.CDLL(DRIVER_NAME)
    except OSError:
        raise RecorderUnavailable("no-driver") from None
    if not hasattr(driver, _NEWEST_CALL_NEEDED):
        raise RecorderUnavailable("old-driver")
    link_map = ctypes.POINTER(ctypes.c_char_p)()  # its second word is the library's path
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(driver._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    return Path(os.fsdecode(link_map[1] or b""))


def _exports(driver: Path) -> Iterator[str]:
    from gpudoctor.evidence.coredump.elf import Elf, mapped

    with mapped(driver) as data:
        elf = Elf(data)
        found = {
            elf.string(elf.section(table.link), name): _MACRO_BY_SYMBOL_TYPE.get(info & 0xF)
            for table in elf.of_kind(_DYNAMIC_SYMBOLS)
            for name, info, section in _SYMBOL.iter_unpack(elf.read(table, 0, table.size))
            if section
        }
    names = sorted(
        name for name in found if found[name] and name.isidentifier() and not name.startswith(_NOT_FORWARDED)
    )
    if _NEWEST_CALL_NEEDED not in names:
        raise OSError(f"the exports of {driver} cannot be read")
    return (f"{found[name]}({index}, {name})\n" for index, name in enumerate(names))


def _built(part: str, identity: str, build: Callable[[Path], None]) -> Path:
    """The folder that `build` has filled, whole or not at all, even when many runs start at once."""
    # A home folder may be shared by machines with different processors and C libraries.
    digest = hashlib.sha256(repr((identity, _FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in _sources(part, "*.[ch]"):
        digest.update(source.read_bytes())
    folder = cache_folder() / f"{part}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
            draft = Path(drafts) / folder.name
            draft.mkdir()
            build(draft)
            with ignoring(log, "keep a library that another run has built too", OSError):
                draft.rename(folder)
    return folder


def _sources(part: str, pattern: str) -> list[Path]:
    return sorted([*SOURCE.glob(pattern), *(SOURCE / part).glob(pattern)])


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "gpudoctor"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _temporary_cache()
    return folder


@functools.cache
def _temporary_cache() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpudoctor-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _compile(part: str, library: Path, arguments: Sequence[str | Path]) -> None:
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), "cc")
    compiler = shlex.split(os.environ.get("CC", "")) or [found]
    command = [*compiler, *_FLAGS, *map(str, arguments), "-o", str(library), "-ldl", "-lpthread"]
    advice = "Install gcc or clang, or name a C compiler in CC."
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise DoctorError(
            f"Guard pages need a C compiler, and {command[0]} cannot run: {error.strerror}.", advice
        ) from None
    if result.returncode or not library.exists():
        said = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
        raise DoctorError(f"The {part} library did not compile with {command[0]}: {said}.", advice)
