"""Which of the recorded launches a core dump, or the lack of one, points to."""

import textwrap

import pytest

from gpudoctor.evidence.allocations import read_guard_table
from gpudoctor.evidence.code import Kernel
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.process import Process
from gpudoctor.evidence.recorder.program import Program
from gpudoctor.evidence.recorder.read import match_launches, with_recording

THREE_EQUAL_LAUNCHES = """
    gather = kernel("gather")
    for step in range(50):
        launch(gather, 1, 2)  # first
        copy(8, 16)
        guilty = launch(gather, 1, 2)  # second
        launch(gather, 1, 2)  # third
        if step == 30:
            result = guilty
    meet_error()
"""


def test_the_grid_id_picks_one_of_equal_launches(recorded):
    match = recorded.match("gather", recorded.run(THREE_EQUAL_LAUNCHES), 1, 2)
    assert match.basis == "grid-id"
    assert recorded.lines(each.stack for each in match.launches) == [recorded.line("# second")]


@pytest.mark.parametrize(
    ("takes_an_id", "guilty_id", "lines"),
    [
        ([1, 1, 0], 7, ["# second"]),  # the last one has not returned, or came after the fault
        ([1, 0, 0], 6, ["# first"]),
        ([1, 0, 0], 7, ["# first", "# second", "# third"]),  # the counter may have stopped
        ([1, 0, 1], 6, ["# first", "# second", "# third"]),  # it skips launches, so it is another counter
        ([0, 1, 1], 6, ["# first", "# second", "# third"]),
    ],
)
def test_only_a_launch_that_the_counter_skipped_puts_the_ids_in_doubt(recorded, takes_an_id, guilty_id, lines):
    recorded.run(f"""
        def gather(takes_an_id, function=kernel("gather")):
            variable("hides_grid_ids").value = not takes_an_id
            launch(function, 1, 2)
        for _ in range(5):
            launch(kernel("other"), 1, 2)
        gather({takes_an_id[0]})  # first
        gather({takes_an_id[1]})  # second
        gather({takes_an_id[2]})  # third
    """)
    callers = [each.stack[:-2] for each in recorded.match("gather", guilty_id, 1, 2).launches]
    assert recorded.lines(callers) == [*map(recorded.line, lines)]


@pytest.mark.parametrize("decoy", [0, 1, 2])
def test_without_grid_ids_every_possible_line_is_given(recorded, decoy):
    driver = f'variable("hides_grid_ids").value, variable("decoy").value = 1, {decoy}\n'
    recorded.run(driver + textwrap.dedent(THREE_EQUAL_LAUNCHES))
    match = recorded.match("gather", 123, 1, 2)
    assert match.basis == "arguments"
    assert recorded.lines(each.stack for each in match.launches) == [
        *map(recorded.line, ("# first", "# second", "# third"))
    ]


def test_a_launch_that_has_left_the_ring_is_not_replaced_by_its_twin(recorded):
    code = """
        gather = kernel("gather")
        for _ in range(10):
            result = launch(gather, 1, 2)
        for _ in range(70_000):
            launch(gather, 1, 2)
        variable("hides_grid_ids").value = 1  # as if the last one had not returned
        launch(gather, 1, 2)
    """
    assert recorded.match("gather", recorded.run(code), 1, 2).launches == ()
    assert sum(path.stat().st_size for path in recorded.folder.iterdir()) < 9 << 20


def test_a_wait_clears_the_launches_before_it_on_its_own_stream_alone(recorded):
    recorded.run("""
        gather = kernel("gather")
        launch(gather, 1, 2)
        launch(gather, 1, 2, stream=8)  # other stream
        synchronize()
        launch(kernel("scatter"), 1, 2)
        launch(gather, 3, 4)  # after the wait
        launch(gather, 3, 4, blocks=0)
        meet_error()
    """)
    suspects = match_launches(recorded.recording, None, Program())
    assert suspects.basis == "unfinished"
    assert recorded.lines(each.stack for each in suspects.launches) == [
        *map(recorded.line, ("# other stream", '"scatter"', "# after the wait"))
    ]


def test_no_wait_clears_a_kernel_that_had_ended_before_its_dump(recorded):
    """On an H100, a synchronize succeeds after a stray store if it comes before the driver has begun the dump."""
    recorded.run("""
        put, graph = kernel("put"), Graph()
        launch(put, 1, 2)  # before the wait
        synchronize()
        launch(kernel("other"), 1, 2)
        launch(put, 3, 4)  # after the wait
        with graph.capture():
            launch(put, 5, 6)  # captured
        graph.instantiate()
        graph.replay()  # marked as finished
        graph.replay()  # marked too
        meet_error()
    """)
    match = recorded.match("put", None)
    assert match.basis == "kernel"
    assert recorded.lines(each.replay.stack if each.replay else each.stack for each in match.launches) == [
        *map(recorded.line, ("# before the wait", "# after the wait", "# marked as finished", "# marked too"))
    ]


def test_contexts_number_their_grids_apart(recorded):
    grid_id = recorded.run("""
        gather = kernel("gather")
        for _ in range(20):
            launch(gather, 1, 2)
        driver.stand_in_new_context()
        for _ in range(12):
            result = launch(gather, 1, 2)  # second context
        meet_error()
    """)
    assert recorded.lines(each.stack for each in recorded.match("gather", grid_id, 1, 2).launches) == [
        recorded.line("# second context")
    ]


def test_memory_that_was_unmapped_after_the_launch_is_no_use_after_free(recorded):
    before, after = recorded.run("""
        from guarded_memory import allocate as tensor, configure, free, library
        os.chdir(os.environ["GPUDOCTOR_RECORDER_DIR"]), configure("end")
        result = [tensor(64), tensor(64)]
        free(result[0]), library.guard_empty_cache()
        launch(kernel("put"), *result)
        free(result[1]), library.guard_empty_cache()
    """)
    pid, dump = recorded.recording.pid, Dump(kernel=Kernel("put"), symbol="put")
    table = read_guard_table(recorded.folder / f"{pid}.table", recorded.folder / f"{pid}.sites")
    process = with_recording(Process(pid, guarded=True, dump=dump), recorded.folder, table, [])
    assert {each.address: each.state for each in process.allocations} == {before: "unmapped", after: "freed"}
