"""Norms and activations, a token at a time."""

import numpy as np

from baton.kernels.cpu.jit import helper, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present
from baton.kernels.cpu.vectors import ZERO, silu

TOKEN_GRAIN = 8
"""Fewer tokens aren't worth waking a thread for."""


@helper
def copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@helper
def _normalise(result: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = ZERO
    for i in range(width):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        result[i] = x[i] * scale * weight[i]


@kernel(TOKEN_GRAIN)
def rms_norm(
    task: int,
    thread: int,
    result: View,
    x: View,
    addend: View,
    weight: View,
    heads: int,
    width: int,
    eps: float,
) -> None:
    """Adds any `addend` to x first, in place."""
    token, head = task // heads, task % heads
    row = at(x, token, head)
    if present(addend):
        extra = at(addend, token, head)
        for i in range(width):
            row[i] += extra[i]
    _normalise(at(result, token, head), row, at(weight, 0), width, eps)


@kernel(TOKEN_GRAIN)
def gated_rms_norm(
    token: int,
    thread: int,
    result: View,
    gated: View,
    weight: View,
    groups: int,
    width: int,
    eps: float,
) -> None:
    for start in range(0, groups * width, width):
        _normalise(at(result, token, start), at(gated, token, start), at(weight, start), width, eps)


@kernel(TOKEN_GRAIN)
def swiglu(
    token: int, thread: int, result: View, gate: View, up: View, shift: int, width: int
) -> None:
    """silu(gate) * up[:, shift:]. The shift spares slicing a tensor that holds both."""
    target, gates, ups = at(result, token), at(gate, token), at(up, token, shift)
    for i in range(width):
        target[i] = silu(gates[i]) * ups[i]


@kernel(TOKEN_GRAIN)
def relu2(token: int, thread: int, result: View, x: View, width: int) -> None:
    target, source = at(result, token), at(x, token)
    for i in range(width):
        target[i] = ZERO if source[i] < ZERO else source[i] * source[i]


@kernel(TOKEN_GRAIN)
def weighted_sum(
    token: int,
    thread: int,
    result: View,
    x: View,
    places: View,
    weights: View,
    terms: int,
    width: int,
) -> None:
    """Of the rows of x that a token's places name."""
    total = at(result, token)
    for i in range(width):
        total[i] = ZERO
    for term in range(terms):
        source = at(x, at(places, token)[term])
        weight = at(weights, token)[term]
        for i in range(width):
            total[i] += source[i] * weight
