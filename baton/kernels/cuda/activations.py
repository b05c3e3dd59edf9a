"""An activation, with any experts' biases before it, in one launch where torch takes up to nine."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import OAI_ALPHA, OAI_LIMIT, SWIGLU_LIMIT, Activation

_ALPHA, _LIMIT = tl.constexpr(OAI_ALPHA), tl.constexpr(OAI_LIMIT)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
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
