"""The reference's draw, without its sort.

The argmax of logit + noise is a race: each token arrives after an exponential time divided by its
mass, and the first wins. If the winner falls outside top-p, so does every token that is no
likelier, and the race runs again without them. Each round drops half of the excess on average.
"""

import math

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cpu.jit import helper, inline, kernel
from baton.kernels.cpu.memory import Pointer, View, at
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import ZERO, exp
from baton.kernels.interface import SamplingBatch
from baton.kernels.reference.sampling import FIRST_MULTIPLIER, LARGEST_UNIFORM, SECOND_MULTIPLIER

_CONSTANTS = (FIRST_MULTIPLIER, SECOND_MULTIPLIER), np.float32(LARGEST_UNIFORM)
"""Passed as an argument, since the cache of compiled code doesn't watch the reference's files."""
_TEMPERATURE, _TOP_P, _FLOOR = range(3)


def sample(logits: Tensor, params: SamplingBatch, pool: ThreadPool) -> Tensor:
    values = logits.numpy()
    tokens = torch.from_numpy(values.argmax(-1))
    rows, vocab_size = values.shape
    if not (params.temperature > 0).any():
        return tokens
    floors = np.full(rows, -np.inf, np.float32)
    for row in np.flatnonzero((params.temperature > 0) & (params.top_k < vocab_size)):
        place = vocab_size - params.top_k[row]
        floors[row] = np.partition(values[row], place)[place]
    settings = torch.from_numpy(np.stack([params.temperature, params.top_p, floors], 1))
    keys = torch.from_numpy(params.keys.astype(np.int64, order="C"))
    scratch = logits.new_empty(pool.size, 2, vocab_size)
    pool.run(_sample, rows, tokens, logits, settings, keys, scratch, vocab_size, _CONSTANTS)
    return tokens


@inline
def _mix(word: np.uint32, multipliers: tuple[int, int]) -> np.uint32:
    first, second = multipliers
    word = np.uint32((word ^ word >> 16) * first)
    word = np.uint32((word ^ word >> 15) * second)
    return np.uint32(word ^ word >> 15)


@helper
def _mass_above(masses: Pointer, floor: np.float32, vocab_size: int) -> float:
    total = 0.0
    for token in range(vocab_size):
        total += masses[token] if masses[token] > floor else 0.0
    return total


@helper
def _race(
    masses: Pointer, uniforms: Pointer, floor: np.float32, likeliest: int, vocab_size: int
) -> int:
    """The first to arrive of the tokens whose mass is over `floor`."""
    winner = likeliest
    soonest = -math.log1p(-uniforms[likeliest])
    for token in range(vocab_size):
        # An exponential is never less than its uniform, which spares nearly every logarithm.
        if uniforms[token] < soonest * masses[token] and masses[token] > floor:
            arrival = -math.log1p(-uniforms[token]) / masses[token]
            if arrival < soonest:
                winner, soonest = token, arrival
    return winner


@kernel()
def _sample(
    row: int,
    thread: int,
    tokens: View,
    logits: View,
    settings: View,
    keys: View,
    scratch: View,
    vocab_size: int,
    constants: tuple[tuple[int, int], np.float32],
) -> None:
    """Replace the row's likeliest token, which is in `tokens`, with a draw."""
    multipliers, largest_uniform = constants
    setting, key, values = at(settings, row), at(keys, row), at(logits, row)
    temperature, top_p, lowest = setting[_TEMPERATURE], setting[_TOP_P], setting[_FLOOR]
    likeliest = at(tokens, row)[0]
    best = values[likeliest]
    if not (temperature > 0 and math.isfinite(best)):
        return
    masses, uniforms = at(scratch, thread, 0), at(scratch, thread, 1)
    for token in range(vocab_size):
        mass = exp((values[token] - best) / temperature)
        masses[token] = mass if values[token] >= lowest else ZERO
    first_key, second_key = key[0], key[1]
    for token in range(vocab_size):
        word = _mix(np.uint32(token ^ first_key), multipliers)
        word = _mix(np.uint32(word ^ second_key), multipliers)
        uniform = (np.float32(word) + np.float32(0.5)) * np.float32(2.0**-32)
        uniforms[token] = min(uniform, largest_uniform)

    winner = _race(masses, uniforms, ZERO, likeliest, vocab_size)
    if top_p < 1:
        allowed = top_p * _mass_above(masses, ZERO, vocab_size)
        # The floor rises every round and the likeliest token is always in, so this ends.
        while winner != likeliest and _mass_above(masses, masses[winner], vocab_size) >= allowed:
            winner = _race(masses, uniforms, masses[winner], likeliest, vocab_size)
    at(tokens, row)[0] = winner
