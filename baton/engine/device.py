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

        return CpuKernels(cores.most, cores.allowed, int16=config.dtype == "auto")
    from baton.kernels.cuda import CudaKernels

    return CudaKernels(device, dtype)


@contextmanager
def loading() -> Iterator[None]:
    """What the block frees goes back to the system at once, so that its peak is low.

    What is freed later is kept, or each layer would fault its activations in again.
    """
    _keep_freed_memory(largest=2**20, total=2**20)
    yield
    _keep_freed_memory(largest=2**25, total=2**27)


def _keep_freed_memory(largest: int, total: int) -> None:
    with suppress(AttributeError):  # These are glibc's.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest)
        libc.mallopt(_M_TRIM_THRESHOLD, total)
        libc.malloc_trim(0)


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
