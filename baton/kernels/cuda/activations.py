"""Activations, with any experts' biases, and gates: one launch where torch takes up to nine."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import OAI_ALPHA, OAI_LIMIT, SWIGLU_LIMIT, Activation

_ALPHA, _LIMIT = tl.constexpr(OAI_ALPHA), tl.constexpr(OAI_LIMIT)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_LN_2 = tl.constexpr(math.log(2))
_GELU_SCALE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _biased(x, biases, expert, experts, column, inside, WIDTH: tl.constexpr):
    value = tl.load(x + column, inside, 0.0).to(tl.float32)
    if biases is not None:
        value += tl.load(biases + expert * WIDTH + column, inside & (expert < experts), 0.0)
    return value


@triton.jit
def _capped(gate, up, LIMIT: tl.constexpr):
    """`minimum` would drop a NaN."""
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return tl.where(gate > LIMIT, LIMIT, gate), up


@triton.jit(do_not_specialize=["tokens"])
def _activate(
    x, biases, expert_ids, out, x_token, tokens, experts,
    KIND: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    source, expert = x + token * x_token, 0
    if biases is not None:
        expert = tl.load(expert_ids + token, token < tokens, 0)
    if KIND == "relu2":
        value = _biased(source, biases, expert, experts, column, inside, WIDTH)
        result = tl.where(value < 0, 0.0, value * value)
    else:
        gate = _biased(source, biases, expert, experts, column, inside, 2 * WIDTH)
        up = _biased(source, biases, expert, experts, column + WIDTH, inside, 2 * WIDTH)
        if KIND == "swiglu":
            result = gate * tl.sigmoid(gate) * up
        elif KIND == "geglu":  # (1 + tanh(z)) / 2 is sigmoid(2 z).
            result = gate * tl.sigmoid((gate + 0.044715 * gate * gate * gate) * _GELU_SCALE) * up
        elif KIND == "swiglu_limited":
            gate, up = _capped(gate, up, _SWIGLU_LIMIT)
            result = gate * tl.sigmoid(gate) * up
        else:
            gate, up = _capped(gate, up, _LIMIT)
            result = gate * tl.sigmoid(gate * _ALPHA) * (up + 1)
    tl.store(out + token * WIDTH + column, result, inside)


def activate(
    x: Tensor, kind: Activation, biases: Tensor | None = None, expert_ids: Tensor | None = None
) -> Tensor:
    """Row i first gets `biases[expert_ids[i]]`, if there is such an expert."""
    tokens, width = x.shape
    width = width if kind == "relu2" else width // 2
    out = x.new_empty(tokens, width)
    rows, block = 4, 256
    biases, experts = (None, 0) if biases is None else (biases.contiguous(), len(biases))
    _activate[triton.cdiv(tokens, rows), triton.cdiv(width, block)](
        x, biases, expert_ids, out, x.stride(0), tokens, experts, kind, width, rows, block
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _sigmoid_gate(
    x, gate, sinks, out, x_row, gate_row, rows,
    HEADS: tl.constexpr, EACH: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A row has a gate for EACH column, or one for all."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    if EACH:
        logit = tl.load(gate + row * gate_row + column, inside, 0.0).to(tl.float32)
    else:
        logit = tl.load(gate + row * gate_row, row < rows, 0.0).to(tl.float32)
    if sinks is not None:
        logit = logit * _LN_2 - tl.load(sinks + row % HEADS)
    value = tl.load(x + row * x_row + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value * tl.sigmoid(logit), inside)


def _launch_gate(x: Tensor, gate: Tensor, sinks: Tensor | None, out: Tensor) -> Tensor:
    count, width = x.shape
    block = min(triton.next_power_of_2(width), 256)
    rows = 1024 // block
    _sigmoid_gate[triton.cdiv(count, rows), triton.cdiv(width, block)](
        x, gate, sinks, out, x.stride(0), gate.stride(0), count, 1 if sinks is None else len(sinks),
        gate.shape[1] > 1, width, rows, block,
    )  # fmt: skip
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _launch_gate(x, gate, None, x.new_empty(x.shape))


def apply_sinks(result: Tensor, log2_totals: Tensor, sinks: Tensor) -> None:
    """Scale attention's result, in place, as if each head's sink had been in its softmax.

    result: [tokens, heads, dim]; log2_totals: [tokens, heads], of the softmax's denominators
    """
    rows = result.view(-1, result.shape[-1])
    _launch_gate(rows, log2_totals.view(-1, 1), sinks, rows)


@triton.jit
def log1p(x):
    """The interpreter has none. The quotient makes up for what the sum rounds away."""
    whole = 1.0 + x
    return tl.where(whole == 1.0, x, tl.log(whole) * tl.div_rn(x, whole - 1.0))


@triton.jit
def softplus_of(x):
    return tl.where(x > 20.0, x, log1p(tl.exp(x)))


@triton.jit(do_not_specialize=["tokens"])
def _softplus(
    x, bias, scale, out, low, high, x_token, tokens,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    value = tl.load(x + token * x_token + column, inside, 0.0).to(tl.float32)
    value = softplus_of(value + tl.load(bias + column, column < WIDTH, 0.0))
    if low is not None:
        value = tl.where(value > high, high, tl.where(value < low, low, value))
    if scale is not None:
        value *= tl.load(scale + column, column < WIDTH, 0.0)
    tl.store(out + token * WIDTH + column, value, inside)


def softplus(
    x: Tensor, bias: Tensor, scale: Tensor | None = None, limits: tuple[float, float] | None = None
) -> Tensor:
    tokens, width = x.shape
    out = bias.new_empty(tokens, width)
    block = min(triton.next_power_of_2(width), 256)
    rows = 1024 // block
    _softplus[triton.cdiv(tokens, rows), triton.cdiv(width, block)](
        x, bias, scale, out, *(limits or (None, None)), x.stride(0), tokens, width, rows, block
    )
    return out
