"""Experts, with fixed shapes and no host sync, so that a graph can hold them."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda import products
from baton.kernels.interface import Matrix

MOST_COUNTED = 8192
"""Up to this many choices, counting places them in one launch. Its work grows as their square."""


@dataclass(frozen=True, slots=True)
class SortedChoices:
    """A row for each choice, in the experts' order. Those of other ranks' experts come last."""

    inputs: Tensor
    """[choices, width]: the token that chose. The last ones' rows may be unwritten."""
    expert_ids: Tensor
    """[choices]: each row's place in the stack, or for the last ones the stack's length."""
    places: Tensor
    """[tokens, choices for each]: the row of each choice."""
    ends: Tensor
    """[experts], int32: where each one's rows end."""


def sort_by_expert(x: Tensor, chosen: Tensor, first: int, experts: int) -> SortedChoices:
    """For a stack of so many `experts`, from number `first` on."""
    tokens, choices = chosen.shape
    count, width = chosen.numel(), x.shape[1]
    if count > MOST_COUNTED:
        own = chosen.flatten() - first
        ids, order = own.masked_fill_((own < 0) | (own >= experts), experts).sort()
        places = torch.empty_like(order).scatter_(0, order, torch.arange(count, device=x.device))
        numbers = torch.arange(experts, device=x.device)
        ends = torch.searchsorted(ids, numbers, right=True, out_int32=True)
        return SortedChoices(x.index_select(0, order // choices), ids, places.view_as(chosen), ends)
    inputs, ends = x.new_empty(count, width), chosen.new_empty(experts, dtype=torch.int32)
    ids, places = chosen.new_empty(count), chosen.new_empty(tokens, choices)
    lanes = triton.next_power_of_2(choices)
    _sort_choices[(tokens + triton.cdiv(experts, lanes),)](
        x, chosen.contiguous(), inputs, ids, places, ends, x.stride(0), tokens, first, experts,
        choices, width, lanes, max(4096 // lanes, 16),
    )  # fmt: skip
    return SortedChoices(inputs, ids, places, ends)


@triton.jit
def _own_ids(chosen, choice, inside, first, EXPERTS: tl.constexpr):
    own = tl.load(chosen + choice, inside, -1).to(tl.int32) - first
    return tl.where((own >= 0) & (own < EXPERTS), own, EXPERTS)


@triton.jit
def _count_before(chosen, count, first, keys, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    """How many choices sort before each key. Choice i of expert e has the key e * count + i."""
    before = tl.zeros_like(keys)
    for start in range(0, count, BLOCK):
        other = start + tl.arange(0, BLOCK)
        others = _own_ids(chosen, other, other < count, first, EXPERTS) * count + other
        before += tl.sum((others[None, :] < keys[:, None]).to(tl.int32), 1)
    return before


@triton.jit(do_not_specialize=["tokens", "first"])
def _sort_choices(
    x, chosen, inputs, expert_ids, places, ends, x_token, tokens, first,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """The first programs each place a token. The others each find where LANES experts end."""
    token, lane, count = tl.program_id(0), tl.arange(0, LANES), tokens * CHOICES
    if token < tokens:
        choice, real = token * CHOICES + lane, lane < CHOICES
        own = _own_ids(chosen, choice, real, first, EXPERTS)
        place = _count_before(chosen, count, first, own * count + choice, EXPERTS, BLOCK)
        tl.store(places + choice, place, real)
        tl.store(expert_ids + place, own, real)
        source, targets = x + token.to(tl.int64) * x_token, inputs + place.to(tl.int64) * WIDTH
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            values = tl.load(source + column, column < WIDTH)
            tl.store(targets[:, None] + column, values, (own < EXPERTS)[:, None] & (column < WIDTH))
    else:
        expert = (token - tokens) * LANES + lane
        end = _count_before(chosen, count, first, (expert + 1) * count, EXPERTS, BLOCK)
        tl.store(ends + expert, end, expert < EXPERTS)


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
    outputs: Tensor,
    rows: SortedChoices,
    weights: Tensor,
    biases: Tensor | None,
    addend: Tensor | None,
) -> Tensor:
    """Undo the sort and sum each token's biased rows by weight, in fp32 and in a fixed order."""
    tokens, choices = weights.shape
    width = outputs.shape[1]
    out = outputs.new_empty(tokens, width)
    block = 1024
    biases, addend = (None if one is None else one.contiguous() for one in (biases, addend))
    _combine[tokens, triton.cdiv(width, block)](
        outputs.contiguous(), rows.places, weights, biases, rows.expert_ids, addend, out,
        weights.stride(0), len(rows.ends), choices, width, block,
    )  # fmt: skip
    return out


@triton.jit
def _combine(
    outputs, places, weights, biases, expert_ids, addend, out, weights_token,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + rank)
        expert = tl.load(expert_ids + place)
        inside = (column < WIDTH) & (expert < EXPERTS)  # Another rank's expert wrote no row.
        row = tl.load(outputs + place * WIDTH + column, inside, 0.0).to(tl.float32)
        if biases is not None:
            row += tl.load(biases + expert * WIDTH + column, inside, 0.0)
        total += row * tl.load(weights + token * weights_token + rank, expert < EXPERTS, 0.0)
    if addend is not None:
        total += tl.load(addend + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
