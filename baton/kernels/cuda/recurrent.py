"""The convolution, Mamba2 and the delta rules. Decode rows work on their slots in place."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Batch, split_delta_heads


@triton.jit
def _conv_inputs(
    x, x_token, window, token, length, resumed, inside,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """A row's inputs by their place in this step. Negative places are in its window."""
    new = tl.load(x + token * x_token, inside & (token >= 0) & (token < length), 0.0)
    old = tl.load(window + (token + TAPS - 1) * CHANNELS, inside & (token < 0) & resumed, 0.0)
    return new.to(tl.float32) + old.to(tl.float32)


# Where these start depends on the batch, and a new alignment would compile the kernel again.
@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _conv(
    x, weight, bias, window, slots, positions, starts, kept, out, x_token, window_slot,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """Without `starts` a row has WIDTH tokens. Only its first program touches its window."""
    row, chunk = tl.program_id(2).to(tl.int64), tl.program_id(0).to(tl.int64)
    start, length = row * WIDTH, WIDTH
    if starts is not None:
        start = tl.load(starts + row)
        length = tl.load(starts + row + 1) - start
    if chunk * TOKENS >= length:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channel < CHANNELS
    resumed = tl.load(positions + start) > 0
    source = x + start * x_token + channel
    history = window + tl.load(slots + row) * window_slot + channel
    token = chunk * TOKENS + tl.arange(0, TOKENS)[:, None]
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        back = token + (tap + 1 - TAPS)
        inputs = _conv_inputs(
            source, x_token, history, back, length, resumed, inside, CHANNELS, TAPS
        )
        total += inputs * tl.load(weight + tap * CHANNELS + channel, inside)
    if bias is not None:
        total += tl.load(bias + channel, inside)
    target = out + (start + token) * CHANNELS + channel
    tl.store(target, total * tl.sigmoid(total), inside & (token < length))
    if chunk == 0:
        taken = length if kept is None else tl.load(kept + row)
        for place in tl.static_range(TAPS - 1):
            at = tl.zeros((1, 1), tl.int64) + taken + (place + 1 - TAPS)
            latest = _conv_inputs(
                source, x_token, history, at, length, resumed, inside, CHANNELS, TAPS
            )
            tl.debug_barrier()  # Other threads may still have to read what this overwrites.
            tl.store(history + place * CHANNELS, latest, inside)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _mamba_step(
    x, dt, a, b, c, d, state, slots, positions, kept, out, x_token, x_head, dt_token,
    b_token, b_group, c_token, c_group, state_slot, state_head,
    HEADS_PER_GROUP: tl.constexpr, DIM: tl.constexpr, STATE: tl.constexpr, DIM_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The state stays in registers through a row's tokens. It is stored after the last kept."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group = head // HEADS_PER_GROUP
    i = tl.program_id(2) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    j = tl.arange(0, STATE_BLOCK)
    cells = state + tl.load(slots + row) * state_slot + head * state_head
    cells += i[:, None] * STATE + j[None, :]
    inside = (i[:, None] < DIM) & (j[None, :] < STATE)
    memory = tl.load(cells, inside & (tl.load(positions + row * WIDTH) > 0), 0.0)
    taken = WIDTH if kept is None else tl.load(kept + row)
    for place in tl.static_range(WIDTH):
        token = row * WIDTH + place
        value = tl.load(x + token * x_token + head * x_head + i, i < DIM, 0.0)
        value = value.to(tl.float32)
        write = tl.load(b + token * b_token + group * b_group + j, j < STATE, 0.0)
        read = tl.load(c + token * c_token + group * c_group + j, j < STATE, 0.0)
        step = tl.load(dt + token * dt_token + head)
        # exp would round a slow decay, by the same amount at each repeat of a token.
        z = tl.load(a + head) * step
        series = z * (1 + z / 2 * (1 + z / 3 * (1 + z / 4 * (1 + z / 5))))
        loss = tl.where(z > -0.1, series, tl.exp(z) - 1)
        memory += memory * loss + (step * value)[:, None] * write.to(tl.float32)[None, :]
        if taken == place + 1:
            tl.store(cells, memory, inside)
        result = tl.sum(memory * read.to(tl.float32)[None, :], 1) + tl.load(d + head) * value
        tl.store(out + (token * tl.num_programs(1) + head) * DIM + i, result, i < DIM)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _delta_step(
    queries, keys, values, decay, beta, state, slots, positions, kept, out, qkv_token, qkv_head,
    decay_token, decay_head, beta_token, state_slot, state_head, scale,
    HEADS_PER_KEY: tl.constexpr, DECAY_PER_LINE: tl.constexpr, DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """fla's own step takes no stride between heads, and in the pool other layers lie there."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i = tl.arange(0, KEY_BLOCK)
    j = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    cells = state + tl.load(slots + row) * state_slot + head * state_head
    cells += i[:, None] * DIM + j[None, :]
    inside = (i[:, None] < DIM) & (j[None, :] < DIM)
    memory = tl.load(cells, inside & (tl.load(positions + row * WIDTH) > 0), 0.0)
    taken = WIDTH if kept is None else tl.load(kept + row)
    for place in tl.static_range(WIDTH):
        token = row * WIDTH + place
        shared = token * qkv_token + head // HEADS_PER_KEY * qkv_head + i
        query = tl.load(queries + shared, i < DIM, 0.0).to(tl.float32)
        key = tl.load(keys + shared, i < DIM, 0.0).to(tl.float32)
        value = tl.load(values + token * qkv_token + head * qkv_head + j, j < DIM, 0.0)
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * scale
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        log_decay = decay + token * decay_token + head * decay_head
        if DECAY_PER_LINE:
            memory *= tl.exp(tl.load(log_decay + i, i < DIM, 0.0))[:, None]
        else:
            memory *= tl.exp(tl.load(log_decay))
        delta = value.to(tl.float32) - tl.sum(memory * key[:, None], 0)
        memory += key[:, None] * (delta * tl.load(beta + token * beta_token + head))[None, :]
        if taken == place + 1:
            tl.store(cells, memory, inside)
        result = tl.sum(memory * query[:, None], 0)
        tl.store(out + (token * tl.num_programs(1) + head) * DIM + j, result, j < DIM)


class _Prefills:
    """The rows after a batch's decodes. `starts` counts from the first of their tokens."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.tokens = slice(batch.decodes, None)
        starts = batch.rows.starts[batch.decodes :].astype(np.int64) - batch.decodes
        self.rows = len(starts) - 1
        self.longest = int(np.diff(starts).max())
        self._host_starts = torch.from_numpy(starts).pin_memory()
        self.starts = self._host_starts.to(batch.slots.device, non_blocking=True)
        self._slots = batch.slots[batch.decodes :]
        self._fresh = batch.positions[self.tokens][self.starts[:-1]] == 0

    def scan(
        self,
        kernel: Callable[..., tuple[Tensor, Tensor]],
        inputs: Mapping[str, Tensor],
        state: Tensor,
        **options: float | bool,
    ) -> Tensor:
        """Run one of fla's chunked kernels on these rows' tokens, and move their states on."""
        result, final = kernel(
            **{name: one[None] for name, one in inputs.items()},
            initial_state=state[self._slots].masked_fill_(self._fresh[:, None, None, None], 0.0),
            output_final_state=True,
            cu_seqlens=self.starts,
            cu_seqlens_cpu=self._host_starts,
            **options,
        )
        state[self._slots] = final
        return result[0]


class CudaRecurrence:
    """The recurrent methods of `CudaKernels`."""

    _latest: _Prefills | None = None

    def _prefills(self, batch: Batch) -> _Prefills | None:
        """Made once a step. fla waits for the device whenever it sees new `starts`."""
        if batch.decodes == len(batch.slots):
            return None
        if self._latest is None or self._latest.batch is not batch:
            self._latest = _Prefills(batch)
        return self._latest

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
    ) -> Tensor:
        taps, channels = weight.shape
        weight = weight.contiguous()
        out = x.new_empty(x.shape)

        def launch(first: int, rows: int, starts: Tensor | None, longest: int, tokens: int) -> None:
            block = 256
            _conv[triton.cdiv(longest, tokens), triton.cdiv(channels, block), rows](
                x[first:], weight, bias, window, batch.slots[first:], batch.positions[first:],
                starts, batch.kept, out[first:], x.stride(0), window.stride(0),
                channels, taps, tokens, block, batch.width,
            )  # fmt: skip

        if batch.decodes:
            launch(0, batch.decodes, None, 1, triton.next_power_of_2(batch.width))
        if prefills := self._prefills(batch):
            tokens = max(16, triton.next_power_of_2(taps))
            launch(batch.decodes, prefills.rows, prefills.starts, prefills.longest, tokens)
        return out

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
        _, heads, dim, state_dim = state.shape
        out = x.new_empty(x.shape)
        if batch.decodes:
            block = min(triton.next_power_of_2(dim), 64)
            _mamba_step[batch.decodes, heads, triton.cdiv(dim, block)](
                x, dt, a, b, c, d, state, batch.slots, batch.positions, batch.kept, out,
                *x.stride()[:2], dt.stride(0), *b.stride()[:2], *c.stride()[:2],
                *state.stride()[:2], heads // b.shape[1], dim, state_dim, block,
                triton.next_power_of_2(state_dim), batch.width,
            )  # fmt: skip
        if prefills := self._prefills(batch):
            from fla.ops.simple_gla import chunk_simple_gla

            # Mamba2 is linear attention with one decay for each head: q = c, k = b and v = dt x.
            x, dt, b, c = (one[prefills.tokens] for one in (x, dt, b, c))
            query, key = (one.repeat_interleave(heads // one.shape[1], dim=1) for one in (c, b))
            inputs = dict(q=query, k=key, v=(x * dt[..., None]).to(x.dtype), g=a * dt)
            scanned = prefills.scan(chunk_simple_gla, inputs, state, scale=1.0, state_v_first=True)
            torch.addcmul(scanned, x, d[:, None], out=out[prefills.tokens])
        return out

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
        """The queries, keys and values have the same strides."""
        query, key, value = qkv
        _, heads, dim = value.shape
        is_kda = decay.ndim == 3
        out = value.new_empty(value.shape)
        if batch.decodes:
            block = 32
            _delta_step[batch.decodes, heads, triton.cdiv(dim, block)](
                *qkv, decay, beta, state, batch.slots, batch.positions, batch.kept, out,
                *value.stride()[:2], *decay.stride()[:2], beta.stride(0), *state.stride()[:2],
                dim**-0.5, heads // key.shape[1], is_kda, dim, triton.next_power_of_2(dim), block,
                batch.width,
            )  # fmt: skip
        if prefills := self._prefills(batch):
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
            from fla.ops.kda import chunk_kda

            inputs = dict(q=query, k=key, v=value, g=decay, beta=beta)
            inputs = {name: one[prefills.tokens] for name, one in inputs.items()}
            kernel = chunk_kda if is_kda else chunk_gated_delta_rule
            out[prefills.tokens] = prefills.scan(
                kernel, inputs, state, use_qk_l2norm_in_kernel=True, state_v_first=False
            )
        return out
