"""Hyper-connections, a token at a time."""

import numpy as np
from torch import Tensor

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import ONE, ZERO, exp
from baton.kernels.sparse import StreamMixing


class CpuStreams:
    """The hyper-connection methods of `CpuKernels`."""

    pool: ThreadPool

    def read_streams(
        self, streams: Tensor, logits: Tensor, bias: Tensor, mixing: StreamMixing
    ) -> tuple[Tensor, Tensor]:
        tokens, count, hidden = streams.shape
        x, weights = streams.new_empty(tokens, hidden), logits.new_empty(*logits.shape)
        sizes, eps = (count, hidden, mixing.rounds), (mixing.norm_eps, mixing.eps)
        self.pool.run(_read, tokens, x, weights, streams, logits, bias, sizes, eps)
        return x, weights

    def write_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        result = streams.new_empty(*streams.shape)
        self.pool.run(_write, len(streams), result, streams, y, weights, *streams.shape[1:])
        return result


@helper
def _normalise(mix: Pointer, count: int, line_step: int, step: int, eps: float) -> None:
    """Each row, or each column."""
    for line in range(count):
        entries, total = mix + line * line_step, eps
        for i in range(count):
            total += entries[i * step]
        for i in range(count):
            entries[i * step] /= total


@kernel(TOKEN_GRAIN)
def _read(
    token: int,
    thread: int,
    result: View,
    all_weights: View,
    streams: View,
    logits: View,
    bias: View,
    sizes: tuple[int, int, int],
    epsilons: tuple[float, float],
) -> None:
    (count, hidden, rounds), (norm_eps, eps) = sizes, epsilons
    own, weights, squares = at(streams, token), at(all_weights, token), ZERO
    for i in range(count * hidden):
        squares += own[i] * own[i]
    scale = 1 / np.sqrt(squares / (count * hidden) + norm_eps)
    for i in range((2 + count) * count):
        weights[i] = at(logits, token)[i] * scale + at(bias, i)[0]
    for i in range(count):
        weights[i] = ONE / (ONE + exp(-weights[i])) + eps
        weights[count + i] = 2 / (ONE + exp(-weights[count + i]))

    mix = weights + 2 * count
    for first in range(0, count * count, count):
        peak = mix[first]
        for i in range(first, first + count):
            peak = max(peak, mix[i])
        for i in range(first, first + count):
            mix[i] = exp(mix[i] - peak)
    _normalise(mix, count, count, 1, 0.0)
    for i in range(count * count):
        mix[i] += eps
    for done in range(rounds):
        if done:
            _normalise(mix, count, count, 1, eps)
        _normalise(mix, count, 1, count, eps)

    x = at(result, token)
    for i in range(hidden):
        x[i] = ZERO
    for stream in range(count):
        weight, source = weights[stream], own + stream * hidden
        for i in range(hidden):
            x[i] += weight * source[i]


@kernel(TOKEN_GRAIN)
def _write(
    token: int,
    thread: int,
    result: View,
    streams: View,
    y: View,
    all_weights: View,
    count: int,
    hidden: int,
) -> None:
    weights, added = at(all_weights, token), at(y, token)
    for new in range(count):
        target, gain = at(result, token, new), weights[count + new]
        for i in range(hidden):
            target[i] = gain * added[i]
        for old in range(count):
            weight, source = weights[(2 + old) * count + new], at(streams, token, old)
            for i in range(hidden):
                target[i] += weight * source[i]
