"""`replay` and `report --reproducer` on a launch that was saved on an H100, with a stand-in for the driver."""

import getpass
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from doctor import FIXTURES, PROGRAMS, doctor

from gpudoctor.system.toolkit import find_tool

BAD = 123456789
pytestmark = pytest.mark.skipif(bool(find_tool("compute-sanitizer")), reason="the sanitizer cannot use the stand-in")


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["cc", "-shared", "-fPIC", PROGRAMS / "stand_in_replay.c", "-o", folder / "libcuda.so.1"], check=True
    )
    return folder


@pytest.fixture
def run(tmp_path, stand_in_driver):
    return shutil.copytree(FIXTURES / "runs" / "plain-cuda", tmp_path / "run")


@pytest.fixture
def launch(run):
    return run / "1-plain" / "launch"


def edit(file, **changes):
    data = json.loads(file.read_text())
    data.get("run", data).update(changes)
    file.write_text(json.dumps(data))


def refused(finished, words):
    assert (finished.status, finished.stdout) == (2, "") and words in " ".join(finished.stderr.split()), finished


def test_it_faults_again_and_the_bad_value_is_proved(run):
    finished = doctor("replay", "--json", run)
    [bad] = finished.result["bad_values"]
    assert (finished.status, finished.result["replay"]["reproduced"]) == (1, True)
    assert (bad["tensor"], bad["index"], bad["value"], bad["confirmed"]) == ("argument 1", [17], BAD, True)


def test_a_launch_that_passes_says_what_that_leaves(run, launch):
    (launch / "memory.bin").write_bytes(bytes(256))
    finished = doctor("replay", run)
    assert finished.status == 0 and "a race" in finished.stdout and "Bad value" not in finished.stdout


def test_another_architecture(run):
    refused(doctor("replay", run, env={"STAND_IN_MAJOR": "8"}), "compiled for sm_90, and this machine has sm_80")


def test_a_run_with_no_launch():
    refused(doctor("replay", FIXTURES / "runs" / "wild"), "has no saved launch")


@pytest.mark.parametrize("name", ["launch.json", "kernel.cubin.gz", "memory.bin"])
def test_a_file_that_is_cut_short(launch, name):
    (launch / name).write_bytes((launch / name).read_bytes()[:100])
    refused(doctor("replay", launch), "Copy the folder again")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, words",
    [
        ({"format": 2}, "Upgrade gpudoctor"),
        ({"grid": [0, 1, 1]}, "its grid"),
        ({"arguments": "00"}, "its parameters"),
        ({"mappings": [[4096, 1 << 50]]}, "it maps over"),
        ({"edits": [[8, "00"]]}, "an edit lies outside"),
        ({"contents": "none"}, "is damaged"),
    ],
)
def test_a_launch_that_cannot_be_right(launch, change, words):
    edit(launch / "launch.json", **change)
    refused(doctor("replay", launch), words)


def test_the_reproducer_is_small_holds_one_element_and_runs_alone(run, tmp_path):
    edit(run / "run.json", user=getpass.getuser(), home=os.environ.get("HOME"))
    made = doctor("report", run, "--reproducer", tmp_path / "bug")
    assert made.status == 0 and "4 bytes of argument 1" in " ".join(made.stderr.split()), made.stderr
    assert json.loads((tmp_path / "bug" / "launch.json").read_text())["grid"] == [18, 1, 1]
    ran = subprocess.run(
        [sys.executable, "-I", "-S", tmp_path / "bug" / "reproduce.py"], capture_output=True, text=True
    )
    assert ran.returncode == 1 and "illegal memory access" in ran.stdout
    refused(doctor("report", run, "--reproducer", tmp_path / "bug"), "is not empty")


def test_another_persons_launch_is_not_run_for_a_reproducer(run, tmp_path):
    edit(run / "run.json", user="another-user")
    refused(doctor("report", run, "--reproducer", tmp_path / "bug"), "another person's")
    assert not (tmp_path / "bug").exists()


@pytest.mark.slow
def test_tensors_enter_a_bundle_only_on_request(run, tmp_path):
    plain, full = tmp_path / "plain.zip", tmp_path / "full.zip"
    assert doctor("report", run, "--bundle", plain).status == 0
    assert not [name for name in zipfile.ZipFile(plain).namelist() if "launch" in name]
    refused(doctor("replay", plain), "--include-launch")
    assert doctor("report", run, "--bundle", full, "--include-launch").status == 0
    assert doctor("replay", "--json", full).result["bad_values"][0]["value"] == BAD


def test_a_launch_is_found_by_its_file_and_in_a_zip_of_its_folder(launch, tmp_path):
    archive = shutil.make_archive(tmp_path / "bug", "zip", launch.parent, launch.name)
    for name in (launch / "launch.json", archive):
        assert doctor("replay", "--json", name).result["bad_values"][0]["value"] == BAD


def test_a_damaged_run_does_not_cost_its_launch(run, tmp_path):
    (run / "run.json").write_text("{")
    assert doctor("replay", shutil.make_archive(tmp_path / "bug", "zip", run)).status == 1


def test_damage_to_a_zip_is_told_in_the_users_own_names(run, launch, tmp_path):
    (launch / "launch.json").write_text("{")
    archive = shutil.make_archive(tmp_path / "bug", "zip", run)
    refused(doctor("replay", archive), "bug.zip/1-plain/launch/launch.json cannot be read")
    os.truncate(archive, 1000)
    refused(doctor("replay", archive), "cut short")
