"""A copy or an archive changes the times of a job's files, and must not change its diagnosis."""

import os
import time

import pytest
from doctor import doctor

from gpudoctor.evidence import saved_run
from gpudoctor.evidence.run import Attempt, Process, Run
from gpudoctor.supervise import store

JOB_S = 100
DAY_S = 86400


def began(shared, *logs):
    """A folder as a killed supervisor leaves it, with an attempt for each log."""
    folder = store.new_folder("torchrun train.py", shared)
    for number, log in enumerate(logs or ["step 1\n"], 1):
        (folder / f"{number}-plain").mkdir()
        (folder / f"{number}-plain" / saved_run.LOG_FILE).write_text(log)
    return folder


def healthy_node(shared, rank=0):
    folder, now = began(shared), time.time()
    worker = Process(7, "h", rank, ended_at=now + JOB_S, finished=True)
    attempt = Attempt(folder="1-plain", started=now, seconds=JOB_S, ending="exit", status=0, processes=(worker,))
    saved_run.save(Run("torchrun train.py", ("--", "torchrun", "train.py"), (attempt,), started=now), folder)
    return folder


def move_file_times(folder, seconds):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (path.stat().st_mtime + seconds,) * 2)


@pytest.fixture
def clock(monkeypatch):
    """Names the next folders as a node would, that many seconds from now and hours east of UTC."""
    strftime = time.strftime

    def set_clock(seconds=0, hours_east=0):
        offset = seconds + hours_east * 3600
        monkeypatch.setattr(time, "strftime", lambda form: strftime(form, time.gmtime(time.time() + offset)))

    return set_clock


@pytest.mark.parametrize("hours_east", [0, -8, 5.75])
@pytest.mark.parametrize("moved_s", [0, DAY_S, -DAY_S])
def test_a_node_that_never_saved_is_missed_whatever_the_files_times(tmp_path, clock, hours_east, moved_s):
    clock(hours_east=hours_east)
    healthy_node(tmp_path)
    killed = began(tmp_path)
    move_file_times(tmp_path, moved_s)
    done = doctor("explain", "--json", tmp_path)
    assert (done.status, done.result["outcome"]) == (2, None)
    assert "A node is missing" in done.result["unable"] and killed.name in done.result["unable"]


def test_a_node_in_another_time_zone_is_missed_by_its_files_times(tmp_path, clock):
    healthy_node(tmp_path)
    clock(hours_east=-11.5)
    began(tmp_path)
    assert "A node is missing" in doctor("explain", "--json", tmp_path).result["unable"]


@pytest.mark.parametrize("later_s", [JOB_S + 0.01, 3600, -300])
def test_another_jobs_unsaved_run_is_no_missing_node(tmp_path, clock, later_s):
    clock()
    healthy_node(tmp_path)
    clock(later_s)
    began(tmp_path)
    move_file_times(tmp_path, DAY_S)
    assert [result["outcome"] for result in doctor("explain", "--json", tmp_path).json["results"]] == ["ok", None]


def test_one_nodes_folder_leads_to_the_others_whatever_the_files_times(tmp_path):
    first = healthy_node(tmp_path)
    healthy_node(tmp_path, rank=1)
    move_file_times(tmp_path, -DAY_S)
    assert "This merges the 2 runs" in doctor("report", first).stdout


def test_an_unsaved_run_is_judged_by_its_last_attempt_whichever_was_copied_last(tmp_path):
    raised = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\nKeyError: 0\n'
    folder = began(tmp_path, *["step 1\n"] * 9, raised)
    move_file_times(folder / "9-plain", DAY_S)
    assert doctor("explain", "--json", folder).result["exception"] == "KeyError"
