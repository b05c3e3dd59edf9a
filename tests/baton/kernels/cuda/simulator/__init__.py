"""Enough of a GPU, on a CPU, to run the CUDA back end and FlashInfer's Python unchanged.

Every patch goes through `monkeypatch`, so nothing outlives a test.
"""

import contextlib
from types import SimpleNamespace

import torch

from baton.engine import device
from baton.kernels import toolchain
from baton.kernels.cuda import CudaKernels
from baton.kernels.reference import ReferenceKernels
from tests.baton.kernels.cuda.simulator import (
    flashinfer_modules,
    graphs,
    nvfp4_modules,
    triton_launches,
    trtllm_module,
)

AMPERE, HOPPER, BLACKWELL = (8, 0), (9, 0), (10, 0)
BACK_ENDS = {"tuned": CudaKernels, "reference": ReferenceKernels}
MEMORY_BYTES = 80 * 2**30


class Idle:
    """An event, a stream or a call that has nothing to do: the CPU has always finished."""

    def __init__(self, *args, **kwargs):
        pass

    record = synchronize = __init__

    def query(self):
        return True


def _unpinned(factory):
    return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)


def install(monkeypatch, capability):
    properties = SimpleNamespace(
        total_memory=MEMORY_BYTES,
        multi_processor_count=132,
        shared_memory_per_multiprocessor=167_936 if capability == AMPERE else 233_472,
        shared_memory_per_block_optin=166_912 if capability == AMPERE else 232_448,
    )
    monkeypatch.setattr(toolchain, "missing_tools", lambda *args, **kwargs: [])
    triton_launches.install(monkeypatch)
    flashinfer_modules.install(monkeypatch, capability, properties)
    trtllm_module.install(monkeypatch, capability)
    graphs.install(monkeypatch, capability)
    nvfp4_modules.install(monkeypatch, capability)
    for name, value in dict(
        get_device_capability=lambda device=None: capability,
        get_device_properties=lambda device: properties,
        mem_get_info=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        max_memory_reserved=lambda: 0,
        reset_peak_memory_stats=Idle,
        set_device=Idle,
        Event=Idle,
        current_stream=Idle,
        synchronize=Idle,
        device=contextlib.nullcontext,
    ).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch, "empty", _unpinned(torch.empty))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    # An engine that is asked for a GPU takes every branch for one, but its tensors stay here.
    here = torch.device("cpu")
    monkeypatch.setattr(
        device,
        "make_kernels",
        lambda config, dtype, cores: BACK_ENDS[config.kernels](here, dtype),
    )
