"""Experts, with fixed shapes and no host sync, so that a graph can hold them."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import products
from baton.kernels.interface import Matrix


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
    return products.grouped_linear(x, stack, ends)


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
