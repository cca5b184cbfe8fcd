"""Long logs, whose middle is skimmed."""

import random

import pytest
from log_samples import ILLEGAL_ACCESS, LABELS, LOGS, cause_of, excerpts, read, verdict

from gpudoctor.evidence.log.blocks import BLOCK_BYTES
from gpudoctor.evidence.log.skim import _WORDS, mentions_failure
from gpudoctor.evidence.log.words import WordFinder

FILLER = ("." * 999 + "\n") * 400
FAILURES = [
    (label["file"], (LOGS / label["file"]).read_bytes().decode())
    for label in LABELS
    if label["outcome"] != "ok" and "nv-err" not in label["file"]
]
GPU_FAULTS = ("illegal-access", "device-assert", "context-corruption", "hardware")


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=name) for name, text in FAILURES]
    + [pytest.param(text, id=name) for name, outcome, _, text in excerpts() if outcome in GPU_FAULTS],
)
@pytest.mark.slow
def test_a_failure_is_found_in_the_middle(text):
    alone, buried = cause_of(text), cause_of(FILLER + text + FILLER)
    assert (buried.outcome, buried.line, buried.stack) == (alone.outcome, alone.line + 400, alone.stack)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "TimeoutError: no answer from 3 workers in 600 s",
        "ValueError: not enough free GPU memory for 12 slots",
        "RuntimeError: this renderer needs CUDA, which is not available",
        "Failed to initialize NVML: Driver/library version mismatch",
        "Process finished with exit code -1073741819",
        'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].',
        "n1:10:10 [4] net_ib.cc:90 NCCL WARN NET/IB: Got completion from peer 192.0.2.9<548> with status=12",
        "[gw1] node down: Not properly terminated",
        "[    3.100000] NVRM: None of the NVIDIA devices were initialized.",
        "NVRM: fallen off the bus and is not responding to commands.",
        "One or more rank is stalled for longer than 300 seconds. Will shutdown.",
        "Allocation on device 1 would exceed allowed memory.",
        "[    9.100000] traps: serve[41] general protection fault ip:7f11 sp:7f0e error:0 in libc.so.6",
        "[    9.100000] BUG: kernel NULL pointer dereference, address: 0000000000000000",
        "Command terminated by signal 11",
    ],
)
def test_other_wordings_are_sorted_alike_in_the_middle(text):
    assert verdict(FILLER + text + "\n" + FILLER) == verdict(text) != ("ok", None)


def test_last_words_count_only_at_the_end():
    words = "ERROR: Training failed: the loss is not finite\n"
    assert verdict(FILLER * 2 + words) == ("error", None)
    assert verdict(words + FILLER * 2) == verdict(FILLER + words + FILLER) == ("ok", None)


def flood(template):
    rng = random.Random(0)
    lines = (template.format("".join(rng.choices("abcdefgh", k=12))).ljust(300, ".") for _ in range(3000))
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("template", "fault", "expected"),
    [
        ("ValueError: {}", ILLEGAL_ACCESS, ("illegal-access", 700)),
        ("{}: CUDA error: out of memory", ILLEGAL_ACCESS, ("illegal-access", 700)),
        ("CUDA error 209 ", "CUDA error 719 ".ljust(300, "."), ("context-corruption", 719)),
        ("NVRM: Xid (PCI:0): 45, {}", "NVRM: Xid (PCI:0): 79, x", ("hardware", None)),
    ],
)
@pytest.mark.slow
def test_a_flood_of_other_errors_hides_no_fault(template, fault, expected):
    assert verdict(flood(template) + fault + "\n" + FILLER) == expected


def test_events_are_bounded_and_the_loss_is_stated():
    log = read(flood("ValueError: {}"))
    assert len(log.events) <= 200
    assert "too many" in log.gaps[0]


@pytest.mark.parametrize("shift", [-40, -5, 0])
def test_a_message_survives_the_cut_in_one_long_line(shift):
    log = read("." * (15 * BLOCK_BYTES + shift) + ILLEGAL_ACCESS + "." * 400_000)
    assert (log.lines, log.events[0].line, log.events[0].cuda_error) == (1, 1, 700)
    assert "illegal memory access" in log.events[0].text


def test_every_word_is_found_wherever_it_lies():
    finder = WordFinder(_WORDS)
    for word in _WORDS:
        for before in range(4):
            assert word in finder.likely(b"." * before + word.upper())
    assert finder.likely(b"step 12 loss 0.5") == set()


def test_the_quick_test_tells_failures_from_progress():
    assert all(mentions_failure(text.encode()) for name, text in FAILURES if "Traceback" in text)
    assert mentions_failure(b"NVRM: Xid (PCI:0): 79") and mentions_failure(ILLEGAL_ACCESS.encode())
    assert not mentions_failure(b"step 700 on cuda:0, error rate 0.1, CUDA graphs captured\n")
