import json
import shutil
import subprocess
import sys
import venv

import psutil
import pytest
from stand_in_machine import install, use_stand_ins

from gpudoctor.diagnose.environment import find_known_issues, find_problems
from gpudoctor.errors import DoctorError
from gpudoctor.system.environment import collect
from gpudoctor.system.packages import find_interpreter, installed_versions

KERNELS = ["torch kernel", "cuBLAS kernel", "cuDNN kernel", "Triton kernel"]


@pytest.fixture
def examine(monkeypatch, tmp_path):
    def run(mishaps="", **options):
        use_stand_ins(monkeypatch, tmp_path, mishaps)
        return collect(**options)

    return run


def kinds(environment):
    return [problem.kind for problem in find_problems(environment)]


def test_a_healthy_machine(examine):
    environment = examine()
    assert kinds(environment) == []
    assert [environment.check(name).status for name in KERNELS] == ["ok"] * 4
    assert (environment.driver.version, environment.driver.cuda) == ("580.178.04", "13.0")
    assert (environment.torch.cudnn, environment.torch.nccl, environment.triton) == ("9.19.0", "2.28.9", "3.6.0")
    gpu = environment.gpus[1]
    assert (gpu.name, gpu.capability, gpu.pci_address) == ("NVIDIA H100 80GB HBM3", "9.0", "00000000:00:06.0")
    assert (gpu.corrected_errors, gpu.uncorrected_errors, gpu.remapped_rows) == (7, 0, 3)
    assert (gpu.throttling, gpu.nvlinks, gpu.peers, gpu.mig) == (["power cap"], 18, {"0": "NVLink"}, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishaps", "name", "status", "detail"),
    [
        ("torch.import=segfault", "import torch", "crashed", "Segmentation fault"),
        ("torch.import=undefined+symbol", "import torch", "failed", "RuntimeError: undefined symbol"),
        ("torch.import=exit", "import torch", "failed", "SystemExit"),
        ("torch.kernel=no+kernel+image", "torch kernel", "failed", "no kernel image"),
        ("torch.cudnn=abort", "cuDNN kernel", "crashed", "Unable to load libcudnn_graph.so.9"),
        ("triton.import=segfault", "import triton", "crashed", "Segmentation fault"),
        ("triton.kernel=no+C+compiler", "Triton kernel", "failed", "no C compiler"),
        ("nvmlInit=segfault", "ask NVML", "crashed", "Segmentation fault"),
    ],
)
def test_a_broken_part_is_one_problem(examine, mishaps, name, status, detail):
    environment = examine(mishaps)
    assert kinds(environment) == [f"check-{status}"]
    assert detail in environment.check(name).detail
    assert environment.packages["torch"] == "2.11.0"
    assert environment.gpus or environment.torch


@pytest.mark.slow
def test_a_hung_driver_is_given_up_on_and_nothing_is_left_running(examine, tmp_path):
    environment = examine("torch.cuda=hang nvmlInit=hang", limit_s=4)
    assert [check.name for check in environment.checks if check.status == "hung"] == ["start CUDA", "ask NVML"]
    assert environment.torch.version == "2.11.0+cu130"
    pids = (tmp_path / "hung").read_text().split()
    assert len(pids) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


@pytest.mark.slow
def test_one_hung_call_keeps_the_facts_before_it(examine):
    environment = examine("nvmlDeviceGetEccMode=hang")
    assert kinds(environment) == ["gpu-unresponsive"] * 2
    assert (environment.gpus[0].capability, environment.gpus[0].ecc) == ("9.0", None)


def test_missing_packages_are_no_problem(examine):
    environment = examine("torch.import=absent triton.import=absent pynvml.import=absent")
    assert kinds(environment) == []
    assert environment.check("import torch").status == "missing"


def test_a_driver_that_was_updated_without_a_reboot(examine):
    assert kinds(examine("nvmlInit=Driver/library+version+mismatch")) == ["driver-mismatch"]


def test_a_kernel_that_gives_wrong_values_fails(examine, monkeypatch):
    monkeypatch.setenv("WRONG_SUMS", "1")
    assert "should be 3" in examine().check("torch kernel").detail


def test_a_smoke_test_that_the_other_crowded_out_is_run_again(examine):
    assert examine("triton.kernel=busy-once").check("Triton kernel").status == "ok"


def build_cudnn(folder, minor):
    folder.mkdir(parents=True)
    source = f"int cudnnGetProperty(int part, int *value) {{ *value = (int[]){{9, {minor}, 0}}[part]; return 0; }}"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcudnn.so.9"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
@pytest.mark.parametrize(
    ("loaded", "version", "problems", "bugs"),
    [("{}/nvidia/cudnn/lib/libcudnn.so.9", "9.26.0", [], 0), ("libcudnn.so.9", "9.14.0", ["shadowed-library"], 1)],
)
def test_the_loaded_cudnn_is_asked_for_its_version(examine, monkeypatch, tmp_path, loaded, version, problems, bugs):
    build_cudnn(tmp_path / "nvidia/cudnn/lib", 26)
    build_cudnn(tmp_path / "system", 14)
    install(tmp_path, "nvidia_cudnn_cu13", "9.26.0.37", RECORD="nvidia/cudnn/lib/libcudnn.so.9,sha256=x,1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "system"), prepend=":")
    monkeypatch.setenv("STAND_IN_LIBRARIES", loaded.format(tmp_path))
    environment = examine()
    assert environment.library("cudnn").version == version
    assert (kinds(environment), len(find_known_issues(environment))) == (problems, bugs)


def test_the_source_of_git_and_editable_installs(examine, tmp_path):
    checkout = tmp_path / "my checkout"
    subprocess.run(["git", "init", "-q", checkout], check=True)
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    editable = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    from_git = {"url": "https://example.com/mamba", "vcs_info": {"commit_id": "abc123"}}
    install(tmp_path, "flash_attn", "2.8.0", **{"direct_url.json": json.dumps(editable)})
    install(tmp_path, "mamba_ssm", "2.2.4", **{"direct_url.json": json.dumps(from_git)})
    install(tmp_path, "xformers", "0.0.30", **{"direct_url.json": "{cut off"})
    found = {entry.name: (entry.commit, entry.editable) for entry in examine().distributions}
    assert found["flash-attn"] == (head, True)
    assert found["mamba-ssm"] == ("abc123", False)
    assert found["xformers"] == (None, False)


def test_another_environment_needs_neither_pip_nor_gpudoctor(tmp_path, monkeypatch):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = (tmp_path / "other").glob("lib/*/site-packages")
    install(packages, "Transformer_Engine", "2.9.0")
    install(packages, "requests", "2.0")
    install(packages, "~orch", "1.0")
    (packages / "vllm-0.1.dist-info").mkdir()
    (tmp_path / "torch.py").write_text("raise SystemExit('the working folder is on the path')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    environment = collect("other")
    assert (environment.python.kind, environment.check("import torch").status) == ("venv", "missing")
    assert environment.packages == installed_versions("other/bin/python") == {"transformer-engine": "2.9.0"}


@pytest.mark.parametrize("python", ["", "no-such-python", "/", "/etc/passwd", "true", "sh"])
def test_what_is_not_python_is_refused(python):
    with pytest.raises(DoctorError, match="--python"):
        find_interpreter(python)


def test_an_interpreter_that_has_gone_has_no_versions():
    assert installed_versions(sys.executable + "-gone") == {}
