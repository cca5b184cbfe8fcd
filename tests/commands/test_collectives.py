"""`explain` on real dumps of torch's flight recorder, and `run` on real gloo ranks."""

import gzip
import json
import os
import pickle
import shutil

import pytest
from doctor import FIXTURES, doctor, impatient, line_of, stall_report
from torch_jobs import COLLECTIVES, three_ranks, three_running_ranks

DUMPS = FIXTURES / "collectives"


def calls(result):
    return [
        (each["ranks"], each["late"], each["kind"], (each["at"] or {}).get("line")) for each in result["collectives"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, expected",
    [
        ("late", [([1], True, "barrier", 73), ([0, 2], False, "all_reduce", 63)]),
        ("late-json", [([1], True, "barrier", None), ([0, 2], False, "all_reduce", None)]),
        ("chain", [([1], True, "barrier", 73), ([0], False, "all_reduce", 63)]),
        ("nccl-late", [([1], True, "barrier", 73), ([0, 2], False, "all_reduce", 63)]),
        ("nccl-size", [([1], False, "all_reduce", 63), ([0, 2], False, "all_reduce", 63)]),
        # Two of its ranks aborted after gpudoctor had ended their contexts.
        ("nccl-collective", [([1], False, "broadcast", 61), ([0, 2], False, "all_reduce", 63)]),
        ("timed-out", [([1], False, "broadcast", 61), ([0, 2], False, "all_reduce", 63)]),
    ],
)
def test_real_dumps_name_the_rank_and_the_lines(name, expected):
    result = doctor("explain", "--json", DUMPS / name).result
    outcome = "error" if name == "nccl-size" else "hang"  # NCCL itself ended that job
    assert (result["outcome"], result["rank"], calls(result)) == (outcome, 1, expected)


def test_a_truncated_message_is_an_error_and_its_receiver_is_not_blamed(tmp_path):
    """In the log alone, and in a run that has no records of the ranks' calls."""
    shutil.copytree(DUMPS / "nccl-size", tmp_path / "run")
    run = json.loads((tmp_path / "run/run.json").read_text())
    for process in run["attempts"][0]["processes"]:
        process["trace"] = None
    (tmp_path / "run/run.json").write_text(json.dumps(run))
    for path, words in [("run/1-plain/output.log", "message truncated"), ("run", "disagree on a size")]:
        result = doctor("explain", "--json", tmp_path / path).result
        assert (result["outcome"], result["rank"]) == ("error", None) and words in result["message"]


def test_the_dumps_of_unequal_ranks_are_ok():
    assert doctor("explain", "--json", *(DUMPS / "healthy").iterdir()).result["outcome"] == "ok"


def test_dumps_may_be_packed_saved_by_windows_and_spread_over_folders(tmp_path):
    forms = [
        gzip.compress((DUMPS / "late/trace_rank_0").read_bytes()),
        (DUMPS / "late-json/trace_rank_1.json").read_text().encode("utf-16"),
        (DUMPS / "late/trace_rank_2").read_bytes(),
    ]
    for rank, data in enumerate(forms):
        (tmp_path / f"node{rank}").mkdir()
        (tmp_path / f"node{rank}" / f"rank{rank}_step500.dump").write_bytes(data)
        (tmp_path / f"node{rank}" / "optimizer.pkl").write_bytes(pickle.dumps({"step": 500}))
    done = doctor("explain", *tmp_path.iterdir())
    assert (done.status, done.stderr) == (0, "")
    assert "Rank 1 is late for the all_reduce that ranks 0, 2 called." in done.stdout


@pytest.mark.parametrize("length", [0, 900])
def test_a_damaged_dump_is_named_and_its_rank_is_not_blamed(tmp_path, length):
    shutil.copytree(DUMPS / "late", tmp_path / "job")
    os.truncate(tmp_path / "job/trace_rank_1", length)
    done = doctor("explain", "--json", tmp_path / "job")
    assert done.status == 2 and "trace_rank_1: It is" in done.stderr
    result = done.json["results"][-1]
    assert (result["outcome"], result["rank"]) == ("hang", None) and "no dump of rank 1" in result["notes"][0]


def test_a_pickle_that_calls_a_function_is_refused_and_not_run(tmp_path):
    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"pg_config": Calls()}))
    done = doctor("explain", tmp_path / "trace_0")
    assert done.status == 2 and "more than plain data" in done.stderr and not (tmp_path / "made").exists()


def test_a_dump_whose_rank_is_unknown_is_refused():
    done = doctor("explain", "-", input=(DUMPS / "late/trace_rank_0").read_bytes())
    assert done.status == 2 and "trace_rank_0" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "how, rank, expected",
    [
        ("collective", 1, [([1], "broadcast", "# the odd call"), ([0, 2], "all_reduce", "# the usual call")]),
        ("chain", 1, [([0], "all_reduce", "# the usual call"), ([2], "all_reduce", "no fault of its own")]),
        ("receives", 2, [([0], "all_reduce", "# the usual call")]),
    ],
)
def test_a_stall_gives_each_ranks_call(tmp_path, how, rank, expected):
    result = three_ranks(tmp_path, ["gloo", how, "120"], ["--stall", "6"]).result
    assert (result["outcome"], result["rank"]) == ("hang", rank)
    made = sorted((ranks, kind, line) for ranks, late, kind, line in calls(result) if not late)
    assert made == sorted((ranks, kind, line_of(COLLECTIVES, text)) for ranks, kind, text in expected)
    assert [each["rank"] for each in result["hang"]["processes"] if each["odd_one_out"]] == [rank]
    assert doctor("explain", "--json", tmp_path).result["collectives"] == result["collectives"]
    doctor("report", "--bundle", tmp_path / "job.zip", result["run_dir"])
    assert calls(doctor("explain", "--json", tmp_path / "job.zip").result) == calls(result)


@pytest.mark.slow
def test_a_timeout_gives_the_line_at_which_the_others_waited(tmp_path):
    result = three_ranks(tmp_path, ["gloo", "late", "3"]).result
    assert result["outcome"] == "hang" and result["rank"] in (
        1,
        None,
    )  # the launcher may stop a rank before its timeout
    [(ranks, *call)] = calls(result)
    assert 1 not in ranks and call == [False, "all_reduce", line_of(COLLECTIVES, "# the usual call")]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["size", "dtype"])
def test_the_rank_that_gloo_aborts_is_not_blamed_for_anothers_tensor(tmp_path, how):
    result = three_ranks(tmp_path, ["gloo", how, "60"]).result
    assert result["outcome"] == "error" and result["rank"] in (1, None) and how in result["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "how, outcome, rank",
    [("healthy", "ok", None), ("raises", "error", 1), ("faults", "crash", 1), ("killed", "crash", 1)],
)
def test_the_records_change_no_other_verdict(tmp_path, how, outcome, rank):
    result = three_ranks(tmp_path, ["gloo", how, "60"]).result
    assert (result["outcome"], result["rank"], result["collectives"]) == (outcome, rank, [])


@pytest.mark.slow
def test_a_late_rank_is_named_by_the_report_of_a_stall_and_by_attach():
    with three_running_ranks(["gloo", "late", "300"], under=[*impatient(6), "run", "--"]) as (job, pids):
        report = stall_report(job.stdout)
        assert f"Odd one out   rank 1, process {pids[1]}" in report and "time.sleep(timeout_s + 6)" in report
        result = doctor("attach", "--json", "--seconds=2", job.pid).result
        assert (result["outcome"], result["rank"], result["pid"], result["kernel"]) == ("hang", 1, pids[1], None)
