"""The reader on recordings from an H100."""

import json
import tarfile
from dataclasses import replace

import pytest
from doctor import FIXTURES, PROGRAMS, line_of
from hypothesis import given, settings
from hypothesis import strategies as st

from gpudoctor.evidence.codec import decode
from gpudoctor.evidence.faults import Dump
from gpudoctor.evidence.recorder.files import Kind, read_recording
from gpudoctor.evidence.recorder.program import read_program
from gpudoctor.evidence.recorder.races import silent_races
from gpudoctor.evidence.recorder.read import last_launch, match_launches

LATE_FAULT, LOSS = PROGRAMS / "jobs" / "late_fault.py", next(PROGRAMS.glob("live/02-*"))


class Recorded:
    """Its paths lead to this copy of the programs, so that their lines can be read."""

    def __init__(self, name, folder):
        with tarfile.open(FIXTURES / "recordings" / f"{name}.tar.xz") as archive:
            for member in archive:
                data = archive.extractfile(member).read()
                (folder / member.name).write_bytes(data.replace(b"/src/gpudoctor/tests/programs", bytes(PROGRAMS)))
        self.folder, self.pid = folder, int(next(folder.glob("*.ring")).stem)
        self.dump = next((decode(Dump, json.loads(path.read_text())) for path in folder.glob("dump.json")), None)

    def match(self, **changes):
        recording = read_recording(self.folder, self.pid)
        program = read_program(self.folder, self.pid)
        return recording and match_launches(recording, replace(self.dump, **changes), program)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return Recorded("graph", tmp_path_factory.mktemp("graph"))


def lines(stack):
    return [frame.line for frame in stack if frame.file.endswith((LATE_FAULT.name, LOSS.name))]


def test_the_second_of_three_equal_launches_in_a_graph(graph):
    [launch] = graph.match().launches
    assert line_of(LATE_FAULT, "gather()  # guilty") in lines(launch.stack)
    assert launch.replay.number == 272
    assert [(each.name, each.shape, each.dtype, each.inferred) for each in launch.variables] == [
        ("cache", (4096, 1024), "float32", False),
        ("table", (64,), "int32", False),
        ("out", (64, 1024), "float32", False),
    ]


def test_had_the_kernel_ended_all_its_launches_would_remain(graph):
    match = graph.match(grid_id=None)
    in_graph = [each for each in match.launches if each.replay]
    assert len({each.stack for each in in_graph}) == 3 and all(each.replay.number is None for each in in_graph)


def test_a_launch_in_backward(tmp_path):
    [launch] = Recorded("backward", tmp_path).match().launches
    assert lines(launch.stack) == [line_of(LOSS, "loss.backward()")]
    assert launch.node.name.startswith("NllLoss2DBackward")
    assert lines(launch.node.forward_stack) == [line_of(LOSS, "F.nll_loss(")]


@pytest.mark.parametrize("tail_bytes", [64, 512, 1024, 1 << 20])
def test_the_last_launch_of_a_backward_pass_has_the_line_that_began_it(tmp_path, monkeypatch, tail_bytes):
    monkeypatch.setattr("gpudoctor.evidence.recorder.read._TAIL_BYTES", tail_bytes)
    launch = last_launch(tmp_path, Recorded("backward", tmp_path).pid)
    assert lines(launch.stack) == [line_of(LOSS, "loss.backward()")]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.sampled_from(["names", "program", "allocations", "ring"]), st.floats(0, 1))
def test_a_file_that_is_cut_short_never_gives_another_line(graph, suffix, share):
    """As on a full disk. A graph's file is written whole or not at all."""
    file = next(graph.folder.glob(f"*.{suffix}"))
    whole, [right] = file.read_bytes(), graph.match().launches
    try:
        file.write_bytes(whole[: int(share * len(whole))])
        match = graph.match()
    finally:
        file.write_bytes(whole)
    if match and len(match.launches) == 1:
        assert set(lines(match.launches[0].stack)) <= set(lines(right.stack))


def test_jax_orders_its_uploads_by_callbacks_alone(tmp_path):
    recording = read_recording(tmp_path, Recorded("jax", tmp_path).pid)
    assert silent_races(recording) == ()
    vars(recording)["records"] = [each for each in recording.records if each.kind != Kind.CALLBACK]
    assert [race.kernel for race in silent_races(recording)] == ["latent_attention"]
