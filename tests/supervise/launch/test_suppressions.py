"""The rules that drop libraries' reports, matched from the top of a host stack as initcheck's XML gives it."""

import re
from xml.etree import ElementTree

import pytest

from gpudoctor.supervise.launch.sanitizer import _without_library_kernels


def matches(rule, stack):
    frames = [{"func": function, "module": f"/lib/{file}"} for function, file in stack]
    return len(rule) <= len(frames) and all(
        re.fullmatch(field.text, frame[field.tag])
        for wanted, frame in zip(rule, frames, strict=False)
        for field in wanted
    )


@pytest.mark.parametrize(
    "call, caller, is_dropped",
    [
        ("LaunchKernel", "libtorch_cuda.so", True),
        ("LaunchKernelEx", "libcudnn_ops.so.9", True),
        ("LaunchKernel", "my_ops.so", False),
        ("GraphLaunch", "libtorch_cuda.so", False),
    ],
)
def test_only_a_librarys_own_launches_are_suppressed(tmp_path, call, caller, is_dropped):
    rules = ElementTree.parse(_without_library_kernels("initcheck", tmp_path)[1]).iter("hostStack")
    stack = [
        (f"cu{call}", "libcuda.so.1"),
        (f"cuda{call}", "libcudart.so.13"),
        ("f", caller),
        ("g", "libtorch_cuda.so"),
    ]
    assert any(matches(rule, stack) for rule in rules) == is_dropped
