"""Recurrent layers. A task takes one part of a row's state through all of the row's tokens.

A scan tries drafts on a copy of the head's state, in its thread's row of `draft_state`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.jit import helper, inline, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present, view
from baton.kernels.cpu.pointwise import copy
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import ZERO, exp, silu
from baton.kernels.interface import Batch, split_delta_heads

_CHANNELS = 1024
"""The most in a task of the convolution."""


@helper
def _row(rows: tuple[Any, ...], index: int) -> tuple[int, int, int, int, bool]:
    """First token, end, slot, how many tokens came before, and whether to keep any."""
    starts, positions, slots, kept, width = rows
    start, end = index * width, (index + 1) * width
    if present(starts):
        start, end = at(starts, index)[0], at(starts, index)[1]
    count = at(kept, index)[0] if present(kept) else end - start
    end = start + count if count else end
    return start, end, at(slots, index)[0], at(positions, start)[0], count > 0


class CpuRecurrence:
    """The recurrent methods of `CpuKernels`."""

    pool: ThreadPool

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
    ) -> Tensor:
        taps, channels = weight.shape
        blocks = -(-channels // _CHANNELS)
        result = x.new_empty(*x.shape)
        self._run(_causal_conv, batch, blocks, result, x, weight, bias, window, taps, channels)
        return result

    def mamba_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        _, heads, head_dim, state_dim = state.shape
        sizes = b.shape[1], head_dim, state_dim
        result = x.new_empty(*x.shape)
        draft_state = state.new_empty(self.pool.size, head_dim * state_dim)
        self._run(_mamba_scan, batch, heads, result, x, dt, a, b, c, d, state, draft_state, sizes)
        return result

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        return self._delta_rule(qkv.unbind(1), decay, beta, state, batch)

    def gated_delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        return self._delta_rule(split_delta_heads(qkv, beta.shape[1]), decay, beta, state, batch)

    def _delta_rule(
        self, qkv: Sequence[Tensor], decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        _, key, value = qkv
        tokens, heads, dim = value.shape
        y = value.new_empty(tokens, heads, dim)
        scratch = value.new_empty(self.pool.size, 2, dim)
        draft_state = state.new_empty(self.pool.size, dim * dim)
        self._run(
            _delta_scan, batch, heads, y, tuple(map(view, qkv)), decay, beta, state, scratch,
            draft_state, dim, heads // key.shape[1], decay.ndim == 3,
        )  # fmt: skip
        return y

    def _run(self, kernel: Any, batch: Batch, tasks_per_row: int, *arguments: Any) -> None:
        # The starts are left out where they follow from the width, for a replay.
        starts = None if batch.static else torch.from_numpy(batch.rows.starts)
        positions, slots = view(batch.positions), view(batch.slots)
        kept = view(batch.kept, torch.int64)
        rows = view(starts, torch.int32), positions, slots, kept, batch.width
        self.pool.run(kernel, len(batch.slots) * tasks_per_row, rows, tasks_per_row, *arguments)


@kernel()
def _causal_conv(
    task: int,
    thread: int,
    rows: tuple[Any, ...],
    blocks: int,
    result: View,
    x: View,
    weight: View,
    bias: View,
    window: View,
    taps: int,
    channels: int,
) -> None:
    start, end, slot, earlier, keeps = _row(rows, task // blocks)
    first = task % blocks * _CHANNELS
    width = min(_CHANNELS, channels - first)
    kept = taps - 1
    if earlier == 0:
        for place in range(kept):
            history = at(window, slot, 0, place) + first
            for i in range(width):
                history[i] = ZERO

    for token in range(start, end):
        total = at(result, token) + first
        for i in range(width):
            total[i] = at(bias, first)[i] if present(bias) else ZERO
        for tap in range(taps):
            seen = token - kept + tap
            factor = at(weight, tap) + first
            source = at(x, seen) if seen >= start else at(window, slot, 0, seen - start + kept)
            for i in range(width):
                total[i] += source[first + i] * factor[i]
        for i in range(width):
            total[i] = silu(total[i])

    if not keeps:
        return
    for place in range(kept):
        seen = end - kept + place
        history = at(window, slot, 0, place)
        source = at(x, seen) if seen >= start else at(window, slot, 0, seen - start + kept)
        copy(history + first, source + first, width)


@inline
def _decayed(state: np.float32, loss: np.float32, gain: np.float32) -> np.float32:
    """1 + loss would round a slow decay, by the same amount at each repeat of a token."""
    return state + (state * loss + gain)


@kernel()
def _mamba_scan(
    task: int,
    thread: int,
    rows: tuple[Any, ...],
    heads: int,
    result: View,
    x: View,
    dt: View,
    a: View,
    b: View,
    c: View,
    d: View,
    state: View,
    draft_state: View,
    sizes: tuple[int, ...],
) -> None:
    groups, head_dim, state_dim = sizes
    start, end, slot, earlier, keeps = _row(rows, task // heads)
    head = task % heads
    memory = at(state, slot, head)
    group = head // (heads // groups)
    if not keeps:
        copy(at(draft_state, thread), memory, head_dim * state_dim)
        memory = at(draft_state, thread)
    if earlier == 0:
        for i in range(head_dim * state_dim):
            memory[i] = ZERO

    for token in range(start, end):
        step = at(dt, token, head)[0]
        loss = np.expm1(at(a, head)[0] * step)
        skip = at(d, head)[0]
        inputs, outputs = at(x, token, head), at(result, token, head)
        write, read = at(b, token, group), at(c, token, group)
        for channel in range(head_dim):
            line = memory + channel * state_dim
            amount = inputs[channel] * step
            total = ZERO
            for i in range(state_dim):
                value = _decayed(line[i], loss, amount * write[i])
                line[i] = value
                total += value * read[i]
            outputs[channel] = total + skip * inputs[channel]


@kernel()
def _delta_scan(
    task: int,
    thread: int,
    rows: tuple[Any, ...],
    heads: int,
    result: View,
    qkv: tuple[View, View, View],
    decay: View,
    beta: View,
    state: View,
    scratch: View,
    draft_state: View,
    dim: int,
    heads_per_key: int,
    decay_per_line: bool,
) -> None:
    start, end, slot, earlier, keeps = _row(rows, task // heads)
    queries, keys, values = qkv
    head = task % heads
    key_head = head // heads_per_key
    memory, kept, change = at(state, slot, head), at(scratch, thread, 0), at(scratch, thread, 1)
    if not keeps:
        copy(at(draft_state, thread), memory, dim * dim)
        memory = at(draft_state, thread)
    if earlier == 0:
        for i in range(dim * dim):
            memory[i] = ZERO

    for token in range(start, end):
        query, key = at(queries, token, key_head), at(keys, token, key_head)
        value, outputs = at(values, token, head), at(result, token, head)
        log_decay = at(decay, token, head)
        for i in range(dim):
            kept[i] = exp(log_decay[i] if decay_per_line else log_decay[0])
            change[i] = outputs[i] = ZERO
        for line in range(dim):
            cells = memory + line * dim
            weight = key[line] * kept[line]
            for i in range(dim):
                change[i] += cells[i] * weight

        key_scale = _inverse_length(key, dim)
        strength = at(beta, token, head)[0]
        for i in range(dim):
            change[i] = (value[i] - change[i] * key_scale) * strength * key_scale
        query_scale = _inverse_length(query, dim) / np.sqrt(np.float32(dim))
        for line in range(dim):
            cells = memory + line * dim
            keep, write = kept[line], key[line]
            read = query[line] * query_scale
            for i in range(dim):
                cell = cells[i] * keep + write * change[i]
                cells[i] = cell
                outputs[i] += cell * read


@helper
def _inverse_length(vector: Pointer, dim: int) -> np.float32:
    total = np.float32(1e-6)
    for i in range(dim):
        total += vector[i] * vector[i]
    return np.float32(1) / np.sqrt(total)
