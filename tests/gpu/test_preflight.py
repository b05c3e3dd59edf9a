"""What the other groups need of the host. Each test names all that it finds missing."""

import importlib
import importlib.metadata
import platform
from pathlib import Path

import pytest

from baton.kernels.toolchain import missing_tools
from tests.gpu.harness.plugin import NEEDS_CUDA

LIBRARIES = [
    "torch", "triton", "transformers", "safetensors", "psutil", "prometheus_client", "pydantic",
    "grpc", "google.protobuf", "grpc_health", "grpc_reflection", "llguidance", "starlette",
    "uvicorn", "einops", "fla", "tvm_ffi", "flashinfer", "nixl",
]  # fmt: skip
BATON = ["router.server", "prefill_worker.role", "decode_worker.role", "baton.kernels.cuda"]
GPU_BYTES = 20 * 2**30


def import_errors(modules):
    errors = []
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            errors.append(f"{module} ({error})")
    return errors


def test_packages(record_property):
    if errors := import_errors(LIBRARIES) or import_errors(BATON):
        pytest.fail(f"can't import {'; '.join(errors)}. `make gpu-kit` packs most of them.", False)
    packages = ["torch", "triton", "transformers", "flashinfer-python", "fla-core", "nixl"]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    record_property("versions", ", ".join([f"Python {platform.python_version()}", *versions]))
    torch = importlib.import_module("torch")
    assert torch.__version__ >= "2.11"


def test_build_tools(on_gpu):
    if not on_gpu:
        pytest.skip(NEEDS_CUDA)
    if missing := missing_tools(flashinfer=True, hopper=is_hopper()):
        pytest.fail(f"building the GPU's kernels needs {'; '.join(missing)}", False)


def is_hopper():
    """Or may be, if that can't be told."""
    if import_errors(["torch"]):
        return True
    cuda = importlib.import_module("torch").cuda
    return not cuda.is_available() or cuda.get_device_capability(0) == (9, 0)


def test_prebuilt_modules_load(on_gpu, record_property):
    import torch
    import tvm_ffi
    from flashinfer.jit.env import FLASHINFER_AOT_DIR

    if not (on_gpu or torch.version.cuda):  # They need the CUDA runtime that torch loads.
        pytest.skip(NEEDS_CUDA)
    modules = sorted(Path(FLASHINFER_AOT_DIR).glob("*/*.so"))
    record_property("prebuilt FlashInfer modules", len(modules))
    for module in modules:
        assert tvm_ffi.load_module(str(module)).implements_function("plan")


def test_card(gpu, record_property):
    import torch

    if not torch.cuda.is_available():
        problem = f"torch {torch.__version__} finds no GPU; --device cpu rehearses without one"
        pytest.fail(problem, False)
    free, total = torch.cuda.mem_get_info(gpu)
    record_property("card", f"{torch.cuda.get_device_name(gpu)}, {total / 2**30:.0f} GiB")
    assert torch.cuda.get_device_capability(gpu) >= (8, 0), "the card is older than Ampere"
    assert free >= GPU_BYTES, f"only {free / 2**30:.0f} GiB of the card are free"


def test_a_triton_kernel_launches(gpu):
    import torch

    from baton.kernels.cuda import norms

    x = torch.full((1, 1, 64), 3.0, device=gpu)
    assert norms.rms_norm(x, torch.ones(1, 64, device=gpu), 0.0).cpu().allclose(torch.ones(64))
