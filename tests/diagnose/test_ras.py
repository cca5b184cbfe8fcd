"""Replies of NCCL's RAS service, read and judged. Those of larger jobs are built after NCCL's source."""

import json
import runpy
from dataclasses import replace

import pytest
from doctor import FIXTURES, PROGRAMS
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudoctor.diagnose.hang import diagnose_stall
from gpudoctor.evidence.code import Kernel, SourceLine
from gpudoctor.evidence.codec import decode, encode
from gpudoctor.evidence.collectives.ras import LocalJob, Peer, RasReport, read_ras_reply
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.monitoring import ProcessStack, Stall
from gpudoctor.evidence.process import Process, Raised

_mock = runpy.run_path(str(PROGRAMS / "stand_in" / "stand_in_ras.py"))
member, reply, HERE = _mock["member"], _mock["reply"], _mock["HERE"]
FAR = "192.0.2.7"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
WAITS = (SourceLine("job.py", 9, "step", "print(loss.item())"),)
SLEEPS = (SourceLine("job.py", 5, "step", "time.sleep(9)"),)
RECEIVES = (SourceLine("job.py", 7), SourceLine("/site-packages/torch/distributed/distributed_c10d.py", 1, "recv"))


def rank(number, count=6, **more):
    """Ranks 0 and 1 are on this node. The others' pids are the same as theirs."""
    return member(100 + number % 2, HERE if number < 2 else f"192.0.2.{number // 2}", AllReduce=count, **more)


def world(*counts):
    return [rank(n, each) if isinstance(each, int) else rank(n, missing=each) for n, each in enumerate(counts)]


def read(data, world_size=4):
    return read_ras_reply(data, LocalJob({HERE}, {100 + n: Peer(100 + n, 0, n) for n in (0, 1)}, world_size))


def judged(*communicators, stacks=(WAITS, WAITS), processes=(), gpu="spinning", world_size=4):
    seen = tuple(ProcessStack(100 + n, "python", True, stack, n) for n, stack in enumerate(stacks))
    return diagnose_stall(Stall(60, 0, gpu, seen, ras=read(reply(*communicators), world_size)), processes)


@pytest.mark.parametrize(
    "counts, named, words",
    [
        ((6, 5, 6, 6), 1, "Rank 1 is late for the AllReduce that ranks 0, 2, 3 launched"),
        ((6, 6, 6, 5), 3, "Rank 3 is late"),
        ((7, 6, 5, 7), 2, "Rank 2 is late"),
        ((6, 6, "unresponsive", 6), 2, "Rank 2 has stopped answering"),
        ((6, 6, 6, "dead"), 3, "Rank 3 has been declared dead"),
        ((6, 5, 5, 6), None, "Ranks 1, 2 are behind"),
        ((6, 6, "dead", "unresponsive"), None, "Ranks 2, 3 have stopped answering"),
        ((6, 5, "dead", 6), None, "Rank 1 is late"),
    ],
)
def test_who_is_named(counts, named, words):
    hang = judged(world(*counts))
    assert hang.rank == named and words in (hang.message if named is not None else " ".join(hang.notes))
    odd = [each.pid for group in hang.stacks if group.odd_one_out for each in group.processes]
    assert (odd, hang.pid) == (([101], 101) if named == 1 else ([], None))


@pytest.mark.parametrize(
    "members",
    [
        world(6, 6, 6, 6),
        world(6, 6, "left", 6),
        [*world(6, 5, 6), rank(3, aborted=True)],
        [*world(6, 6, 6), member(-1, "unknown", missing="unresponsive")],
    ],
)
def test_what_says_nothing(members):
    hang = judged(members)
    assert (hang.rank, hang.message, hang.notes) == (None, None, ())


def test_another_kind_of_collective():
    hang = judged([*world(6, 6), rank(2, 5, Broadcast=1), rank(3)])
    assert hang.rank == 2 and "launched Broadcast where ranks 0, 1, 3 launched AllReduce" in hang.message
    assert judged([rank(0), rank(1, 5, Broadcast=1)], world_size=2).rank is None


def test_a_wait_is_followed_through_other_communicators():
    assert judged(world(6, 5, 6, 5), [rank(1, 2), rank(3, 1)]).rank == 3
    circle = judged(world(6, 5, 6, 6), [rank(0, 1), rank(1, 2)])
    assert circle.rank is None and "wait for each other" in circle.notes[0]


def test_a_communicators_own_numbers_are_not_taken_for_the_jobs():
    part = judged([rank(0), rank(1), rank(7, 5)], world_size=8)
    assert (part.rank, part.pid) == (None, None) and part.message.startswith("Process 101 on another node is late")
    assert judged([rank(1), rank(0), rank(3, 5), rank(2)]).rank is None


def test_the_stacks_outweigh_what_the_service_cannot_see():
    assert judged([rank(0, 5), rank(2)], world(1, 1, 1, 1), stacks=(RECEIVES, SLEEPS)).rank == 1
    assert judged(world(6, 6, "dead", 6), stacks=(RECEIVES, SLEEPS)).rank == 1
    assert judged(world(6, 6, "dead", 6), stacks=(SLEEPS, SLEEPS), gpu="idle").rank is None
    assert judged(world(6, 6, 6, 5), stacks=(WAITS,)).rank == 3  # alone on its node, it would be blamed


def test_a_rank_that_gave_up_waiting_is_not_blamed_for_its_silence():
    timed_out = Process(7, rank=2, uncaught=Raised("RuntimeError", "Timed out"))
    assert judged(world(6, 5, "dead", 6), processes=[timed_out]).rank == 1


def test_the_kernel_of_a_waiting_rank_is_not_blamed():
    dumps = [Process(100 + n, rank=n, dump=Dump(None, kernel=Kernel(name))) for n, name in enumerate(["wait", "own"])]
    assert judged(world(6, 6, 6, 5), processes=dumps).kernel is None
    assert judged(world(6, 5, 6, 6), processes=dumps).kernel.name == "own"


def test_the_comma_that_nccl_2_28_leaves_out():
    broken, whole = (reply(world(6, 6, 6, "dead"), version=each) for each in ("2.28.9", "2.29.2"))
    with pytest.raises(json.JSONDecodeError):
        json.loads(broken)
    assert replace(read(broken), version="2.29.2") == read(whole) == RasReport("2.29.2", dead=(Peer(101, 1, 3),))


def test_another_jobs_reply_is_not_used():
    assert read(reply([member(7, AllReduce=1), member(100, FAR)])) == RasReport(gap="shared-port")


@SEEDED
@given(st.lists(st.integers(0, 3) | st.sampled_from(["dead", "unresponsive", "left"]), min_size=1, max_size=7))
def test_any_job_is_read_saved_and_never_blamed_on_a_rank_that_is_ahead(counts):
    counts = [2, *counts]
    report = read(reply(world(*counts)), len(counts))
    saved = json.dumps(encode(report))
    assert decode(RasReport, json.loads(saved)) == report and "192.0.2" not in saved
    assert [each.rank for each in report.dead] == [n for n, each in enumerate(counts) if each == "dead"]
    named = judged(world(*counts), world_size=len(counts)).rank
    if named is not None and counts[named] not in ("dead", "unresponsive"):
        assert all(counts[named] < each for n, each in enumerate(counts) if n != named and isinstance(each, int))


@SEEDED
@given(st.integers(0, 2500), st.integers(0, 40), st.binary(max_size=6) | st.sampled_from([b"[" * 10**5, b"null"]))
def test_a_damaged_reply_is_read_or_refused(start, length, insert):
    data = reply(world(6, 5, "dead", 6))
    report = read(data[:start] + insert + data[start + length :])
    assert report.gap is None or report == RasReport(gap=report.gap)
    assert read(data[: min(start, len(data) - 3)]).gap == "unreadable"
    diagnose_stall(Stall(60, 0, ras=report))


@pytest.mark.parametrize("name, words", [("late", "Rank 1 is late for the AllReduce"), ("unresponsive", "Rank 1 ")])
def test_real_replies_name_rank_1(name, words):
    peers = {15314 + number: Peer(15314 + number, 0, number) for number in range(3)}
    data = (FIXTURES / "collectives" / f"ras-{name}.json").read_bytes()
    report = read_ras_reply(data, LocalJob({"127.0.0.1"}, peers, 3))
    seen = tuple(
        ProcessStack(pid, "python", True, SLEEPS if peer.rank == 1 else WAITS, peer.rank) for pid, peer in peers.items()
    )
    diagnosis = diagnose_stall(Stall(60, 0, "spinning", seen, ras=report), ())
    assert diagnosis.rank == 1 and words in diagnosis.message, diagnosis.message
    assert report.unresponsive == ((peers[15315],) if name == "unresponsive" else ())
