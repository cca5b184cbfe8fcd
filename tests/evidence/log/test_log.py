"""Every sample gets its label, however it was saved."""

import gzip
import html
import io
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from log_samples import ILLEGAL_ACCESS, LABELS, LOGS, cause_of, excerpts, read, verdict

from gpudoctor.diagnose.judge import diagnose
from gpudoctor.errors import DoctorError
from gpudoctor.evidence.log.read import read_log
from gpudoctor.evidence.run import Attempt

SAMPLES = {label["file"]: (LOGS / label["file"]).read_bytes().decode() for label in LABELS}


@pytest.mark.parametrize("label", LABELS, ids=lambda label: label["file"])
def test_sample(label):
    cause = cause_of(SAMPLES[label["file"]])
    assert (cause.outcome if cause else "ok") == label["outcome"]
    for field in ("cuda_error", "sticky"):
        if label[field] is not None:
            assert getattr(cause, field) == label[field]


@pytest.mark.parametrize(("outcome", "number", "text"), [pytest.param(*rest, id=name) for name, *rest in excerpts()])
def test_excerpt(outcome, number, text):
    assert verdict(text) == (outcome, number)


def each_line(wrap):
    return lambda text: "".join(wrap(line) + "\n" for line in text.replace("\r\n", "\n").split("\n")[:-1])


SAME_LINES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252", "replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-members": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "rotated": lambda text: "\0" * 50_000 + text,
    "no-last-newline": lambda text: text.rstrip("\n"),
    "colour": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "colour-without-escape": each_line(lambda line: f"[31m{line}[0m"),
    "slurm": each_line(lambda line: f" 3: {line}"),
    "mpirun": each_line(lambda line: f"[1,3]<stderr>:{line}"),
    "ray": each_line(lambda line: f"(Trainer pid=12, ip=192.0.2.1) {line}"),
    "compose": each_line(lambda line: f"trainer-1  | {line}"),
    "kubernetes": each_line(lambda line: f"2025-01-01T10:00:00.123456789Z stderr F {line}"),
    "journal": each_line(lambda line: f"Jan  1 10:00:00 box python[12]: {line}"),
    "pdsh": each_line(lambda line: f"gpu-n1: {line}"),
    "github-actions": each_line(lambda line: f"2025-01-01T10:00:00.1234567Z {line}"),
    "docker-json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "markdown-quote": each_line(lambda line: f"> {line}"),
    "markdown-indent": each_line(lambda line: f"    {line}"),
    "markdown-escapes": each_line(lambda line: line if line[:1] == "{" else line.replace("_", r"\_")),
    "no-break-spaces": lambda text: text.replace(" ", "\u00a0"),
    "unindented": each_line(str.lstrip),
    "html": each_line(lambda line: line if line[:1] == "{" else html.escape(line)),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAME_LINES)
def test_the_way_of_saving_changes_nothing(form):
    def summary(content):
        cause = cause_of(content)
        return cause and (cause.outcome, cause.cuda_error, cause.sticky, cause.line, len(cause.stack))

    samples = {name: text for name, text in SAMPLES.items() if "jsonl" not in name or form != "pdsh"}
    assert {name: summary(SAME_LINES[form](text)) for name, text in samples.items()} == {
        name: summary(text) for name, text in samples.items()
    }


def test_carriage_returns_end_lines_where_nothing_else_does():
    def outcomes(ending):
        return {name: verdict(text.replace("\r\n", "\n").replace("\n", ending)) for name, text in SAMPLES.items()}

    assert outcomes("\r") == outcomes("\n")


@pytest.mark.parametrize("steps", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_log_with_carriage_returns_reads_as_with_line_feeds(steps):
    text = "step 1 loss 0.5\n" * steps + SAMPLES["41-sdpa-invalid-configuration.log"]
    assert cause_of(text).line > steps
    assert read(text.replace("\n", "\r")) == read(text)


def test_a_bar_that_is_redrawn_for_long_is_one_line():
    assert read("1%|#  | 1/100\r" * 5000 + f"\n{ILLEGAL_ACCESS}\n").events[0].line == 2


@pytest.mark.parametrize("indent", [None, 1])
def test_a_notebook_is_judged_by_its_outputs(indent):
    def notebook(output):
        cell = {"source": ["'''\n", "Segmentation fault\n", "'''"], "outputs": [{"text": output.splitlines(True)}]}
        return json.dumps({"cells": [cell]}, indent=indent)

    assert verdict(notebook("loss 0.1\n")) == ("ok", None)
    cause = cause_of(notebook(SAMPLES["41-sdpa-invalid-configuration.log"]))
    assert (cause.cuda_error, [frame.line for frame in cause.stack]) == (9, [41, 28])


def test_carriage_returns_start_no_new_line():
    log = read(f"a\rb\rc\n\n1%\r2%\r{ILLEGAL_ACCESS}")
    assert (log.lines, log.events[0].line, log.events[0].text) == (3, 3, ILLEGAL_ACCESS)


def test_a_stream_that_gives_a_byte_at_a_time():
    class Trickle(io.BytesIO):
        def read(self, size=-1):
            return super().read(1)

    assert read_log(Trickle(gzip.compress(ILLEGAL_ACCESS.encode("utf-16")))).events[0].cuda_error == 700


def test_empty():
    assert (read(b"").lines, read(b"").events) == (0, ())


@pytest.mark.parametrize(
    "content", [random.Random(0).randbytes(5000), b"\x7fELF\x02\x01", b"PK\x03\x04", bytes(100), b"\x1f\x8b\x08"]
)
def test_binary_input_is_refused_unless_it_is_a_programs_output(content):
    with pytest.raises(DoctorError):
        read(content)
    assert read(content, strict=False).events == ()


def test_stray_bytes_inside_a_log():
    assert verdict(b"\xff\x00\x01\x02 start\n\xc3(" + ILLEGAL_ACCESS.encode()) == ("illegal-access", 700)


def test_a_truncated_gzip_gives_what_it_holds():
    log = read(gzip.compress(f"{ILLEGAL_ACCESS}\n{list(range(2000))}".encode())[:-500])
    assert log.events[0].cuda_error == 700
    assert "cut short" in log.gaps[0]


def test_repeats_are_folded_by_rank():
    log = read("".join(f"[rank{index % 2}]: ValueError: bad sample {index}\n" for index in range(10)))
    assert [(event.rank, event.line, event.count) for event in log.events] == [(0, 1, 5), (1, 2, 5)]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("indexSelectLargeIndex", "indexSelectLargeIndex"),
        ("void at::native::(anonymous namespace)::loss<T>(T *, int) [with T = float]", "at::native::loss"),
        ("operator()", "operator()"),
    ],
)
def test_a_device_assertion_names_its_kernel(function, name):
    cause = cause_of(f"../Loss.cu:250: {function}: block: [1,2,3], thread: [4,5,6] Assertion `t < `n`` failed.")
    kernel = cause.kernel
    assert (kernel.name, kernel.source.file, kernel.source.line) == (name, "../Loss.cu", 250)
    assert (kernel.block, kernel.thread, cause.assertion) == ((1, 2, 3), (4, 5, 6), "t < `n`")


def test_an_assertion_without_a_name_names_no_kernel():
    assert cause_of("unknown:0: unknown: block: [0,0,0], thread: [8,0,0] Assertion `x` failed.").kernel is None


TEXTS = st.sampled_from([text.encode() for text in SAMPLES.values()])
INSERTS = st.one_of(
    st.sampled_from([b"\n", b"\r", b"9" * 5000, b"\\ud800"]),
    st.binary(max_size=3),
    st.builds(lambda text, start: text[start : start + 200], TEXTS, st.integers(0, 1000)),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(TEXTS, st.lists(st.tuples(st.integers(0, 2000), st.sampled_from([0, 1, 30]), INSERTS), max_size=8))
def test_damaged_logs_are_read_without_raising(data, edits):
    for at, cut, insert in edits:
        data = data[:at] + insert + data[at + cut :]
    log = read(data, strict=False)
    diagnose(Attempt(log=log))
    assert all(1 <= event.line <= log.lines and len(event.text.encode()) < 2100 for event in log.events)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("E0301 10:00:00.0 1 api.py:874] failed (exitcode: -15) local_rank: 1 (pid: 9) of binary: x", (1, -15, True)),
        ("  rank      : 9 (local_rank: 1)\n  exitcode  : -15 (pid: 9)", (9, -15, False)),
        ("srun: error: node-a: task 11: Exited with exit code 3", (11, 3, False)),
        ("srun: error: node-a: task 2: Killed", (2, -9, False)),
        (
            "mpirun noticed that process rank 4 with PID 0 on node a exited on signal 11 (Segmentation fault).",
            (4, -11, False),
        ),
    ],
)
def test_a_launcher_gives_a_ranks_exit_status(text, expected):
    assert [(event.rank, event.exit_status, event.root_cause) for event in read(text).events] == [expected]
