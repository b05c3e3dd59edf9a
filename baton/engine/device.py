"""The few things that the engine does differently on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from baton.engine.cores import Cores
from baton.engine_config import EngineConfig
from baton.kernels.interface import Kernels
from baton.kernels.reference import ReferenceKernels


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

        return CpuKernels(cores.most, cores.allowed)
    from baton.kernels.cuda import CudaKernels

    return CudaKernels(device, dtype)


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
