"""What a replay adds to runs recorded on an H100, and what `--deep` still has to run again for."""

from dataclasses import replace

import pytest
from doctor import FIXTURES
from gpu_files import real_report

from gpudoctor.autopsy import launcher, trials
from gpudoctor.diagnose.judge import diagnose
from gpudoctor.diagnose.merge import merge_attempts
from gpudoctor.diagnose.reruns import next_deep_attempt
from gpudoctor.evidence.code import SourceLine
from gpudoctor.evidence.faults import SanitizerFinding
from gpudoctor.evidence.replay import Replay
from gpudoctor.store import saved_run


def attempts(name):
    return saved_run.load(FIXTURES / "runs" / name).attempts


def replayed(attempt, lowest, highest):
    """The addresses are offsets from the kernel's first tensor."""
    [process], start = attempt.processes, diagnose(attempt).tensors[0].pointer
    access = replace(process.dump.access, address=start + lowest, inferred=False)
    finding = SanitizerFinding(
        process.dump.outcome, "", kernel=process.dump.kernel, access=access, highest_address=start + highest
    )
    return diagnose(replace(attempt, replay=Replay(True, finding=finding, pid=process.pid)))


@pytest.mark.parametrize("moved", [False, True])
def test_a_replay_keeps_the_whole_range_of_bad_addresses(tmp_path, moved):
    (tmp_path / "sanitizer.1.xml").write_bytes(real_report("shift.xml"))
    low, high = trials._trial({"status": launcher.FAULTED, "error": 700, "moved": moved}, tmp_path).finding.addresses
    assert (high - low, low) == (56, (launcher.moved_back if moved else int)(0x2A9C200000 - 64))


def test_a_tile_overruns_as_far_as_its_last_thread_with_a_replay_or_without():
    guarded = attempts("tile-deep")[1]
    exact = replayed(guarded, 4000, 4088)
    assert (exact.miss.distance, exact.miss.inferred) == (diagnose(guarded).miss.distance, False) == (96, False)
    assert [each.evidence for each in exact.causes] == ["the grid's last block goes 96 bytes past the tensor's end"]


@pytest.fixture
def wrapped():
    """A plain run whose replay gave the address, and a rerun under guard pages whose dump has none."""
    plain, guarded, _ = attempts("wrapped-deep")
    first, rerun = replayed(plain, -(2**32), -(2**32)), diagnose(guarded)
    assert first.miss.tensor.allocation.site is None and rerun.miss is None
    return [(plain.settings, replace(first, launched_at=rerun.launched_at)), (guarded.settings, rerun)]


def test_a_rerun_with_no_address_gives_the_line_that_made_the_tensor(wrapped):
    miss = merge_attempts(wrapped).miss
    assert (miss.distance, miss.tensor.argument) == (2**32, "table")
    assert miss.tensor.allocation.site.text.startswith("table = torch.empty")
    assert next_deep_attempt(wrapped, has_sanitizer=True) is None


@pytest.mark.parametrize("difference", ["line", "size"])
def test_the_tensor_of_another_launch_gives_no_line(wrapped, difference):
    first, (settings, rerun) = wrapped
    halved = [replace(each, allocation=replace(each.allocation, size=2**31)) for each in rerun.tensors]
    other = {"line": {"launched_at": (SourceLine("other.py", 3),)}, "size": {"tensors": tuple(halved)}}[difference]
    assert merge_attempts([first, (settings, replace(rerun, **other))]).miss.tensor.allocation.site is None


def test_deep_runs_again_for_that_line_unless_it_has_the_bad_value(wrapped):
    (settings, first), _ = wrapped
    [solved] = attempts("paged-cache")
    variable = diagnose(solved).miss.tensor.variable
    named = replace(first.miss, inferred=False, tensor=replace(first.miss.tensor, variable=variable))
    assert next_deep_attempt([(settings, replace(first, miss=named))], has_sanitizer=True).guard == "start"
    assert next_deep_attempt([(solved.settings, diagnose(solved))], has_sanitizer=True) is None
