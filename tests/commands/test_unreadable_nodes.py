"""A node that cannot be read is a missing node, however the job is opened."""

import ctypes
import json
import os
import shutil
import time

import pytest
from doctor import doctor
from saved_jobs import quick_environment, save_node  # noqa: F401

from gpudoctor.commands.saved_jobs import find_job
from gpudoctor.errors import DoctorError

DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:90]),
    "empty": lambda file: file.write_text(""),
    "zeroed": lambda file: file.write_bytes(bytes(500)),
    "newer": lambda file: file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99})),
    "mistyped": lambda file: file.write_text(json.dumps({**json.loads(file.read_text()), "attempts": 3})),
    "dead link": lambda file: (file.unlink(), file.symlink_to("gone")),
    "pipe": lambda file: (file.unlink(), os.mkfifo(file)),
}


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def nodes(shared):
    return [save_node(shared, number, time.time() - 50) for number in range(3)]


def without_roots_rights():
    """Root reads any file, so the child gives up CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH."""
    for capability in (1, 2):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP


def misses_a_node(*names, **options):
    done = doctor("explain", "--json", *names, **options)
    results = done.json["results"]
    assert done.status == 2 and not any(result["outcome"] for result in results)
    return sum("A node is missing" in result["unable"] for result in results)


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_any_damage_makes_a_missing_node(shared, nodes, damage):
    damage(nodes[2] / "run.json")
    assert find_job(shared).missing_names == find_job(nodes[0]).missing_names == [nodes[2].name]


@pytest.mark.slow
def test_every_way_of_opening_the_job_misses_it(tmp_path, shared, nodes):
    DAMAGES["cut"](nodes[2] / "run.json")
    assert "A node is missing" in doctor("report", shared, "--bundle", tmp_path / "bug.zip").stdout
    assert misses_a_node(shared, tmp_path / "bug.zip", shutil.make_archive(shared, "zip", shared)) == 3
    assert misses_a_node(*nodes) == misses_a_node(*(node / "run.json" for node in nodes)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("closed", ["", "run.json"])
def test_a_node_without_permission_is_missing(shared, nodes, closed):
    (nodes[2] / closed).chmod(0)
    try:
        assert misses_a_node(shared, preexec_fn=without_roots_rights)
        assert misses_a_node(*nodes, preexec_fn=without_roots_rights)
    finally:
        (nodes[2] / closed).chmod(0o700)


def test_a_renamed_node_is_missing_whatever_its_times(shared, nodes):
    damaged = nodes[2].rename(shared / "third")
    DAMAGES["empty"](damaged / "run.json")
    for path in (damaged, *damaged.iterdir()):
        os.utime(path, (0, 0))
    assert find_job(shared).missing_names == ["third"]


def test_a_slurm_step_with_no_ranks_misses_its_node(shared):
    nodes = [save_node(shared, number, time.time() - 50, ranks=[], job="5.0") for number in range(2)]
    DAMAGES["empty"](nodes[1] / "run.json")
    assert find_job(shared).missing_names == [nodes[1].name]


def test_an_earlier_damaged_run_is_passed_over_and_a_later_one_is_not(shared, nodes):
    DAMAGES["empty"](save_node(shared, 3, time.time() - 3 * 86400) / "run.json")
    assert find_job(shared).missing_names == []
    later = save_node(shared, 4, time.time() + 3 * 86400)
    DAMAGES["empty"](later / "run.json")
    with pytest.raises(DoctorError, match=f"The latest run is {later}"):
        find_job(shared)
