"""Three NCCL ranks on one card. Their kernels that wait end at the job's own timeout, if nothing ends them before."""

import os
import signal
import time

import pytest
from doctor import PROGRAMS, doctor, impatient, is_running, line_of, stall_report
from torch_jobs import COLLECTIVES, spare_port, three_ranks, three_running_ranks

from gpudoctor.evidence.collectives.ras import LocalJob, Peer, read_ras_reply
from gpudoctor.supervise.monitor import ras

USUAL, ODD = (line_of(COLLECTIVES, f"# the {which} call") for which in ("usual", "odd"))


@pytest.fixture(autouse=True)
def _own_ras_port(monkeypatch):
    monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{spare_port()}")


def calls(result):
    return [(each["ranks"], each["kind"], each["size"], each["at"]["line"]) for each in result["collectives"]]


def stalled(tmp_path, how, may_abort=False):
    done = three_ranks(tmp_path, ["nccl", how, "12"], ["--stall", "3"])
    outcome = "error" if may_abort and not done.result["hang"] else "hang"
    assert (done.result["outcome"], done.result["rank"], done.result["kernel"]) == (outcome, 1, None), done.stdout
    return done.result


def test_a_late_rank_is_named(tmp_path):
    result = stalled(tmp_path, "late")
    assert result["collectives"][0]["late"] and calls(result)[1:] == [([0, 2], "all_reduce", 1 << 18, USUAL)]
    [odd] = [each for each in result["hang"]["processes"] if each["odd_one_out"]]
    assert odd["at"]["line"] == line_of(COLLECTIVES, "time.sleep(timeout_s + 6)")


def test_a_rank_with_another_size_is_named(tmp_path):
    expected = [([1], "all_reduce", 1 << 22, USUAL), ([0, 2], "all_reduce", 1 << 18, USUAL)]
    # NCCL's "message truncated" may end the job before the stall does.
    assert calls(stalled(tmp_path, "size", may_abort=True)) == expected


def test_a_rank_in_another_collective_is_named(tmp_path):
    expected = [([1], "broadcast", 1 << 18, ODD), ([0, 2], "all_reduce", 1 << 18, USUAL)]
    assert calls(stalled(tmp_path, "collective")) == expected


def test_a_rank_that_faults_is_named_before_those_that_wait_for_it(tmp_path):
    result = three_ranks(tmp_path, ["nccl", "faults", "20"]).result
    assert (result["outcome"], result["rank"], result["kernel"]["name"]) == ("illegal-access", 1, "put_one")
    assert result["kernel"]["line"] == line_of(PROGRAMS / "faults.py", "tl.store(target + index")
    assert result["launched_at"]["line"] == line_of(COLLECTIVES, "# the bad launch")
    assert {victim["rank"] for victim in result["victims"]} <= {0, 2}


def test_a_rank_that_is_killed_is_named(tmp_path):
    result = three_ranks(tmp_path, ["nccl", "killed", "20"]).result
    assert (result["outcome"], result["rank"], result["kernel"]) == ("crash", 1, None)
    assert "SIGKILL" in result["message"]
    reached = [frame["line"] for frame in result["last_launch"]["launched_at"]["stack"] if frame["function"] == "step"]
    assert reached == [line_of(COLLECTIVES, "total = ones(1 << 18)")]


def test_ranks_that_rightly_differ_are_ok(tmp_path):
    done = three_ranks(tmp_path, ["nccl", "healthy", "40"], ["--stall", "20"])
    assert (done.status, done.result["outcome"], done.result["collectives"]) == (0, "ok", [])


@pytest.mark.alone
def test_attach_names_a_late_rank_and_pauses_nobody(runs):
    with three_running_ranks(["nccl", "late", "40"]) as (job, pids):
        result = doctor("attach", "--json", job.pid).result
        assert (result["outcome"], result["rank"], result["pid"], result["kernel"]) == ("hang", 1, pids[1], None)
        [odd] = [each for each in result["hang"]["processes"] if each["odd_one_out"]]
        assert odd["at"]["line"] == line_of(COLLECTIVES, "time.sleep(timeout_s + 6)")
        assert "Rank 1 is late for the AllReduce that ranks 0, 2 launched" in result["message"], result["notes"]
        assert all(map(is_running, pids)) and not list(runs.rglob("cuda-gdb-*.txt"))


@pytest.mark.alone
def test_the_report_of_a_stall_names_a_late_rank_and_no_kernel():
    with three_running_ranks(["nccl", "late", "40"], under=[*impatient(6), "run", "--"]) as (job, pids):
        report = stall_report(job.stdout)
        assert "Rank 1 is late for the AllReduce" in report and f"Odd one out   rank 1, process {pids[1]}" in report
        assert "  Kernel " not in report and all(map(is_running, pids))


def test_real_replies_of_the_ras_service_are_read_and_saved(tmp_path):
    """It needs NCCL 2.28.7. The files that it names are fit to be fixtures."""

    def status(name):
        reply = ras.request_status(ras.find_service(pids))
        assert isinstance(reply, bytes), reply
        (path := tmp_path / f"ras-{name}.json").write_bytes(reply)
        print(f"saved {path}; the ranks' pids are {pids}")
        return read_ras_reply(reply, LocalJob({"127.0.0.1"}, dict(zip(pids, peers, strict=True)), 3))

    with three_running_ranks(["nccl", "late", "50"]) as (_, pids):
        peers = [Peer(pid, 0, rank) for rank, pid in enumerate(pids)]
        time.sleep(2)  # for the others to launch their collective
        [communicator] = status("late").uneven
        counts = {peer.rank: each.launched["AllReduce"] for each in communicator.tallies for peer in each.peers}
        assert counts[0] == counts[2] == counts[1] + 1
        os.kill(pids[1], signal.SIGSTOP)
        assert status("unresponsive").unresponsive == (peers[1],)


@pytest.mark.slow
def test_the_dumps_that_torch_writes_at_a_timeout_serve_run_and_explain(tmp_path, monkeypatch):
    (dumps := tmp_path / "dumps").mkdir()
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", f"{dumps}/trace_rank_")
    for result in (three_ranks(tmp_path, ["nccl", "late", "3"]).result, doctor("explain", "--json", dumps).result):
        assert (result["outcome"], result["rank"]) == ("hang", 1)
        assert calls(result)[1:] == [([0, 2], "all_reduce", 1 << 18, USUAL)]
