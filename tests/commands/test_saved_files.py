"""`explain` and `bisect --resume` on files as people pass them on: renamed, pasted, packed or damaged."""

import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from doctor import FIXTURES, doctor
from gpu_files import real_report

RUN = FIXTURES / "runs" / "plain-cuda"


def explain(content):
    return doctor("explain", "--json", input=content).result


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda xml: b"```xml\n" + xml + b"```\n",
        lambda xml: gzip.compress(b"step 1\nstep 2\n" + xml),
        lambda xml: xml.replace(b"Invalid ", "Invalid\u00a0".encode()),
    ],
    ids=["fenced", "after-output", "no-break-spaces"],
)
def test_sanitizer_xml_gives_the_same_finding(change):
    clean, changed = (explain(each) for each in (real_report("over.xml"), change(real_report("over.xml"))))
    assert changed["outcome"] == "illegal-access" and changed["kernel"] == clean["kernel"] is not None


def test_clean_xml_does_not_hide_the_programs_own_error():
    result = explain(b"RuntimeError: CUDA out of memory.\n" + real_report("ok.xml").replace(b"/>", b">"))
    assert result["outcome"] == "out-of-memory"


def test_gpudoctors_other_files_are_not_called_healthy_logs(tmp_path):
    (tmp_path / "result.json").write_text(doctor("explain", "--json", RUN).stdout)
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    [search] = FIXTURES.glob("format-1/search/*/bisect.json")
    advice = {
        RUN / "1-plain" / "launch" / "launch.json": "gpudoctor replay",
        search: "gpudoctor report",
        tmp_path / "result.json": "run_dir",
        tmp_path / "empty.zip": "holds no saved run",
    }
    finished = doctor("explain", "--json", *advice)
    assert finished.status == 2
    for result, words in zip(finished.json["results"], advice.values(), strict=True):
        assert words in result["unable"]


def test_a_tar_archive_is_said_to_be_one(tmp_path):
    archive = shutil.make_archive(tmp_path / "run", "gztar", RUN)
    result = doctor("explain", "--json", archive).result
    assert result["outcome"] == "illegal-access" and "Unpack it" in " ".join(result["notes"])


def test_the_error_for_a_piped_run_names_no_temporary_file():
    assert explain((RUN / "run.json").read_bytes()[:300])["unable"].startswith("This saved run cannot be read")


def test_an_empty_dump_among_the_ranks_is_not_taken_for_a_log(tmp_path):
    folder = shutil.copytree(FIXTURES / "collectives" / "late", tmp_path / "dumps")
    (folder / "trace_rank_1").write_bytes(b"")
    refused, rest = doctor("explain", "--json", folder).json["results"]
    assert "may have died" in refused["unable"] and rest["outcome"] == "hang"


def test_a_search_with_an_unknown_result_is_refused_and_kept():
    answer = doctor("bisect", "--json", "--vary", "n=1..1", "--", "false", "{n}").json
    file = Path(answer["run_dir"], "bisect.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "history": [[{"n": 1}, "FAILS"]]}))
    finished = doctor("bisect", "--resume")
    assert finished.status == 2 and "cannot be read" in finished.stderr and file.exists()
    file.write_text("")
    assert "run `gpudoctor bisect` again" in doctor("report", file.parent).stderr
