"""The few things that the engine does differently on a GPU."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from baton.engine.cores import Cores
from baton.engine_config import EngineConfig
from baton.kernels.interface import Kernels
from baton.kernels.reference import ReferenceKernels

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def enter(config: EngineConfig) -> None:
    """Call in each thread that computes: these settings belong to the thread."""
    torch.set_num_threads(config.threads)
    torch.set_grad_enabled(False)
    if config.gpu is not None:
        torch.cuda.set_device(config.gpu)


def make_kernels(config: EngineConfig, dtype: torch.dtype, cores: Cores) -> Kernels:
    device = torch.device("cpu") if config.gpu is None else torch.device("cuda", config.gpu)
    if config.kernels == "reference":
        return ReferenceKernels(device, dtype)
    # Each back end needs packages that the other's host may lack.
    if config.gpu is None:
        from baton.kernels.cpu import CpuKernels

        _keep_freed_memory()
        return CpuKernels(cores.most, cores.allowed, int16=config.dtype == "auto")
    from baton.kernels.cuda import CudaKernels

    return CudaKernels(device, dtype)


def _keep_freed_memory() -> None:
    """Or glibc returns a layer's activations to the system, and the next faults them in again."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**27)


def fence(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for all the work queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


@contextmanager
def beside_the_steps(device: torch.device) -> Iterator[None]:
    """Work queued in the block doesn't hold up a step, and is done when the block ends."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(torch.cuda.Stream(device)):
        try:
            yield
        finally:
            fence(device)()
