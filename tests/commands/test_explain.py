import gzip
import io
import json
import os
import pty
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from doctor import COMMAND, doctor, run_code
from gpu_files import damaged, real_dump, real_report
from log_samples import ILLEGAL_ACCESS, LABELS, LOGS

from gpudoctor.errors import DoctorError
from gpudoctor.store import bundle

FAILING_LOG = f"step 1\nstep 2\n{ILLEGAL_ACCESS}\nRuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED\n".encode()


def explain(folder, *contents):
    for number, content in enumerate(contents):
        (folder / str(number)).write_bytes(content)
    return doctor("explain", "--json", *(folder / str(number) for number in range(len(contents))))


def outcomes(done):
    return [result["outcome"] for result in done.json["results"]]


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.fixture
def saved(tmp_path):
    return Path(run_code("raise KeyError('label')", "--out", tmp_path / "out").result["run_dir"])


def test_sample_logs_get_their_labels_in_the_order_given():
    done = doctor("explain", "--json", *(LOGS / label["file"] for label in LABELS))
    assert done.status == 0
    assert outcomes(done) == [label["outcome"] for label in LABELS]


@pytest.mark.parametrize("words", [["-"], [], ["/dev/stdin"]])
def test_a_pipe_gives_the_cause_its_line_and_its_victims(words):
    done = doctor("explain", *words, input=FAILING_LOG)
    assert done.status == 0
    assert done.stdout.startswith("ILLEGAL ACCESS   CUDA error 700, context dead, software")
    assert "Line 3" in done.stdout and "line 4: RuntimeError" in done.stdout and "gpudoctor run --deep" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_content_tells_inputs_apart(tmp_path, saved, pack):
    run_file = (saved / "run.json").read_bytes()
    contents = [real_dump("trap"), real_report("past.xml"), real_report("past.txt"), FAILING_LOG, run_file]
    done = explain(tmp_path, *map(pack, [*contents, zipped({"a/run.json": run_file}), real_report("ok.txt")]))
    assert done.status == 0
    assert outcomes(done) == ["context-corruption", *["illegal-access"] * 3, "error", "error", "ok"]


def test_a_saved_run_is_known_in_a_fence_and_in_any_order_of_keys(tmp_path, saved):
    run = json.loads((saved / "run.json").read_text())
    backwards = dict(reversed({**run, "padding": "x" * 100_000}.items()))
    texts = [json.dumps(each, indent=indent) for each in (run, backwards) for indent in (None, 1)]
    forms = [form.format(text).encode() for text in texts for form in ("{}", "```json\n{}\n```\n", "~~~\r\n{}\r\n~~~")]
    results = explain(tmp_path, *forms, gzip.compress(forms[-1]), forms[1][:300]).json["results"]
    assert [each["exception"] for each in results[:-1]] == ["KeyError"] * 13
    assert "cannot be read" in results[-1]["unable"]


@pytest.mark.slow
def test_flight_recorder_dumps_in_fences_are_read_as_dumps(tmp_path):
    bare = sorted((LOGS.parent / "collectives/late-json").iterdir())
    fenced = [tmp_path / path.name for path in bare]
    for path, copy in zip(bare, fenced, strict=True):
        copy.write_text(f"```json\n{path.read_text()}\n```\n")
    for count in (1, 3):
        results = [doctor("explain", "--json", *paths[:count]).result for paths in (bare, fenced)]
        assert results[0]["outcome"] == results[1]["outcome"] != "ok"
        assert results[0]["collectives"] == results[1]["collectives"]


def test_a_log_that_starts_like_a_json_document_is_read_whole(tmp_path):
    text = b'{"format": "text", "lr": 0.1}\n' + b"step 1\n" * 20_000 + FAILING_LOG
    results = explain(tmp_path, text, gzip.compress(text)).json["results"]
    assert [each["log_line"] for each in results] == [20_004] * 2


def test_a_dump_may_come_through_a_pipe():
    assert doctor("explain", "--json", input=real_dump("skew")).result["cuda_error"] == 716


def test_a_triggered_dump_names_what_was_running(tmp_path):
    result = explain(tmp_path, real_dump("spin")).result
    assert (result["outcome"], result["kernel"]["name"]) == ("hang", "spin_kernel")
    assert "triggered" in result["message"]


def test_bad_inputs_are_never_ok_and_cost_no_other_result(tmp_path, saved):
    run_file = (saved / "run.json").read_bytes()
    bad = {
        b"": "empty",
        b"\xef\xbb\xbf \r\n": "empty",
        gzip.compress(b""): "empty",
        random.Random(1).randbytes(5000): "binary",
        real_dump("trap")[:100]: "cut short",
        gzip.compress(real_dump("trap"))[:900]: "cut short",
        real_report("ok.xml")[:-20]: "cut short",
        b"========= COMPUTE-SANITIZER\nstep 1\n": "ends before its summary",
        b"========= COMPUTE-SANITIZER\n========= Error: Device not supported.\n": "checked nothing",
        gzip.compress("".join(f"step {n}\n" for n in range(999)).encode())[:-300]: "cut short",
        run_file[:200]: "cannot be read",
        zipped({"run.json": run_file})[:-30]: "cut short",
        zipped({"notes.txt": "hello"}): "no saved run",
        zipped({"run.json": run_file}, zipfile.ZIP_BZIP2): "deflate",
    }
    done = explain(tmp_path, *bad, FAILING_LOG)
    assert done.status == 2
    assert outcomes(done) == [*[None] * len(bad), "illegal-access"]
    for result, words in zip(done.json["results"], bad.values(), strict=False):
        assert words in result["unable"]
    assert len(done.stderr.splitlines()) == len(bad)


def test_a_missing_file_and_a_folder_of_no_runs_are_named(tmp_path):
    done = doctor("explain", tmp_path / "gone.log", tmp_path)
    assert (done.status, done.stdout) == (2, "")
    assert "gone.log: It cannot be read: No such file" in done.stderr and "holds no saved run" in done.stderr


@pytest.mark.slow
def test_a_saved_run_is_found_by_any_of_its_parts(saved):
    for name in (saved, saved / "run.json", saved / "1-plain", saved.parent):
        result = doctor("explain", "--json", name).result
        assert (result["exception"], result["exit_status"], result["run_dir"]) == ("KeyError", 1, str(saved))


def test_runs_in_one_folder_stay_apart_and_a_damaged_one_costs_no_other(saved):
    run_code("pass", "--out", saved.parent)
    shutil.copytree(saved, saved.with_name("broken"))
    (saved.with_name("broken") / "run.json").write_text("{")
    done = doctor("explain", "--json", saved.parent)
    assert (done.status, outcomes(done)) == (2, ["error", "ok", None])


def test_a_run_that_was_never_saved_is_judged_by_its_output(saved):
    (saved / "run.json").unlink()
    result = doctor("explain", "--json", saved).result
    assert result["exception"] == "KeyError" and "never saved" in result["notes"][0]


def test_with_no_argument_on_a_terminal_it_is_the_latest_run():
    ends = pty.openpty()
    try:
        assert "no saved run" in doctor("explain", stdin=ends[1]).stderr
        run_code("raise KeyError('label')")
        assert doctor("explain", "--json", stdin=ends[1]).result["exception"] == "KeyError"
    finally:
        for end in ends:
            os.close(end)


def test_names_in_a_zip_never_become_paths(tmp_path, saved):
    run_file, outside = (saved / "run.json").read_bytes(), tmp_path / "outside"
    names = [f"{outside}/run.json", f"{outside}/1-plain/output.log", f"{outside}/../output.log", "../../run.json"]
    assert outcomes(explain(tmp_path, zipped(dict.fromkeys(names, run_file)))) == ["error", "error"]
    assert not outside.exists()


def test_a_zip_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "LARGEST_UNPACKED", 1000)
    (tmp_path / "bomb.zip").write_bytes(zipped({"run.json": "{}", "1-plain/output.log": "0" * 1000}))
    with pytest.raises(DoctorError, match="unpacks to more than"):
        bundle.read_bundle(tmp_path / "bomb.zip")


def test_damaged_zips_and_run_files_each_get_an_answer(tmp_path, saved):
    rng, run_file = random.Random(5), (saved / "run.json").read_bytes()
    packed = zipped({"run.json": run_file, "1-plain/output.log": FAILING_LOG})
    contents = [damaged(data, rng, [b"\xff\xff\xff\xff", b"\0\0", b"null"]) for data in (packed, run_file) * 150]
    assert len(outcomes(explain(tmp_path, *contents))) == len(contents)


@pytest.mark.slow
def test_a_long_pipe_is_not_held_in_memory():
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    )
    text = b"step 17 loss 0.25 lr 3e-4 tokens 4096\n" * 5_000_000 + FAILING_LOG
    done = subprocess.run(
        [sys.executable, "-c", script, *COMMAND, "explain", "--json"], input=text, capture_output=True
    )
    assert json.loads(done.stdout)["results"][0]["log_line"] == 5_000_003
    assert int(done.stderr) < 150_000
