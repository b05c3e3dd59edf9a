"""RMS norms in one launch, where torch takes three to eight."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.fused import GateFunction


@triton.jit
def _rms_norm(
    x, weight, addend, gate, out, eps, x_token, x_group, weight_group, other_token,
    AFTER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    source = x + token * x_token + group * x_group + column
    other = token * other_token + group * WIDTH + column
    value = tl.load(source, inside, 0.0).to(tl.float32)
    if addend is not None:
        value += tl.load(addend + other, inside, 0.0).to(tl.float32)
        rounded = value.to(x.dtype.element_ty)
        tl.store(source, rounded, inside)
        value = rounded.to(tl.float32)
    if gate is not None:
        logit = tl.load(gate + other, inside, 0.0).to(tl.float32)
        opening = tl.sigmoid(logit)
        if AFTER != "sigmoid":
            opening *= logit
        if AFTER is None:
            value *= opening
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    value *= tl.load(weight + group * weight_group + column, inside)
    if AFTER is not None:
        value *= opening
    tl.store(out + (token * tl.num_programs(1) + group) * WIDTH + column, value, inside)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    addend: Tensor | None = None,
    gate: Tensor | None = None,
    after: GateFunction | None = None,
) -> Tensor:
    """x, result: [tokens, groups, width]; weight: [groups, width].

    Either `addend` is first added to `x` in place, or silu(`gate`) scales it. Each is
    [tokens, groups * width]. With `after`, that function of the gate scales the result instead.
    """
    tokens, groups, width = x.shape
    other = gate if addend is None else addend
    other_token = 0 if other is None else other.stride(0)
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    _rms_norm[tokens, groups](
        x, weight, addend, gate, out, eps, x.stride(0), x.stride(1), weight.stride(0), other_token,
        after, width, block, num_warps=warps,
    )  # fmt: skip
    return out
