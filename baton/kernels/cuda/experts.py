"""Mixture of experts with fixed shapes and no host sync, so that a graph can hold it."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that groups the flattened choices by expert, and where each group ends."""
    ordered, order = chosen.flatten().sort()
    ids = torch.arange(experts, device=chosen.device)
    return order, torch.searchsorted(ordered, ids, right=True, out_int32=True)


def grouped_linear(x: Tensor, stack: Tensor, ends: Tensor, capability: tuple[int, int]) -> Tensor:
    """Each group of rows times its own [outputs, inputs] matrix."""
    experts, outputs, inputs = stack.shape
    x, stack = x.contiguous(), stack.contiguous()
    # In any other case grouped_mm refuses, or copies `ends` to the host and loops there.
    if (
        x.dtype == torch.bfloat16
        and capability[0] in (9, 10)
        and inputs % 8 == outputs % 8 == 0
        and experts < 1024
    ):
        return F.grouped_mm(x, stack.mT, offs=ends)
    out = x.new_empty(len(x), outputs)
    rows, block = 16 if len(x) <= 16 * experts else 64, 64
    grid = (triton.cdiv(outputs, block), experts)
    _grouped_linear[grid](x, stack, ends, out, outputs, inputs, rows, block)
    return out


@triton.jit
def _grouped_linear(
    x, stack, ends, out,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    matrix = stack + (expert * OUTPUTS + column) * INPUTS
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for done in range(0, INPUTS, BLOCK):
            k = done + tl.arange(0, BLOCK)
            left = tl.load(x + row * INPUTS + k[None, :], (row < end) & (k[None, :] < INPUTS), 0.0)
            right = tl.load(matrix + k[:, None], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + row * OUTPUTS + column, total, (row < end) & (column < OUTPUTS))


def combine(outputs: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Undo the sort and sum each token's rows by weight, in fp32 and in a fixed order."""
    (tokens, choices), width = weights.shape, outputs.shape[1]
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    out, block = outputs.new_empty(tokens, width), 1024
    grid = (tokens, triton.cdiv(width, block))
    _combine[grid](outputs.contiguous(), places, weights.contiguous(), out, choices, width, block)
    return out


@triton.jit
def _combine(
    outputs, places, weights, out,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(CHOICES):
        choice = token * CHOICES + rank
        row = tl.load(outputs + tl.load(places + choice) * WIDTH + column, column < WIDTH)
        total += row.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
