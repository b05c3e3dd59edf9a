"""Puts one batch through the model. Nothing here waits for the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache.pools import Pools, copy_entries
from baton.engine.batch import HostBatch, PerToken
from baton.engine.buckets import Buckets
from baton.engine.graphs import CudaGraphs
from baton.engine.model_input import Indices, LogitsReader, ModelInput
from baton.engine.piecewise import PiecewiseGraphs
from baton.kernels.interface import Batch
from baton.kernels.upload import to_device
from baton.layers.causal_lm import CausalLM
from baton.scheduler.plan import Copy


class ModelRunner:
    """A static step has up to three graphs: `_forward`, `_commit` and `_forward_mtp`."""

    def __init__(
        self, model: CausalLM, pools: Pools, host: Pools, max_rows: int, buckets: Buckets
    ) -> None:
        self.model, self.pools, self.host, self.buckets = model, pools, host, buckets
        self.graphs: CudaGraphs | None = None
        self.pieces: PiecewiseGraphs | None = None
        self._device = model.kernels.device
        indices = partial(torch.zeros, dtype=torch.int64, device=self._device)
        activations = partial(torch.zeros, dtype=model.kernels.dtype, device=self._device)
        self._last_samples = indices(1 + max_rows)
        # The static path's inputs, for each token and for each row, and its outputs.
        tokens = max(map(math.prod, buckets.shapes), default=0)
        self._per_token = indices(len(PerToken._fields), tokens)
        self._slots, self._kept = indices(max_rows), indices(max_rows)
        self._mtp_inputs = indices(2, max_rows)
        self._logits = torch.empty(tokens, model.vocab_size, device=self._device)
        self._hidden = activations(tokens, model.hidden_size)
        self._recurrences: dict[int, list[Callable[[], object]]] = {}
        # For each request, the MTP layer's draft after its last sample, and that hidden state.
        self._mtp_drafts = indices(1 + max_rows)
        self._draft_hidden = activations(1 + max_rows, model.hidden_size)

    def run(self, inputs: ModelInput, reader: LogitsReader | None) -> None:
        """Only rank 0 has a reader."""
        self.copy(inputs.before)
        if inputs.batch is not None:
            self._compute(inputs, inputs.batch, reader)
        self.copy(inputs.after)

    def copy(self, copies: Sequence[Copy]) -> None:
        copy_entries(copies, self.pools, self.host)

    def capture(self, padding: Sequence[HostBatch]) -> None:
        """Capture on padding alone: a real row would advance its state once more."""
        graphs = CudaGraphs()
        for host in padding:
            batch = self._stage(host)
            self._mtp_inputs.zero_()
            parts = [self._forward]
            if host.width > 1 and self.model.layout.entry_bytes("state"):
                parts.append(self._commit)
            if self.model.mtp is not None:
                parts.append(self._forward_mtp)
            for part in parts:
                part(batch)
                graphs.capture((part.__name__, host.decodes, host.width), partial(part, batch))
        self.graphs = graphs

    def capture_pieces(self, trial: HostBatch) -> PiecewiseGraphs:
        context = self.model.context(self._stage(trial), self.pools.views)
        return PiecewiseGraphs(self.model, self.buckets.piecewise, context)

    def _compute(self, inputs: ModelInput, host: HostBatch, reader: LogitsReader | None) -> None:
        model = self.model
        rows = len(inputs.req_indices)
        req_indices = to_device(inputs.req_indices, self._device)
        sampled = to_device(inputs.sampled, self._device)
        mtp_drafts = self._draft(inputs, req_indices) if model.mtp and rows else None
        batch = self._stage(host)
        if mtp_drafts is not None and host.width > 1:
            batch.tokens.view(-1, host.width)[:rows, 1:] = mtp_drafts
        hidden = self._hidden[: len(batch.tokens)]
        if batch.static:
            self._run_part(self._forward, batch)
        else:  # Scores of a prompt are the reference that `baton verify` holds graphs to.
            hidden = self._run_model(batch, None if inputs.scored else self.pieces)

        tokens = torch.empty_like(sampled)
        picks = sampled  # Where each row's last kept token is.
        if rows:
            logits = self._logits_at(inputs.sampled, sampled, hidden, batch)
            tokens = reader.choose(logits, mtp_drafts) if reader else tokens
            model.group.broadcast(tokens)
            if host.width > 1:
                counts = self._accept(batch, tokens, to_device(inputs.limits, self._device))
                picks = torch.arange(-1, len(tokens) - 1, host.width, device=self._device) + counts
                if reader:
                    reader.accept(counts)
            self._last_samples[req_indices] = tokens[picks] if host.width > 1 else tokens
        for number, span in enumerate(inputs.scored):
            logits = model.logits(hidden[span]).float()
            if reader:
                reader.score(number, logits)
        if model.mtp:
            batch.tokens.copy_(to_device(inputs.successors, self._device))
            batch.tokens[sampled] = tokens
            self._advance_mtp(batch, hidden, picks, req_indices)

    def _stage(self, host: HostBatch) -> Batch:
        """Move a batch to the device and let the kernels plan it: all that a graph can't hold."""
        per_token = to_device(host.per_token, self._device)
        slots = to_device(host.rows.slots.astype(np.int64), self._device)
        if host.static:
            per_token = self._per_token[:, : per_token.shape[1]].copy_(per_token)
            slots = self._slots[: len(slots)].copy_(slots)
        tokens, positions, pages, window_pages, offsets, req_indices = per_token.unbind()
        place = tokens if host.static else None
        tokens = torch.where(req_indices > 0, self._last_samples[req_indices], tokens, out=place)
        kept = self._kept[: len(slots)].zero_() if host.width > 1 else None
        batch = Batch(
            tokens,
            positions,
            pages,
            offsets,
            slots,
            host.rows,
            host.decodes,
            host.static,
            host.width,
            kept,
            host.most_tokens,
        )
        if host.window_rows is not None:
            batch = replace(batch, window=replace(batch, pages=window_pages, rows=host.window_rows))
        self.model.prepare(batch)
        return batch

    def _logits_at(self, places: Indices, picks: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        """In fp32, and good until the next step."""
        if not batch.static:
            return self.model.logits(hidden[picks]).float()
        return self._logits[: len(places)] if places[-1] < len(places) else self._logits[picks]

    def _accept(self, batch: Batch, tokens: Tensor, limits: Tensor) -> Tensor:
        """Move the states on by the accepted tokens. Returns how many each row has."""
        assert batch.kept is not None
        rows = len(limits)
        agreed = batch.tokens.view(-1, batch.width)[:rows, 1:] == tokens.view(rows, -1)[:, :-1]
        counts = torch.minimum(1 + agreed.cumprod(1).sum(1), limits)
        batch.kept[:rows] = counts
        if self._recurrences[len(batch.slots)]:
            self._run_part(self._commit, batch)
        return counts

    def _draft(self, inputs: ModelInput, req_indices: Tensor) -> Tensor:
        """[rows, drafts]. The step before left the first. Each further one takes a short pass."""
        drafts = [self._mtp_drafts[req_indices]]
        picks = torch.arange(len(req_indices), device=self._device)
        for host in inputs.draft_batches:
            batch = self._stage(host)
            batch.tokens[: len(req_indices)] = drafts[-1]
            hidden = self._draft_hidden[req_indices]
            if batch.static:
                self._hidden[: len(req_indices)] = hidden
            self._advance_mtp(batch, hidden, picks, req_indices)
            drafts.append(self._mtp_drafts[req_indices])
        return torch.stack(drafts, dim=1)

    def _advance_mtp(
        self, batch: Batch, hidden: Tensor, picks: Tensor, req_indices: Tensor
    ) -> None:
        """Fill the MTP layer's cache for the batch, and keep its draft after each pick."""
        if batch.static:
            self._mtp_inputs.zero_()[:, : len(req_indices)] = torch.stack([picks, req_indices])
            self._run_part(self._forward_mtp, batch)
        else:
            self._run_mtp(batch, hidden, picks, req_indices)

    def _run_part(self, part: Callable[[Batch], None], batch: Batch) -> None:
        if batch.static and self.graphs is not None:
            self.graphs.replay((part.__name__, len(batch.slots), batch.width))
        elif batch.static and self.model.mesh.size == 1:  # A CPU can't replay a collective.
            shape = len(batch.slots), batch.width
            self.model.kernels.run_graph(part.__name__, shape, partial(part, batch))
        else:
            part(batch)

    def _forward(self, batch: Batch) -> None:
        hidden = self._run_model(batch)
        self._logits[: len(hidden)].copy_(self.model.logits(hidden))
        if self.model.mtp:
            self._hidden[: len(hidden)].copy_(hidden)

    def _commit(self, batch: Batch) -> None:
        for recurrence in self._recurrences[len(batch.slots)]:
            recurrence()

    def _forward_mtp(self, batch: Batch) -> None:
        picks, req_indices = self._mtp_inputs[:, : len(batch.slots)]
        self._run_mtp(batch, self._hidden[: len(batch.tokens)], picks, req_indices)

    def _run_model(self, batch: Batch, pieces: PiecewiseGraphs | None = None) -> Tensor:
        context = self.model.context(batch, self.pools.views)
        if batch.width > 1:
            self._recurrences[len(batch.slots)] = context.recurrences
        if pieces and (bucket := self.buckets.fit_pieces(batch)):
            return pieces.forward(context, bucket)
        return self.model.forward(context)

    def _run_mtp(self, batch: Batch, hidden: Tensor, picks: Tensor, req_indices: Tensor) -> None:
        hidden = self.model.forward_mtp(hidden, self.model.context(batch, self.pools.views))
        if len(req_indices):
            hidden = hidden[picks]
            self._draft_hidden[req_indices] = hidden
            self._mtp_drafts[req_indices] = self.model.logits(hidden).argmax(-1)
