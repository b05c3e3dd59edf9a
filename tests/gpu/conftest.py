"""The suite for a real GPU. `make test-gpu` runs it, group by group.

This file imports no torch, so that the preflight can run on a host that lacks it.
"""

import pytest

from tests.gpu.harness.plugin import NEEDS_CUDA


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda")
    parser.addoption("--tune", action="store_true", help="tune fla's kernels, as a server does")


@pytest.fixture(scope="session")
def on_gpu(pytestconfig):
    return pytestconfig.getoption("device") == "cuda"


@pytest.fixture(scope="session")
def gpu(on_gpu, pytestconfig):
    """A rehearsal passes over the tests that use this."""
    if not on_gpu:
        pytest.skip(NEEDS_CUDA)
    import torch

    from tests.gpu.tuning import set_tuning

    set_tuning(pytestconfig.getoption("tune"))
    return torch.device("cuda", 0)


@pytest.fixture
def device(gpu):
    import torch

    yield gpu
    torch.cuda.synchronize()  # A fault belongs to the test that launched it.
