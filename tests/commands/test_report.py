import json
import os
import re
import secrets
import socket
import sys
import zipfile
from pathlib import Path

import pytest
from doctor import doctor, run_code, run_python
from log_samples import ILLEGAL_ACCESS
from markdown_it import MarkdownIt
from saved_jobs import quick_environment  # noqa: F401

from gpudoctor.report.folded_log import folded_log
from gpudoctor.report.issue import LONGEST_ISSUE

ANSWER = {
    "smallest": {"seqs": [1, 2]},
    "passing": [{"seqs": [2, 2]}],
    "conclusions": ["It fails when a length is odd."],
    "trials": 23,
    "complete": True,
    "reproducer": {
        "command": "python '/my runs/7/reproduce.py'",
        "script": "reproduce.py",
        "fails": "It fails in a plain run.",
    },
}


def report(*words, **options):
    done = doctor("report", *words, **options)
    assert done.status == 0, done.stderr
    return done.stdout


def contents(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name).decode(errors="replace") for name in archive.namelist()}


def edit_run(folder, **fields):
    path = Path(folder, "run.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def test_the_report_has_every_part_and_the_bundle_gives_the_same_diagnosis(tmp_path):
    code = f"import sys; [print('step', n) for n in range(5000)]; print({ILLEGAL_ACCESS!r}); print('x\\n' * 999); 1 / 0"
    ran = run_code(code).result
    text = report("--bundle", tmp_path / "b.zip")
    assert text.startswith(f"## {ran['outcome'].replace('-', ' ').capitalize()}")
    assert re.findall("^### (.*)", text, re.MULTILINE) == ["To reproduce", "Output", "Environment"]
    assert "\nstep 0\n" in text and f"\n{ILLEGAL_ACCESS}\n" in text and "\nZeroDivisionError" in text
    assert "\nstep 2500\n" not in text and "another host" not in text
    assert contents(tmp_path / "b.zip")["report.md"] == text
    opened = doctor("explain", "--json", tmp_path / "b.zip").result
    for field in ("outcome", "cuda_error", "sticky", "message", "log_line", "victims", "exit_status"):
        assert opened[field] == ran[field]


@pytest.mark.slow
def test_secrets_of_the_run_appear_nowhere(tmp_path):
    variable, argument = (f"{secrets.token_hex(6)}.{secrets.token_hex(6)}" for _ in range(2))
    printed = f"hf_{secrets.token_hex(16)}"
    script = tmp_path / "t.py"
    script.write_text(
        "import os, sys\n"
        f"key = os.environ['MY_API_KEY']; print(key, sys.argv[2], '{printed}', os.listdir(sys.argv[3]))\n"
        "print(key[:9] + '\\x1b[K' + key[9:], 'RuntimeError: ' + 'x' * 280, key)\n"
        f"raise ValueError(key + ' ' + sys.argv[2] + ' {variable}')\n"
    )
    (tmp_path / "py").symlink_to(sys.executable)
    words = ["--", "./py", "t.py", "--password", argument, tmp_path / "out"]
    ran = doctor("run", "--json", "--out", tmp_path / "out", *words, env={"MY_API_KEY": variable}, cwd=tmp_path).result
    assert argument[:12] in ran["run_dir"]
    reports = Path(ran["run_dir"], "1-plain", "sanitizer")
    reports.mkdir()
    (reports / "report.1.txt").write_text(f"========= Target {variable}\n")
    text = report("--bundle", tmp_path / "b.zip")
    files = contents(tmp_path / "b.zip")
    assert "run-1/1-plain/sanitizer/report.1.txt" in files
    assert json.loads(files["run-1/run.json"])["secret_fingerprints"] == []
    everything = text + json.dumps(files)
    for piece in (*variable.split("."), *argument.split("."), printed[3:], os.path.expanduser("~/")):
        assert piece not in everything
    assert "ValueError: [redacted] [redacted]" in text
    assert variable in report("--no-redact", "--bundle", tmp_path / "b.zip")
    assert json.loads(contents(tmp_path / "b.zip")["run-1/run.json"])["secret_fingerprints"] == []


def test_a_long_message_is_not_cut_inside_a_secret(tmp_path):
    secret = secrets.token_hex(16)
    run_code("import os; raise ValueError('word ' * 796 + os.environ['MY_API_KEY'])", env={"MY_API_KEY": secret})
    report("--bundle", tmp_path / "b.zip")
    assert secret[:12] not in json.dumps(contents(tmp_path / "b.zip"))


@pytest.mark.slow
def test_a_search_that_saved_no_run_still_knows_its_secrets(tmp_path):
    secret = secrets.token_hex(16)
    words = ["--vary", "n=1..2", "--json", "--", sys.executable, "-c", "1 / 0", "{n}", secret]
    folder = Path(doctor("bisect", *words, env={"MY_API_KEY": secret}).json["run_dir"])
    (folder / "run.json").unlink()
    assert secret in report(folder, "--no-redact") and secret not in report(folder)


@pytest.mark.slow
def test_the_python_behind_a_shell_is_the_one_examined():
    folder = doctor("run", "--json", "--", "sh", "-c", '"$0" -c 1/0; exit 1', sys.executable).result["run_dir"]
    assert json.loads(Path(folder, "run.json").read_text())["python"] == sys.executable
    assert "own Python is not known" not in report()


@pytest.mark.slow
def test_hostile_text_stays_text_and_the_report_stays_small(tmp_path):
    hostile = "```\n</details>\n# Heading\n<img src=x> @someone \x1b]0;title\x07\x1b[2J \x9b \u202e [red]"
    script = tmp_path / "hostile.py"
    script.write_text(f"text = {hostile!r}\nprint(('`' * 5000 + text + '\\n') * 300)\nraise ValueError(text[4:] * 99)")
    run_python(args=[script, hostile, "`" * 90_000])
    text = report()
    assert len(text) <= LONGEST_ISSUE
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text)
    page = MarkdownIt().render(text)
    assert "<img" not in page and "<h1" not in page and page.count("</details>") == 1
    assert "<h3>Environment</h3>" in page


def test_a_case_comes_with_a_standalone_script():
    folder = run_code("1 / 0").result["run_dir"]
    edit_run(folder, name="rope-offset/fail", target=["rope-offset/fail"], recipe="rope-offset", parameters={"n": 3})
    text = report("rope-offset")
    assert "gpudoctor run rope-offset/fail\ngpudoctor run -- python reproduce.py\n" in text
    [script] = [token.content for token in MarkdownIt().parse(text) if token.info == "python"]
    assert "@triton.jit" in script and "n=3," in script and compile(script, "reproduce.py", "exec")


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.slow
def test_a_search_adds_its_inputs_and_its_reproducer(interrupted):
    folder = Path(run_code("1 / 0").result["run_dir"])
    (folder / "bisect.json").write_text(json.dumps({"format": 1, "answer": {**ANSWER, "complete": not interrupted}}))
    (folder / "reproduce.py").write_text("print('small')\n")
    if interrupted:
        (folder / "run.json").unlink()
    text = report()
    for part in (
        "failing input: `seqs=1,2`",
        "Passing input: `seqs=2,2`",
        "\npython reproduce.py\n",
        "length is odd",
        "23 trials",
        "print('small')",
    ):
        assert part in text
    assert ("did not finish" in text) is interrupted


@pytest.mark.slow
def test_dumps_go_in_only_on_request(tmp_path):
    dumps = Path(run_code("1 / 0").result["run_dir"], "1-plain", "dumps")
    dumps.mkdir(exist_ok=True)
    (dumps / "7.core").write_text("weights")
    report("--bundle", tmp_path / "b.zip")
    assert "weights" not in contents(tmp_path / "b.zip").values()
    report("--bundle", tmp_path / "b.zip", "--include-dumps")
    assert contents(tmp_path / "b.zip")["run-1/1-plain/dumps/7.core"] == "weights"


def test_a_run_from_elsewhere_is_said_to_be_and_its_interpreter_is_not_started(tmp_path):
    folder = run_code("1 / 0").result["run_dir"]
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    python.chmod(0o700)
    edit_run(folder, host=f"not-{socket.gethostname()}", user="another", python=str(python))
    assert report(Path(folder).name, "--out", tmp_path / "report.md") == ""
    assert "another host" in (tmp_path / "report.md").read_text()
    assert not (tmp_path / "started").exists()


@pytest.mark.slow
def test_refusals_leave_files_as_they_were(tmp_path):
    assert "no saved run" in doctor("report").stderr
    folder = Path(run_code("1 / 0").result["run_dir"])
    old = tmp_path / "old.zip"
    old.write_text("old")
    refused = [["nothing"], ["--include-dumps"], ["--bundle", tmp_path / "no" / "b.zip"], ["--out", tmp_path], [old]]
    refused += [["--bundle", old, "--out", old], ["--out", folder / "run.json"], ["--bundle", folder]]
    (folder / "bisect.json").write_text("{")
    for words in [*refused, ["--bundle", old]]:
        done = doctor("report", *words)
        assert (done.status, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), words
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"


def test_folding_keeps_the_error_when_room_is_short():
    lines = ["y" * 300] * 1000
    lines[499] = "10%\r" + "z" * 900 + "Boom: here\r20%"
    folded = folded_log("\n".join(lines), 500, "Boom: here", 3000)
    assert len(folded) <= 3000 and "Boom: here" in folded
    assert folded_log("a\nb\n", None, "", 3000) == "a\nb"
