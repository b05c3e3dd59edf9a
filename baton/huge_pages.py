"""Memory for weights and pools. A CPU streams through huge pages about a fifth faster."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch

_REGION = 2**28


class _Regions(threading.local):
    """Most matrices are smaller than a huge page, so they are laid end to end."""

    memory: mmap.mmap | None = None
    used = 0

    def take(self, size: int) -> np.ndarray:
        padded = size + -size % mmap.PAGESIZE
        if self.memory is None or self.used + padded > len(self.memory):
            self.memory = mmap.mmap(-1, max(padded, _REGION), mmap.MAP_PRIVATE)
            self.used = 0
            with contextlib.suppress(OSError):  # A kernel may be built without them.
                self.memory.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(self.memory, np.uint8, size, self.used)
        advise = self.memory.madvise
        release = weakref.finalize(block, advise, mmap.MADV_DONTNEED, self.used, padded)
        release.atexit = False  # Other threads may still be computing then.
        self.used += padded
        return block


_regions = _Regions()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(_regions.take(size)).view(dtype).view(tuple(shape))
