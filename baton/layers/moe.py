"""Mixtures of experts."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Activation, Matrix
from baton.layers.basic import SWIGLU, ForwardContext, Linear, Mixer, MlpFormat
from baton.layers.builder import Builder
from baton.parallel import Shard, Size


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    scoring: Literal["softmax", "sigmoid"]
    """Sigmoid scores are DeepSeek-V3's: a bias balances them, and a group counts its best two."""
    experts: int
    per_token: int
    groups: int = 1
    kept_groups: int = 1
    normalize: bool
    scale: float = 1.0


class MoEGate:
    """It runs in fp32, since rounding here picks other experts."""

    def __init__(self, build: Builder, hidden: int, routing: Routing) -> None:
        self.routing = routing
        self.weight = build.fp32("weight", routing.experts, hidden)
        self.correction_bias = None
        if routing.scoring == "sigmoid":
            self.correction_bias = build.fp32("e_score_correction_bias", routing.experts)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, per_token]."""
        routing = self.routing
        logits = F.linear(x.float(), self.weight)
        if self.correction_bias is None:
            choice_scores = scores = logits.softmax(-1)
        else:
            scores = logits.sigmoid()
            # The bias picks experts, but doesn't weigh them.
            choice_scores = scores + self.correction_bias
        if routing.kept_groups < routing.groups:
            grouped = choice_scores.unflatten(1, (routing.groups, -1))
            group_scores = grouped.topk(1 if self.correction_bias is None else 2).values.sum(-1)
            kept = group_scores.topk(routing.kept_groups).indices
            group_mask = torch.full_like(group_scores, -torch.inf).scatter_(1, kept, 0.0)
            choice_scores = (grouped + group_mask[..., None]).flatten(1)
        chosen = choice_scores.topk(routing.per_token, sorted=False).indices
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * routing.scale


class Experts:
    """A rank holds some of them whole, and passes over the tokens that chose others."""

    def __init__(
        self, build: Builder, own: Shard, up: Matrix, down: Matrix, activation: Activation
    ) -> None:
        self.kernels, self.own = build.kernels, own
        self.up, self.down, self.activation = up, down, activation

    @classmethod
    def numbered(
        cls, build: Builder, count: int, hidden: int, width: int, form: MlpFormat = SWIGLU
    ) -> "Experts":
        """From a checkpoint that has a tensor for each matrix of each expert."""
        own = build.spread(count)
        ups = form.up_outputs(Shard.of(width))
        (numbers,) = own.ranges
        up = build.stack(numbers, lambda i: (build / i).fused(ups, hidden))
        down = build.stack(numbers, lambda i: (build / i).fused({form.down: hidden}, width))
        return cls(build, own, up, down, form.activation)

    @classmethod
    def stacked(
        cls, build: Builder, count: int, hidden: int, width: int, form: MlpFormat
    ) -> "Experts":
        """From a checkpoint that has one tensor for all the experts' ups, and one for downs."""
        own = build.spread(count)

        def stack(name: str, outputs: Size, inputs: int) -> Matrix:
            weights = build.weight(f"{name}.weight", own, outputs, inputs)
            return build.stack(range(own.size), weights.__getitem__)

        ((name, outputs),) = form.up_outputs(Shard.of(width)).items()
        up, down = stack(name, outputs, hidden), stack(form.down, hidden, width)
        return cls(build, own, up, down, form.activation)

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        if (count := self.own.size) < self.own.total:
            chosen = chosen - self.own.start
            elsewhere = (chosen < 0) | (chosen >= count)
            chosen = chosen.masked_fill(elsewhere, count)
            weights = weights.masked_fill(elsewhere, 0)
        return self.kernels.experts(x, self.up, self.down, self.activation, chosen, weights)


@dataclass(frozen=True, slots=True)
class MoE:
    gate: MoEGate
    experts: Experts
    shared: Mixer | None
    latent: tuple[Linear, Linear] | None = None
    """The way into and out of a narrower space that the routed experts work in."""

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        chosen, weights = self.gate(x)
        if self.latent is None:
            routed = self.experts(x, chosen, weights)
        else:
            narrow, widen = self.latent
            routed = widen(self.experts(narrow(x), chosen, weights))
        return routed if self.shared is None else routed + self.shared(x, context)
