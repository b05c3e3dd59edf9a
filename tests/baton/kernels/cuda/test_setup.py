"""What a GPU's host must have, and what Baton says if it doesn't."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from baton.errors import SetupError
from baton.kernels import toolchain
from baton.kernels.cuda import CudaKernels

ROOT = Path(__file__).parents[4]
TOOLS = {
    "bin/gcc": "a C compiler",
    "python/include/Python.h": "Python's headers",
    "cuda/bin/nvcc": "nvcc",
    "bin/c++": "a C++ compiler",
    "bin/ninja": "ninja",
    "cuda/lib64/libcudart.so": "libcudart.so",
    "cuda/lib64/stubs/libcuda.so": "libcuda.so",
    "cuda/include/curand_kernel.h": "cuRAND's headers",
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A made-up machine that has every tool."""
    for name in TOOLS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    environment = dict(PATH=str(tmp_path / "bin"), CUDA_HOME=str(tmp_path / "cuda"))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "python" / name))
    monkeypatch.setattr(toolchain, "SYSTEM_PREFIXES", [tmp_path / "usr"])
    return tmp_path


def missing(monkeypatch, dtype=torch.bfloat16, capability=(9, 0)):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    try:
        CudaKernels(torch.device("cpu"), dtype)
    except SetupError as error:
        tools = str(error).removeprefix("Building the GPU's kernels needs ").removesuffix(".")
        return [tool.partition(" (")[0] for tool in tools.split("; ")]
    return []


@pytest.mark.parametrize("file", TOOLS)
def test_a_missing_tool_is_named(host, monkeypatch, file):
    assert missing(monkeypatch) == []
    (host / file).unlink()
    assert missing(monkeypatch) == [TOOLS[file]]


def test_one_error_names_all_that_this_gpu_and_dtype_need(host, monkeypatch):
    for file in TOOLS:
        (host / file).unlink()
    names = list(TOOLS.values())
    assert missing(monkeypatch) == names
    assert missing(monkeypatch, capability=(8, 0)) == names[:-1]
    assert missing(monkeypatch, dtype=torch.float32) == names[:2]
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    assert missing(monkeypatch) == names[:2]


@pytest.mark.parametrize(
    ("file", "place", "variable", "value"),
    [
        ("bin/gcc", "bin/clang", "", ""),
        ("bin/c++", "opt/g++-13", "CXX", "{}/opt/g++-13 -pipe"),
        ("bin/ninja", "python/scripts/ninja", "", ""),
        ("cuda/lib64/stubs/libcuda.so", "usr/lib/x86_64-linux-gnu/libcuda.so", "", ""),
        ("cuda/lib64/stubs/libcuda.so", "opt/libcuda.so", "LIBRARY_PATH", "/nowhere:{}/opt"),
        ("cuda/lib64/stubs/libcuda.so", "opt/libcuda.so", "FLASHINFER_EXTRA_LDFLAGS", "-L{}/opt"),
        ("cuda/include/curand_kernel.h", "opt/curand_kernel.h", "CPATH", "{}/opt"),
    ],
)
def test_a_tool_is_found_where_the_build_would(host, monkeypatch, file, place, variable, value):
    os.renames(host / file, host / place)
    os.environ[variable] = value.format(host)
    assert missing(monkeypatch) == []


def test_a_missing_package_names_the_documented_command_and_pip_takes_it():
    code = "import sys; sys.modules['flashinfer'] = None; import baton.kernels.cuda"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "SetupError: Serving on a GPU needs flashinfer: start with `make serve`" in error
    command = re.search(r"`(pip install .*?)`", error.splitlines()[-1])[1]
    assert command in (ROOT / "docs/gpu.md").read_text()
    subprocess.run([sys.executable, "-m", *command.split(), "--dry-run"], cwd=ROOT, check=True)
