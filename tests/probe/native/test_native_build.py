"""The C as a library: the driver that it loads, its threads under the sanitizers, and its warnings."""

import os
import shutil
import subprocess
from collections import Counter

import pytest
from doctor import PROGRAMS

from gpudoctor.evidence.recorder.files import Kind, read_recording
from gpudoctor.supervise.launch.native_build import SOURCE, recorder_as_one_unit

WHICH_DRIVER = """
#include <stdio.h>
#include <string.h>
int cuInit(unsigned);
int main(void) {
    char line[999];
    cuInit(0);
    for (FILE *maps = fopen("/proc/self/maps", "r"); fgets(line, sizeof line, maps);)
        if (strstr(line, "libcuda") && strstr(line, "r-xp") && !strstr(line, "/recorder-"))
            printf("%s", strchr(line, '/'));
}
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["library path", "run path", "both"])
def test_a_program_built_against_the_recorder_gets_the_driver_that_it_would_alone(
    where, recorded, recorder_library, recordable_driver_folder
):
    own = shutil.copytree(recordable_driver_folder, recorded.folder / "compat")
    (recorded.folder / "which.c").write_text(WHICH_DRIVER)
    flags = [
        f"-L{recorder_library}",
        "-l:libcuda.so.1",
        *[f"-Wl,-rpath,{own},--enable-new-dtags"] * (where != "library path"),
    ]
    subprocess.run(["cc", "which.c", *flags, "-o", "which"], cwd=recorded.folder, check=True)
    path = {
        "library path": f"/nowhere:{own}:{recordable_driver_folder}",
        "run path": "/nowhere",
        "both": recordable_driver_folder,
    }[where]

    def driver_with(path):
        return subprocess.check_output(
            [recorded.folder / "which"], env={**recorded.environment, "LD_LIBRARY_PATH": path}, text=True
        )

    expected = recordable_driver_folder if where == "both" else own
    assert driver_with(f"{recorder_library}:{path}") == driver_with(str(path)) == f"{expected}/libcuda.so.1\n"


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_threads_and_forks_under_the_sanitizers(sanitizer, tmp_path, recorder_library, recordable_driver_folder):
    folder = tmp_path / "recorder-sanitized"
    folder.mkdir()
    shutil.copy(recorder_library / "exports.h", folder)
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-g", "-O1"]
    library = [
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        f"-I{folder}",
        "-Wl,-soname,libcuda.so.1,-rpath,$ORIGIN,--enable-new-dtags",
    ]
    subprocess.run(["cc", *flags, *library, *recorder_as_one_unit(), "-o", folder / "libcuda.so.1"], check=True)
    subprocess.run(
        ["cc", *flags, PROGRAMS / "hammer_recorder.c", folder / "libcuda.so.1", "-o", tmp_path / "hammer"], check=True
    )
    environment = {
        "LD_LIBRARY_PATH": f"{folder}:{recordable_driver_folder}",
        "GPUDOCTOR_RECORDER_DIR": str(tmp_path),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    # The thread sanitizer of gcc 12 cannot cope with the wider address randomisation of newer kernels.
    command = [
        *(["setarch", "-R"] if subprocess.run(["setarch", "-R", "true"]).returncode == 0 else []),
        tmp_path / "hammer",
    ]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    launches = [each for each in read_recording(tmp_path, int(done.stdout)).records if each.kind == Kind.LAUNCH]
    rounds = [(each.thread, *(word.value for _, word in each.shape.words())) for each in launches]
    assert (
        len(launches) > 10_000 and max(Counter(rounds).values()) == 1 and (99, 99) not in {each[1:] for each in rounds}
    )
    assert all(
        each.shape.function.symbol == ("shared" if round_ % 2 else "own")
        for each, (_, _, round_) in zip(launches, rounds, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("part", ["guard", "recorder"])
def test_it_compiles_with_warnings_as_errors(part, tmp_path, recorder_library):
    flags = [
        "-O2",
        "-std=gnu11",
        "-shared",
        "-fPIC",
        "-Wall",
        "-Wextra",
        "-Wshadow",
        "-Werror",
        f"-I{recorder_library}",
    ]
    sources = recorder_as_one_unit() if part == "recorder" else [SOURCE / "common.c", *(SOURCE / part).glob("*.c")]
    done = subprocess.run(["cc", *flags, *sources, "-o", tmp_path / "library"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
