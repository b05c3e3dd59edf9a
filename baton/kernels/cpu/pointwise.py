"""Norms and activations, a token at a time."""

import numpy as np

from baton.kernels.cpu.jit import helper, inline, kernel
from baton.kernels.cpu.memory import Pointer, View, at, present
from baton.kernels.cpu.vectors import ONE, ZERO, exp, silu
from baton.kernels.interface import OAI_ALPHA, OAI_LIMIT, SWIGLU_LIMIT

TOKEN_GRAIN = 8
"""Fewer tokens aren't worth waking a thread for."""
_OAI_ALPHA, _OAI_LIMIT = np.float32(OAI_ALPHA), np.float32(OAI_LIMIT)
_SWIGLU_LIMIT = np.float32(SWIGLU_LIMIT)
_GELU_SCALE, _GELU_CUBIC = np.float32(2 * np.sqrt(2 / np.pi)), np.float32(0.044715)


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


@kernel(TOKEN_GRAIN, repeatable=True)
def swiglu(
    token: int, thread: int, result: View, gate: View, up: View, shift: int, width: int
) -> None:
    """silu(gate) * up[:, shift:]. The shift spares slicing a tensor that holds both."""
    target, gates, ups = at(result, token), at(gate, token), at(up, token, shift)
    for i in range(width):
        target[i] = silu(gates[i]) * ups[i]


@kernel(TOKEN_GRAIN)
def geglu(token: int, thread: int, result: View, x: View, width: int) -> None:
    """(1 + tanh(z)) / 2 is sigmoid(2 z)."""
    target, gates, ups = at(result, token), at(x, token), at(x, token, width)
    for i in range(width):
        gate = gates[i]
        target[i] = gate / (ONE + exp(-_GELU_SCALE * (gate + _GELU_CUBIC * gate**3))) * ups[i]


@inline
def _capped(gate: np.float32, up: np.float32, limit: np.float32) -> tuple[np.float32, np.float32]:
    """NaN stays."""
    return limit if gate > limit else gate, limit if up > limit else -limit if up < -limit else up


@kernel(TOKEN_GRAIN)
def swiglu_oai(token: int, thread: int, result: View, x: View, width: int) -> None:
    target, gates, ups = at(result, token), at(x, token), at(x, token, width)
    for i in range(width):
        gate, up = _capped(gates[i], ups[i], _OAI_LIMIT)
        target[i] = gate / (ONE + exp(-_OAI_ALPHA * gate)) * (up + ONE)


@kernel(TOKEN_GRAIN)
def swiglu_limited(token: int, thread: int, result: View, x: View, width: int) -> None:
    target, gates, ups = at(result, token), at(x, token), at(x, token, width)
    for i in range(width):
        gate, up = _capped(gates[i], ups[i], _SWIGLU_LIMIT)
        target[i] = silu(gate) * up


@kernel(TOKEN_GRAIN)
def relu2(token: int, thread: int, result: View, x: View, width: int) -> None:
    target, source = at(result, token), at(x, token)
    for i in range(width):
        target[i] = ZERO if source[i] < ZERO else source[i] * source[i]


@kernel(TOKEN_GRAIN)
def add_expert_bias(
    token: int, thread: int, x: View, biases: View, expert_ids: View, experts: int, width: int
) -> None:
    """In place. An id past the last expert has no bias."""
    expert = at(expert_ids, token)[0]
    if expert < experts:
        row, bias = at(x, token), at(biases, expert)
        for i in range(width):
            row[i] += bias[i]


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
