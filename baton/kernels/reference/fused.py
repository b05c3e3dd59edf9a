"""The fused kernels, one operation after another, on any back end's plain ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels import fused, interface
from baton.kernels.fused import HeadNorms, HeldExperts, LatentWeights, Norm, Routing
from baton.kernels.interface import AttentionShape, Batch, Kernels

_SCORES: dict[fused.Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
}


@dataclass(frozen=True, slots=True, eq=False)
class NormThenAttend:
    kernels: Kernels
    shape: AttentionShape
    attention: interface.AttentionBackend

    def prepare(self, batch: Batch) -> None:
        self.attention.prepare(batch)

    def attend(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None,
        cache_scales: tuple[float, float],
        norms: HeadNorms | None,
    ) -> Tensor:
        if norms:
            heads, kv_heads = self.shape.heads, self.shape.kv_heads
            parts = qkv[:, :heads], qkv[:, heads : heads + kv_heads], qkv[:, -kv_heads:]
            normed = [
                self.kernels.rms_norm(part, norm.weight, norm.eps) if norm else part
                for part, norm in zip(parts, (norms.query, norms.key, norms.value), strict=True)
            ]
            qkv = torch.cat(normed, dim=1)
        return self.attention.attend(qkv, rotation, cache, batch, sinks, cache_scales)


@dataclass(frozen=True, slots=True, eq=False)
class AbsorbedMla:
    kernels: Kernels
    attention: interface.LatentAttentionBackend

    def prepare(self, batch: Batch) -> None:
        self.attention.prepare(batch)

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float,
        weights: LatentWeights,
    ) -> Tensor:
        query = self.kernels.head_linear(query, weights.absorb)
        latent = self.kernels.rms_norm(latent, weights.norm.weight, weights.norm.eps)
        mixed = self.attention.attend(
            query, query_rope, latent, key_rope, rotation, cache, batch, cache_scale
        )
        return self.kernels.head_linear(mixed, weights.values).flatten(1)


def _choose(scores: Tensor, routing: Routing, correction: Tensor | None) -> Tensor:
    if correction is not None:
        scores = scores + correction
    if routing.kept_groups < routing.groups:
        grouped = scores.unflatten(1, (routing.groups, -1))
        group_scores = grouped.topk(1 if correction is None else 2).values.sum(-1)
        kept = group_scores.topk(routing.kept_groups).indices
        group_mask = torch.full_like(group_scores, -torch.inf).scatter_(1, kept, 0.0)
        scores = (grouped + group_mask[..., None]).flatten(1)
    return scores.topk(routing.per_token, sorted=False).indices


class ReferenceFused:
    @property
    def _plain(self) -> Kernels:
        return cast(Kernels, self)

    def normed_attention(self, shape: AttentionShape) -> fused.NormedAttentionBackend:
        return NormThenAttend(self._plain, shape, self._plain.attention(shape))

    def mla(self, shape: interface.LatentShape, key_dim: int, value_dim: int) -> fused.MlaBackend:
        return AbsorbedMla(self._plain, self._plain.latent_attention(shape))

    def route(
        self, logits: Tensor, routing: Routing, correction: Tensor | None, chosen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scores = _SCORES[routing.scoring](logits)
        chosen = _choose(scores, routing, correction) if chosen is None else chosen
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * routing.scale

    def mix_experts(
        self, x: Tensor, held: HeldExperts, chosen: Tensor, weights: Tensor, addend: Tensor | None
    ) -> Tensor:
        routed = self._plain.experts(
            x, held.up, held.down, held.activation, *held.renumber(chosen, weights), held.biases
        )
        return routed if addend is None else routed + addend

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate.sigmoid()

    def norm_then_gate(
        self, x: Tensor, norm: Norm, gate: Tensor, function: fused.GateFunction
    ) -> Tensor:
        normed = self._plain.rms_norm(x, norm.weight, norm.eps).flatten(1)
        return normed * (F.silu(gate) if function == "silu" else gate.sigmoid())

    def softplus(
        self,
        x: Tensor,
        bias: Tensor,
        scale: Tensor | None = None,
        limits: tuple[float, float] | None = None,
    ) -> Tensor:
        result = F.softplus(x + bias)
        if limits is not None:
            result.clamp_(*limits)
        return result if scale is None else result * scale
