"""From a router's logits to each token's experts and their weights, in one launch."""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activations import softplus_of
from baton.kernels.fused import Routing


def route(
    logits: Tensor, routing: Routing, correction: Tensor | None, chosen: Tensor | None
) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), routing.per_token)
    given = chosen is not None
    chosen = torch.empty_like(weights, dtype=torch.int64) if chosen is None else chosen.contiguous()
    groups = routing.groups if routing.kept_groups < routing.groups else 1
    sizes = groups, routing.experts // groups, routing.per_token
    _route[(len(logits),)](
        logits, correction, chosen, weights, logits.stride(0), routing.scale, routing.scoring,
        routing.normalize, given, routing.kept_groups, *sizes, *map(triton.next_power_of_2, sizes),
        num_warps=1,
    )  # fmt: skip
    return chosen, weights


@triton.jit
def _comparable(x):
    """NaN becomes the highest, so that a token with one still chooses experts that exist."""
    return tl.where(x != x, float("inf"), x)


@triton.jit
def _in_best_groups(merit, expert, TWO: tl.constexpr, KEPT: tl.constexpr):
    """[groups, 1]. A group counts its best expert or its best two. A tie goes to the earlier."""
    worth = tl.max(merit, 1)
    if TWO:
        best = tl.min(tl.where(merit == worth[:, None], expert, 2**30), 1)
        second = tl.max(tl.where(expert == best[:, None], -float("inf"), merit), 1)
        worth = _comparable(worth + second)
    group = tl.arange(0, merit.shape[0])
    own, other = worth[:, None], worth[None, :]
    ahead = (other > own) | ((other == own) & (group[None, :] < group[:, None]))
    return (tl.sum(ahead.to(tl.int32), 1) < KEPT)[:, None]


@triton.jit
def _route(
    logits, correction, chosen, weights, logits_token, scale,
    SCORING: tl.constexpr, NORMALIZE: tl.constexpr, GIVEN: tl.constexpr, KEPT: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, CHOICES: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, MEMBER_BLOCK: tl.constexpr, CHOICE_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program holds a token's scores as [groups, members]."""
    token = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, MEMBER_BLOCK)[None, :]
    real = (group < GROUPS) & (member < MEMBERS)
    expert = tl.where(real, group * MEMBERS + member, 2**30)
    logit = tl.load(logits + token * logits_token + expert, real, -float("inf"))
    if SCORING == "softmax":
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    elif SCORING == "sigmoid":
        score = tl.sigmoid(logit)
    else:
        score = tl.sqrt_rn(softplus_of(logit))

    merit = score
    if correction is not None:
        merit += tl.load(correction + expert, real, 0.0)
    merit = tl.where(real, _comparable(merit), -float("inf"))
    free = real
    if GROUPS > 1:
        free &= _in_best_groups(merit, expert, correction is not None, KEPT)

    rank = tl.arange(0, CHOICE_BLOCK)
    chosen += token * CHOICES
    weight = tl.zeros([CHOICE_BLOCK], tl.float32)
    for turn in range(CHOICES):
        if GIVEN:
            pick = tl.load(chosen + turn)
        else:
            highest = tl.max(tl.where(free, merit, -float("inf")))
            pick = tl.min(tl.where(free & (merit == highest), expert, 2**30))
            free &= expert != pick
            tl.store(chosen + turn, pick)
        weight = tl.where(rank == turn, tl.sum(tl.where(expert == pick, score, 0.0)), weight)
    if NORMALIZE:
        weight /= tl.sum(weight) + 1e-20
    tl.store(weights + token * CHOICES + rank, weight * scale, rank < CHOICES)
