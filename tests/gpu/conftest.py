"""The suite for a real GPU. It needs no Ray, gRPC or download."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.errors import SetupError
from baton.kernels.interface import AttentionShape, LatentShape

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
os.environ.setdefault("UCX_NET_DEVICES", "lo")


def pytest_addoption(parser):
    parser.addoption("--tune", action="store_true", help="tune fla's kernels, as a server does")


def pytest_sessionstart(session):
    if not torch.cuda.is_available():
        pytest.exit(f"tests/gpu needs a CUDA GPU, and torch {torch.__version__} finds none.", 1)
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}. Building kernels.")
    from tests.gpu.tuning import set_tuning  # It needs Triton, which a host without a GPU may lack.

    set_tuning(session.config.getoption("tune"))
    try:
        build_attention_kernels(torch.device("cuda", 0))
    except SetupError as error:
        pytest.exit(str(error), 1)


def build_attention_kernels(device):
    """Every test uses these two shapes' kernels, which take minutes each: build them together."""
    from baton.kernels.cuda import CudaKernels

    kernels = CudaKernels(device, torch.bfloat16)
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(kernels.attention, AttentionShape(4, 2, 128, 1.0, 16, kernels.dtype)),
            pool.submit(
                kernels.latent_attention, LatentShape(8, 512, 64, True, 1.0, 16, kernels.dtype)
            ),
        ]
    for build in builds:
        build.result()


@pytest.fixture
def device():
    yield torch.device("cuda", 0)
    torch.cuda.synchronize()  # A fault belongs to the test that launched it.
