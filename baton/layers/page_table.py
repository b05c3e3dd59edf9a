"""A batch's page tables, for the kernels that read them on the device."""

import numpy as np
import torch

from baton.kernels.interface import Batch
from baton.kernels.sparse import PageTable
from baton.kernels.upload import to_device

_MOST_DRAFTS = 16


class PageTablePlanner:
    table: PageTable
    """That of the latest batch."""

    def __init__(
        self, windowed: bool, page_size: int, max_model_len: int, device: torch.device
    ) -> None:
        self._windowed, self._page_size, self._longest = windowed, page_size, max_model_len
        self._device = device
        self._pages: dict[int, torch.Tensor] = {}
        self._starts: dict[int, torch.Tensor] = {}

    def prepare(self, batch: Batch) -> None:
        size, device = self._page_size, self._device
        rows = batch.window.rows if self._windowed and batch.window else batch.rows
        counts = -(-rows.lengths // size)
        left_behind = (batch.rows.lengths - rows.lengths) // size
        firsts = (counts.cumsum() - counts - left_behind).astype(np.int32)
        starts = to_device(firsts.repeat(np.diff(rows.starts)), device)
        pages = to_device(rows.pages[np.arange(rows.pages.shape[1]) < counts[:, None]], device)
        longest = min(self._longest, int(batch.rows.lengths.max()))
        if batch.static:
            starts = self._starts.setdefault(len(starts), starts).copy_(starts)
            buffer = self._static_pages(len(counts))
            buffer[: len(pages)] = pages
            pages, longest = buffer, self._longest
        self.table = PageTable(pages, starts, batch.positions, size, longest)

    def _static_pages(self, rows: int) -> torch.Tensor:
        """Always the same for so many rows, since a graph holds its address."""
        if rows not in self._pages:
            size = rows * (1 + (self._longest + _MOST_DRAFTS) // self._page_size)
            larger = [buffer for buffer in self._pages.values() if len(buffer) >= size]
            self._pages[rows] = (
                larger[0] if larger else torch.empty(size, dtype=torch.int32, device=self._device)
            )
        return self._pages[rows]
