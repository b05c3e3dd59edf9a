import os
import warnings

import pytest
import torch

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"


@pytest.fixture
def capability():
    return (9, 0)


@pytest.fixture
def device(monkeypatch, capability):
    """The simulated GPU. tests/gpu runs many of these tests again, with a real one."""
    from tests.baton.kernels.cuda import simulator

    with warnings.catch_warnings(action="ignore"):  # fla looks for a GPU once, when imported.
        import fla.ops  # noqa: F401
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    monkeypatch.setenv("PATH", os.environ["PATH"])
    simulator.install(monkeypatch, capability)
    return torch.device("cpu")
