"""Work on two streams that shares a tensor, recorded on the stand-in driver."""

import textwrap

import pytest
from doctor import doctor
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudoctor.evidence.code import Allocation
from gpudoctor.evidence.recorder.files import Kind, Record
from gpudoctor.evidence.recorder.matching import Candidate
from gpudoctor.evidence.recorder.program import Program
from gpudoctor.evidence.recorder.races import races_of_launch, silent_races
from gpudoctor.evidence.recorder.read import kernel_of
from gpudoctor.evidence.recorder.streams import Order

# The copies are on STREAM, and the kernel on stream 3. One of torch's kernels shows that neither stream blocks.
START = """
    SIDE, SLOTS = 3, 1 << 40
    def event(stream):
        made = c_void_p()
        driver.cuEventCreate(byref(made), 0), driver.cuEventRecord(made, c_void_p(stream))
        return made
    def wait_stream(stream, other): driver.cuStreamWaitEvent(c_void_p(stream), event(other), 0)
    result, read_context = 0, kernel("read_context")
    launch(kernel("_ZN2at6native4fillEv"), 0, 0)
"""
OVERLAP = """
    for step in range(3):
        {wait}
        copy(SLOTS, 2 << 40)  # overwrites
        wait_stream(SIDE, STREAM)
        launch(read_context, SLOTS + 8, 0, stream=SIDE)  # reads
"""


def program(wait):
    return textwrap.dedent(START + OVERLAP.format(wait=wait))


def test_a_copy_that_does_not_wait_for_the_last_steps_kernel(recorded):
    recorded.run(program("pass"))
    [race] = silent_races(recorded.recording)
    assert (race.kernel, race.other, race.other_is_first) == ("read_context", "a copy", False)
    lines = recorded.lines([race.launched_at, race.other_at])
    assert lines == [recorded.line("# reads"), recorded.line("# overwrites")]


@pytest.mark.parametrize(
    "wait",
    [
        "wait_stream(STREAM, SIDE)",
        "wait_stream(5, SIDE), wait_stream(STREAM, 5)",
        "synchronize(SIDE)",
        "driver.cuCtxSynchronize()",
        "driver.cuEventSynchronize(event(SIDE))",
        "driver.cuEventQuery(event(SIDE))",
        "wait_stream(5, SIDE), driver.cuLaunchHostFunc(c_void_p(5), None, None)",
    ],
)
def test_any_kind_of_wait_orders_them(recorded, wait):
    recorded.run(program(wait))
    assert silent_races(recorded.recording) == ()


def test_a_query_that_fails_orders_nothing_and_polling_fills_no_ring(recorded):
    poll = "variable('busy', c_int * 8)[SIDE] = 1; driver.cuEventQuery(event(SIDE))"
    recorded.run(program(poll) + "done = event(STREAM)\nfor _ in range(999): driver.cuEventQuery(done)")
    assert len(silent_races(recorded.recording)) == 1
    assert sum(each.kind == Kind.SYNCHRONIZE for each in recorded.recording.records) == 1


@pytest.mark.parametrize("wait, others", [("pass", ["fill_table"]), ("wait_stream(STREAM, SIDE)", [])])
def test_the_guilty_kernels_tensor_on_another_stream(recorded, wait, others):
    code = f"""
    launch(kernel("fill_table"), SLOTS + 64, 0, stream=SIDE), launch(kernel("elsewhere"), 2 << 40, 0, stream=SIDE)
    {wait}
    launch(read_context, SLOTS, 0)
    """
    recorded.run(START + code)
    guilty = recorded.recording.records[-1]
    kernel = kernel_of(guilty.shape, Program())
    races = races_of_launch(recorded.recording, Candidate(guilty), kernel, [Allocation(SLOTS := 1 << 40, 4096)])
    assert [(each.other, each.address, each.other_is_first) for each in races] == [(x, SLOTS, True) for x in others]


@pytest.mark.slow
def test_deep_warns_with_both_lines(recordable_driver, tmp_path):
    job = tmp_path / "job.py"
    job.write_text("from launching import *\nallocate(64)\n" + program("pass"))
    [race] = doctor("run", "--deep", "--json", job).result["stream_races"]
    assert "the stream of a copy needs a wait_stream for that of read_context" in race["text"]
    assert "# overwrites" in str(race["other_at"]) and "# reads" in str(race["launched_at"])
    assert "  Warning  " in doctor("run", "--deep", job).stdout
    assert doctor("run", "--json", job).result["stream_races"] == []


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([Kind.COPY, Kind.EVENT, Kind.STREAM_WAIT]), *[st.integers(3, 5)] * 2)))
def test_order_is_the_closure_of_streams_and_events(calls):
    records = [
        Record(position, kind, 0, 1, 1, range(0), 0, stream, 0, 0, target=event)
        for position, (kind, stream, event) in enumerate(calls, 1)
    ]
    before = {}
    for index, record in enumerate(records):
        earlier = records[:index]
        direct = [each for each in earlier if each.stream == record.stream]
        if record.kind == Kind.STREAM_WAIT:
            direct += [each for each in earlier if each.kind == Kind.EVENT and each.target == record.target][-1:]
        before[record] = set(direct).union(*map(before.get, direct))
    order = Order(records, has_blocking_streams=False)
    for index, second in enumerate(order.work):
        assert all(order.is_unordered(first, second) == (first not in before[second]) for first in order.work[:index])
