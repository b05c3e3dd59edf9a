"""Puts one batch through the model. Nothing here waits for the device."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.pools import Pools, copy_entries
from baton.engine.batch import HostBatch
from baton.engine.device import to_device
from baton.engine.graphs import Graphs
from baton.kernels.interface import Batch
from baton.layers.decoder import Decoder
from baton.scheduler.plan import Copy


def bucket_sizes(max_rows: int, device: torch.device) -> list[int]:
    """On a GPU each size costs a capture. On a CPU each padding row costs as much as a real one."""
    if device.type == "cuda":
        sizes = [1, 2, 4, *range(8, 256, 8), *range(256, max_rows, 32)]
    else:
        sizes = [*range(1, 8), *range(8, max_rows, 2)]
    return [*(size for size in sizes if size < max_rows), max_rows]


class Runner:
    def __init__(
        self, model: Decoder, pools: Pools, host: Pools, seats: int, buckets: Sequence[int]
    ) -> None:
        self.model, self.pools, self.host, self.buckets = model, pools, host, buckets
        self._hidden = torch.empty(0)
        self.graphs: Graphs | None = None
        self._device = device = model.kernels.device
        self._last_samples = torch.zeros(1 + seats, dtype=torch.int64, device=device)
        # The static path's inputs (token, position, page, offset, slot) and its output.
        largest = max(buckets, default=0)
        self._inputs = torch.zeros(5, largest, dtype=torch.int64, device=device)
        self._logits = torch.empty(largest, model.vocab_size, device=device)

    def bucket(self, rows: int) -> int:
        return self.buckets[bisect_left(self.buckets, rows)]

    def run(self, host: HostBatch, sampling_rows: Sequence[int]) -> Tensor | None:
        """The fp32 logits at the end of each sampling row, good until the next step."""
        batch = self.stage(host)
        if not batch.static:
            self._hidden = hidden = self.model.forward(batch, self.pools.views)
            if not sampling_rows:
                return None
            ends = host.rows.starts[1:][list(sampling_rows)].astype(np.int64)
            return self.model.logits(hidden[to_device(ends - 1, self._device)]).float()
        if self.graphs is None:
            self.static_step(batch)
        else:
            self.graphs.replay(len(batch.tokens))
        if not sampling_rows:
            return None
        if sampling_rows[-1] == len(sampling_rows) - 1:
            return self._logits[: len(sampling_rows)]
        return self._logits[to_device(np.array(sampling_rows), self._device)]

    def logits_of(self, start: int, stop: int) -> Tensor:
        """After each of these tokens of the last step, which wasn't a static one."""
        return self.model.logits(self._hidden[start:stop]).float()

    def copy(self, copies: Sequence[Copy]) -> None:
        copy_entries(copies, self.pools, self.host)

    def remember(self, seats: Sequence[int], tokens: Tensor) -> None:
        """Keep these samples for the next step, which is planned before the host has seen them."""
        self._last_samples[to_device(np.array(seats), self._device)] = tokens

    def stage(self, host: HostBatch) -> Batch:
        """Move a batch to the device and let the kernels plan it: all that a graph can't hold."""
        tokens, positions, pages, offsets, seats = to_device(host.per_token, self._device)
        tokens = torch.where(seats > 0, self._last_samples[seats], tokens)
        slots = to_device(host.rows.slots.astype(np.int64), self._device)
        if host.static:
            inputs = self._inputs[:, : len(tokens)]
            inputs.copy_(torch.stack([tokens, positions, pages, offsets, slots]))
            tokens, positions, pages, offsets, slots = inputs
        batch = Batch(
            tokens, positions, pages, offsets, slots, host.rows, host.decodes, host.static
        )
        self.model.prepare(batch)
        return batch

    def static_step(self, batch: Batch) -> None:
        """What a graph holds."""
        hidden = self.model.forward(batch, self.pools.views)
        self._logits[: len(hidden)].copy_(self.model.logits(hidden))

    def capture(self, padding: Sequence[HostBatch]) -> None:
        """Capture on padding alone: a real row would advance its state once more."""
        graphs = Graphs()
        for host in sorted(padding, key=lambda host: -host.decodes):
            batch = self.stage(host)
            self.static_step(batch)
            graphs.capture(host.decodes, partial(self.static_step, batch))
        self.graphs = graphs
