"""Hyper-connections: one launch before a block and one after, where torch takes over a hundred."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sparse import StreamMixing


@triton.jit
def _sinkhorn(logits, inside, eps, ROUNDS: tl.constexpr):
    mix = tl.where(inside, logits, -float("inf"))
    mix = tl.exp(mix - tl.max(mix, 1)[:, None])
    mix = tl.where(inside, mix / tl.sum(mix, 1)[:, None] + eps, 0.0)
    mix = tl.where(inside, mix / (tl.sum(mix, 0)[None, :] + eps), 0.0)
    for _ in range(ROUNDS - 1):
        mix = tl.where(inside, mix / (tl.sum(mix, 1)[:, None] + eps), 0.0)
        mix = tl.where(inside, mix / (tl.sum(mix, 0)[None, :] + eps), 0.0)
    return mix


@triton.jit
def _logits(logits, bias, scale, places, inside):
    return tl.load(logits + places, inside, 0.0) * scale + tl.load(bias + places, inside, 0.0)


@triton.jit
def _read_streams(
    streams, logits, bias, out, weights, norm_eps, eps,
    ROUNDS: tl.constexpr, COUNT: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    real = stream < COUNT
    streams += (token * COUNT + stream[:, None]) * HIDDEN
    squares = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(0, HIDDEN, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        values = tl.load(streams + column, real[:, None] & (column < HIDDEN), 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / (COUNT * HIDDEN) + norm_eps)

    logits += token * (2 + COUNT) * COUNT
    weights += token * (2 + COUNT) * COUNT
    pre = tl.sigmoid(_logits(logits, bias, scale, stream, real)) + eps
    post = 2 * tl.sigmoid(_logits(logits, bias, scale, COUNT + stream, real))
    cells, square = (2 + stream[:, None]) * COUNT + stream[None, :], real[:, None] & real[None, :]
    mix = _sinkhorn(_logits(logits, bias, scale, cells, square), square, eps, ROUNDS)
    tl.store(weights + stream, pre, real)
    tl.store(weights + COUNT + stream, post, real)
    tl.store(weights + cells, mix, square)

    for first in range(0, HIDDEN, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        values = tl.load(streams + column, real[:, None] & (column < HIDDEN), 0.0).to(tl.float32)
        x = tl.sum(values * pre[:, None], 0)[None, :]
        tl.store(out + token * HIDDEN + column, x, column < HIDDEN)


def read_streams(
    streams: Tensor, logits: Tensor, bias: Tensor, mixing: StreamMixing
) -> tuple[Tensor, Tensor]:
    tokens, count, hidden = streams.shape
    out, weights = streams.new_empty(tokens, hidden), logits.new_empty(logits.shape)
    _read_streams[(tokens,)](
        streams, logits.contiguous(), bias, out, weights, mixing.norm_eps, mixing.eps,
        mixing.rounds, count, hidden, triton.next_power_of_2(count),
        min(2048, triton.next_power_of_2(hidden)), num_warps=8,
    )  # fmt: skip
    return out, weights


@triton.jit
def _write_streams(
    streams, y, weights, out, y_token,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, new = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real, inside = new < COUNT, column < HIDDEN
    weights += token * (2 + COUNT) * COUNT + new
    added = tl.load(y + token * y_token + column, inside).to(tl.float32)
    total = tl.load(weights + COUNT, real) * added
    for old in tl.static_range(COUNT):
        values = tl.load(streams + (token * COUNT + old) * HIDDEN + column, inside).to(tl.float32)
        total += tl.load(weights + (2 + old) * COUNT, real) * values
    tl.store(out + (token * COUNT + new) * HIDDEN + column, total, real & inside)


def write_streams(streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    tokens, count, hidden = streams.shape
    out, block = streams.new_empty(streams.shape), 1024
    _write_streams[tokens, triton.cdiv(hidden, block)](
        streams, y, weights, out, y.stride(0), count, hidden, triton.next_power_of_2(count), block
    )
    return out
