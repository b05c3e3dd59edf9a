"""Experts and FP8 products, with fixed shapes and no host sync, so that a graph can hold them."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Matrix

TILE = 64
"""An FP8 block is a whole number of tiles."""


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The flattened choices sorted, the order that sorts them, and where each expert's end."""
    ordered, order = chosen.flatten().sort()
    ids = torch.arange(experts, device=chosen.device)
    return ordered, order, torch.searchsorted(ordered, ids, right=True, out_int32=True)


def grouped_linear(x: Tensor, stack: Matrix, ends: Tensor, capability: tuple[int, int]) -> Tensor:
    """Each group of rows times its own matrix. Rows past the last group get no result."""
    experts = len(stack.data)
    major, _ = capability
    # In any other case grouped_mm refuses, or copies `ends` to the host and loops there.
    if (
        stack.data.dtype == torch.bfloat16
        and major in (9, 10)
        and stack.inputs % 8 == stack.outputs % 8 == 0
        and experts < 1024
    ):
        return F.grouped_mm(x.contiguous(), stack.data.contiguous().mT, offs=ends)
    return _product(x, stack, ends, experts, rows=16 if len(x) <= 16 * experts else 64)


def fp8_linear(x: Tensor, matrix: Matrix) -> Tensor:
    rows = 16 if len(x) <= 16 else 64
    return _product(x, matrix, None, triton.cdiv(len(x), rows), rows)


def _product(x: Tensor, matrix: Matrix, ends: Tensor | None, groups: int, rows: int) -> Tensor:
    out = x.new_empty(len(x), matrix.outputs)
    _grouped_linear[triton.cdiv(matrix.outputs, TILE), groups](
        x.contiguous(), matrix.data.contiguous(), matrix.scales, ends, out, len(x),
        matrix.outputs, matrix.inputs, matrix.block, rows, TILE,
    )  # fmt: skip
    return out


@triton.jit
def _from_e4m3(raw):
    """Its bits, moved to where fp16 has them, give the value over 256. Any GPU can do that."""
    word = raw.to(tl.uint16)
    word = ((word & 0x7F) << 7) | ((word & 0x80) << 8)
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit(do_not_specialize=["tokens"])
def _grouped_linear(
    x, stack, scales, ends, out, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SCALED: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Without `ends` there is one matrix, and a group is a tile of rows."""
    group = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ends is None:
        line = column.to(tl.int64)
        start = group * ROWS
        end = tl.minimum(start + ROWS, tokens)
    else:
        line = group * OUTPUTS + column
        start = tl.load(ends + group - 1, group > 0, 0)
        end = tl.load(ends + group)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for done in range(0, INPUTS, BLOCK):
            k = done + tl.arange(0, BLOCK)
            left = tl.load(x + row * INPUTS + k[None, :], (row < end) & (k[None, :] < INPUTS), 0.0)
            inside = (column < OUTPUTS) & (k[:, None] < INPUTS)
            right = tl.load(stack + line * INPUTS + k[:, None], inside, 0)
            if scales is None:
                total = tl.dot(left, right, total, input_precision="ieee")
            else:
                place = line * ((INPUTS + SCALED - 1) // SCALED) + done // SCALED
                product = tl.dot(left, _from_e4m3(right).to(left.dtype), input_precision="ieee")
                total += product * tl.load(scales + place, column < OUTPUTS, 0.0)
        tl.store(out + row * OUTPUTS + column, total, (row < end) & (column < OUTPUTS))


def combine(
    outputs: Tensor, order: Tensor, weights: Tensor, biases: Tensor | None, expert_ids: Tensor
) -> Tensor:
    """Undo the sort and sum each token's biased rows by weight, in fp32 and in a fixed order."""
    tokens, choices = weights.shape
    width = outputs.shape[1]
    indices = torch.arange(len(order), device=order.device)
    places = torch.empty_like(order).scatter_(0, order, indices)
    out = outputs.new_empty(tokens, width)
    block = 1024
    grid = (tokens, triton.cdiv(width, block))
    biases = None if biases is None else biases.contiguous()
    _combine[grid](
        outputs.contiguous(), places, weights.contiguous(), biases, expert_ids, out,
        choices, width, block,
    )  # fmt: skip
    return out


@triton.jit
def _combine(
    outputs, places, weights, biases, expert_ids, out,
    CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(CHOICES):
        choice = token * CHOICES + rank
        weight = tl.load(weights + choice)  # 0 for another rank's expert, whose row is unwritten.
        place, inside = tl.load(places + choice), (column < WIDTH) & (weight != 0)
        row = tl.load(outputs + place * WIDTH + column, inside, 0.0).to(tl.float32)
        if biases is not None:
            row += tl.load(biases + tl.load(expert_ids + place) * WIDTH + column, inside, 0.0)
        total += row * weight
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
