"""A file that several runs append to: which errors follow from the cause, and which are a later run's own."""

import subprocess
import sys

import pytest
from log_samples import ILLEGAL_ACCESS
from log_stories import CHATTER, DURING, EXIT, PANIC, TORCHRUN, judged, of_rank, raised

FAILING = """import sys
def load():
    try:
        {}["path"]
    except KeyError:
        raise OSError("no data")
def fit():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
def tune():
    {}["lr"]
def save():
    {}["folder"]
print("Loading config")
globals()[sys.argv[1]]()
"""


@pytest.mark.parametrize("start", [["train.py"], ["-u", "train.py"], ["-m", "train"]])
@pytest.mark.parametrize(
    ("stages", "victims", "separate"),
    [
        (["fit", "tune"], [], ["KeyError: 'lr'"]),
        (["tune", "save"], [], ["KeyError: 'folder'"]),
        (["load", "tune"], ["OSError: no data"], ["KeyError: 'lr'"]),
        (["fit", "load"], [], ["KeyError: 'path'", "OSError: no data"]),
        (["load"], ["OSError: no data"], []),
        (["tune", "tune"], [], []),
    ],
)
def test_a_later_runs_error_is_no_victim(tmp_path, start, stages, victims, separate):
    (tmp_path / "train.py").write_text(FAILING)
    with open(tmp_path / "train.log", "a") as log:
        for stage in stages:
            subprocess.run([sys.executable, *start, stage], cwd=tmp_path, stdout=log, stderr=log)
    diagnosis = judged((tmp_path / "train.log").read_text())
    assert [victim.text for victim in diagnosis.victims] == victims
    assert [note.partition("this one: ")[2] for note in diagnosis.notes] == separate


@pytest.mark.parametrize(
    "text",
    [
        raised("KeyError: 'a'") + DURING + raised("OSError: not saved"),
        raised("KeyError: 'a'") + raised("RuntimeError: a worker failed").replace("train.py", "launch.py"),
        of_rank(0, raised("KeyError: 'a'")) + of_rank(1, raised("RuntimeError: Connection closed by peer [10.0.0.1]")),
        of_rank(0, raised(ILLEGAL_ACCESS)) + of_rank(1, raised(ILLEGAL_ACCESS).replace("line 3", "line 9")),
    ],
)
def test_an_error_that_is_tied_to_the_cause_is_its_victim(text):
    diagnosis = judged(text)
    assert (len(diagnosis.victims), diagnosis.notes) == (1, ())


def test_the_ranks_that_an_odd_one_doomed_are_all_its_victims():
    others = "".join(of_rank(rank, raised("RuntimeError: the broadcast failed")) for rank in (0, 1, 2, 4, 5))
    diagnosis = judged(of_rank(3, raised("ValueError: nan")) + others)
    assert (diagnosis.rank, [victim.rank for victim in diagnosis.victims], diagnosis.notes) == (3, [0, 1, 2, 4, 5], ())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (of_rank(0, raised("KeyError: 'a'")) + TORCHRUN + of_rank(1, raised("OSError: b")) + TORCHRUN, "OSError: b"),
        (of_rank(0, raised("KeyError: 'a'")) + of_rank(0, raised("OSError: b")), "OSError: b"),
        (raised("KeyError: 'a'") + raised("KeyboardInterrupt"), "KeyboardInterrupt"),
    ],
)
def test_what_comes_after_a_runs_end_is_a_note(text, error):
    diagnosis = judged(text)
    assert error not in [victim.text for victim in diagnosis.victims]
    assert [note.partition("this one: ")[2] for note in diagnosis.notes] == [error]


def test_the_later_errors_that_are_not_quoted_are_counted():
    notes = judged("".join(raised(f"{name}Error: a") for name in ("Key", "OS", "Type", "Value", "Name", "Index"))).notes
    assert len(notes) == 4 and notes[-1] == "The same holds for 2 more, from line 6."


@pytest.mark.parametrize("work", ["step 1 loss 2.0\nstep 2 loss 1.9\n", CHATTER], ids=["progress", "chatter"])
@pytest.mark.parametrize("end", ["", EXIT])
@pytest.mark.parametrize("last", ["Error: config: invalid type\n", raised("TypeError: invalid type")])
def test_an_old_error_gives_way_to_the_last_runs_and_is_noted(work, last, end):
    diagnosis = judged(PANIC + work + last + end)
    assert diagnosis.outcome == "error" and "invalid type" in diagnosis.message
    assert any("panicked" in note for note in diagnosis.notes)
