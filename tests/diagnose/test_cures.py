import json
import sys

import pytest
from doctor import doctor
from log_samples import ILLEGAL_ACCESS, LABELS, LOGS, read, reports, sample

from gpudoctor.diagnose.cures import find_cures
from gpudoctor.diagnose.judge import diagnose
from gpudoctor.evidence import xids
from gpudoctor.evidence.cures import cure_table
from gpudoctor.evidence.run import Attempt

EXAMPLES = dict(line.split("\t") for line in (LOGS / "cures.txt").read_text().splitlines())


def cures(text):
    attempt = Attempt(log=read(text))
    return find_cures(diagnose(attempt), attempt)


def names(text):
    return [cure.name for cure in cures(text)]


@pytest.mark.parametrize("name", cure_table())
def test_each_entry_is_found_by_its_example(name):
    (cure,) = cures(EXAMPLES[name].replace("\\n", "\n"))
    assert cure.name == name and cure.source.startswith("https://")


@pytest.mark.parametrize(
    ("number", "name", "origin"),
    [
        (85, "mismatched-collectives", "program"),
        (89, "infiniband-retries", "network"),
        (91, "small-dev-shm", "set-up"),
        (93, "two-ranks-on-one-gpu", "set-up"),
        (101, "old-ptxas", "set-up"),
        (102, "built-for-another-torch", "set-up"),
        (105, "gpu-already-in-use", "GPU memory"),
        (107, "ray-host-memory", "host memory"),
        (112, "killed", "outside signal"),
        (115, "not-a-number", "program"),
        (116, "closed-terminal", "outside signal"),
    ],
)
def test_sample(number, name, origin):
    assert [(cure.name, cure.origin) for cure in cures(sample(number))] == [(name, origin)]


@pytest.mark.parametrize(("label", "text"), [pytest.param(label, text, id=label["name"]) for label, text in reports()])
def test_a_report_gets_its_outcome_line_rank_and_cure(label, text):
    diagnosis = diagnose(Attempt(log=read(text)))
    assert diagnosis.outcome == label["outcome"]
    assert label.get("line", "") in (diagnosis.message or "")
    assert diagnosis.rank == (int(label["rank"]) if "rank" in label else None)
    assert [cure.name for cure in diagnosis.cures] == label.get("cure", "").split()


def test_the_ranks_that_differ_are_shown():
    assert cures(sample(85))[0].seen.startswith(
        "rank 3 is in collective 61207, allgather_base of 512 elements; 3 ranks"
    )


def test_every_xid_that_can_be_a_cause_has_an_action():
    causes = [number for number in range(1000) if (xid := xids.by_number(number)) and xid.outcome]
    assert [number for number in causes if not names(f"NVRM: Xid (PCI:0): {number}, x")] == []


@pytest.mark.parametrize(
    "text",
    [
        *((LOGS / label["file"]).read_text() for label in LABELS if label["outcome"] == "ok"),
        sample(29),
        sample(55),
        sample(59),
        ILLEGAL_ACCESS + "\nOSError: [Errno 24] Too many open files",
        "WARNING: No CUDA GPUs are available, falling back to the CPU\nKeyError: 'a'",
        "KeyError: 'a'\nWARNING: too many open files\nKilled",
        "MemoryError: std::bad_alloc: out_of_memory: RMM failure",
        "A worker died or was killed. There are some potential root causes. (1) It is killed by SIGKILL.",
    ],
    ids=lambda text: text[:30],
)
def test_with_no_sign_there_is_no_guess(text):
    assert names(text) == []


def test_a_watched_run_is_not_told_to_run_under_gpudoctor():
    attempt = Attempt(ending="exit", status=1, log=read("NVRM: Xid (PCI:0): 31, x"))
    assert (diagnose(attempt).xid, diagnose(attempt).cures) == (31, ())


NCCL_FAILS = (
    "print('n:1:2 [0] shm.cc:8 NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes', flush=True)\n"
    "raise RuntimeError('NCCL Error 2: unhandled system error')"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "name"),
    [
        (NCCL_FAILS, "small-dev-shm"),
        ("raise RuntimeError('NCCL error\\nLast error:\\nDuplicate GPU detected : 0 and 1')", "two-ranks-on-one-gpu"),
        ("import os; os.kill(os.getpid(), 9)", "killed"),
    ],
)
def test_a_run_shows_its_cure_in_every_view(program, name):
    cure = cure_table()[name].cure
    ran = doctor("run", "--json", "--", sys.executable, "-c", program)
    assert [each["name"] for each in json.loads(ran.stdout)["results"][0]["cures"]] == [name]
    assert cure.source in doctor("explain").stdout


@pytest.mark.slow
def test_a_report_holds_the_cure():
    doctor("run", "--", sys.executable, "-c", NCCL_FAILS)
    assert cure_table()["small-dev-shm"].cure.source in doctor("report").stdout


def test_a_reason_on_one_stream_is_not_lost_in_an_unfinished_line_of_the_other():
    unfinished = "import os, time; os.write(2, b'  File \"a.py\", line 1, in <module>'); time.sleep(0.3)\n"
    result = doctor("run", "--", sys.executable, "-c", unfinished + NCCL_FAILS)
    assert cure_table()["small-dev-shm"].cure.source in result.stdout


SKIPPED_BATCH = (
    "WARNING: CUDA out of memory. Tried to allocate 32.00 MiB (GPU 0; 8 GiB total capacity), skipping batch\n"
)
NO_PROVIDER = (
    "[E:onnxruntime:Default] Failed to load library libonnxruntime_providers_cuda.so with error: "
    "libcudnn.so.9: cannot open shared object file\n"
)
UNFINISHED_REDUCTION = "RuntimeError: Expected to have finished reduction in the prior iteration"
PROVIDER_CHECK = 'assert "CUDAExecutionProvider" in session.get_providers()'


@pytest.mark.parametrize(
    ("before", "code", "error", "cure"),
    [
        (SKIPPED_BATCH, "model(x)", UNFINISHED_REDUCTION, "torch-out-of-memory"),
        (SKIPPED_BATCH + "step 5 loss 2\nstep 6 loss 1\n", "model(x)", UNFINISHED_REDUCTION, "unused-parameters"),
        (SKIPPED_BATCH, "model(x)", "KeyError: 'labels'", None),
        (NO_PROVIDER, PROVIDER_CHECK, "AssertionError", "missing-cuda-library"),
        (NO_PROVIDER, "load(path, ['CUDAExecutionProvider'])", "ValueError: bad model", None),
        ("WARNING: libnccl.so.2: cannot open shared object file\n", PROVIDER_CHECK, "AssertionError", None),
        ("", "load(path)", f"RuntimeError: {NO_PROVIDER}", "missing-cuda-library"),
    ],
)
def test_a_caught_error_is_the_cause_only_of_what_is_known_to_follow_from_it(before, code, error, cure):
    text = f'{before}Traceback (most recent call last):\n  File "job.py", line 3, in <module>\n    {code}\n{error}\n'
    assert [each.name for each in cures(text)] == [cure] * bool(cure)


def test_a_run_gets_the_cure_of_the_caught_error_too():
    code = f"print({SKIPPED_BATCH!r}, flush=True); raise RuntimeError({UNFINISHED_REDUCTION.partition(': ')[2]!r})"
    [cure] = doctor("run", "--json", "--", sys.executable, "-c", code).result["cures"]
    assert (cure["name"], cure["seen"] in SKIPPED_BATCH) == ("torch-out-of-memory", True)


STEPS = "step 1 loss 3\nstep 2 loss 2\nstep 3 loss 1\n"


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (NO_PROVIDER, "ok"),
        (f"onnxruntime: {NO_PROVIDER}", "ok"),
        (NO_PROVIDER.replace("libcudnn.so.9: cannot open shared object file", "bad ELF header"), "ok"),
        (f"ray.exceptions.RayTaskError(RuntimeError): {NO_PROVIDER}", "environment"),
        (f"- **Exception Message:** {NO_PROVIDER}", "environment"),
        ("/usr/bin/ld: cannot find -lcurand\n", "environment"),
        (f"/usr/bin/ld: cannot find -lcurand\n{STEPS}", "ok"),
        (f"/usr/bin/ld: cannot find -lcuda\n{STEPS}", "ok"),
        (f"/usr/bin/ld: cannot find -lcurand\n{STEPS}Process finished with exit code 1\n", "error"),
    ],
)
def test_a_library_that_the_job_did_without_is_no_failure(text, outcome):
    assert diagnose(Attempt(log=read(text))).outcome == outcome
