import os
import warnings

import pytest
import torch

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"

# fla chooses its kernels when they are imported, which any test that loads `transformers`' Kimi
# model does. Finding no GPU, it would choose others than it does on Hopper.
with warnings.catch_warnings(action="ignore"):
    import fla.utils
if not torch.cuda.is_available():
    fla.utils.IS_NVIDIA_HOPPER = fla.utils.IS_TF32_SUPPORTED = fla.utils.IS_BF16X3_SUPPORTED = True


@pytest.fixture
def capability():
    return (9, 0)


@pytest.fixture
def device(monkeypatch, capability):
    """The simulated GPU. tests/gpu runs many of these tests again, with a real one."""
    from tests.baton.kernels.cuda import simulator

    with warnings.catch_warnings(action="ignore"):
        import fla.ops  # noqa: F401
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    simulator.install(monkeypatch, capability)
    return torch.device("cpu")
