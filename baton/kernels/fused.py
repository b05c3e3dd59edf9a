"""Runs of operations that a GPU does in fewer launches.

`reference` spells each one out in the plain kernels, so a back end may leave them all alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from baton.kernels.interface import Activation, AttentionShape, Batch, LatentShape, Matrix

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
GateFunction = Literal["sigmoid", "silu"]


@dataclass(frozen=True, slots=True)
class Norm:
    """`rms_norm`'s arguments."""

    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """Of each head's query, key and value, before they are rotated."""

    query: Norm
    key: Norm
    value: Norm | None = None
    keys_as_values: bool = False
    """`qkv` ends with its keys, which stand for the values too."""


@dataclass(frozen=True, slots=True)
class LatentWeights:
    """What lies between MLA's latent and its heads."""

    norm: Norm
    absorb: Matrix
    """[heads, rank, key_dim]: from a query to the latent. Transposed, it gives the keys."""
    values: Matrix  # [heads, value_dim, rank]


@dataclass(frozen=True, slots=True, kw_only=True)
class Routing:
    scoring: Scoring
    """Sigmoid scores are DeepSeek-V3's: a bias balances them, and a group counts its best two.

    DeepSeek-V4 has the root of a softplus in place of the sigmoid.
    """
    experts: int
    per_token: int
    groups: int = 1
    kept_groups: int = 1
    normalize: bool
    scale: float = 1.0


@dataclass(frozen=True, slots=True)
class HeldExperts:
    """A rank's stacks, which start at expert `first` of a layer's `total`."""

    up: Matrix
    down: Matrix
    activation: Activation
    biases: tuple[Tensor, Tensor] | None
    first: int
    total: int

    def renumber(self, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """As `Kernels.experts` takes them."""
        if (count := len(self.up.data)) == self.total:
            return chosen, weights
        chosen = chosen - self.first
        elsewhere = (chosen < 0) | (chosen >= count)
        return chosen.masked_fill(elsewhere, count), weights.masked_fill(elsewhere, 0)


class NormedAttentionBackend(Protocol):
    def prepare(self, batch: Batch) -> None:
        """Host work, once a step, outside the graph."""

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
        """The norms, then `AttentionBackend.attend`."""


class MlaBackend(Protocol):
    def prepare(self, batch: Batch) -> None:
        """Host work, once a step, outside the graph."""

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
        """`LatentAttentionBackend.attend`, with the latent's norm and the heads' products.

        query: [tokens, heads, key_dim]; result: [tokens, heads * value_dim]
        """


class FusedKernels(Protocol):
    def normed_attention(self, shape: AttentionShape) -> NormedAttentionBackend:
        """Called once for each shape; the layers of that shape share the result."""

    def mla(self, shape: LatentShape, key_dim: int, value_dim: int) -> MlaBackend:
        """Likewise. `key_dim` is without the rotary part."""

    def route(
        self, logits: Tensor, routing: Routing, correction: Tensor | None, chosen: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts, in any order, and their weights: both [tokens, per_token].

        logits: [tokens, experts] and correction: [experts], fp32
        The correction picks experts, but doesn't weigh them. `chosen` ones are only weighed.
        """

    def mix_experts(
        self, x: Tensor, held: HeldExperts, chosen: Tensor, weights: Tensor, addend: Tensor | None
    ) -> Tensor:
        """`addend` plus `Kernels.experts`, for choices among all of a layer's experts."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x sigmoid(gate). x: [tokens, width]; gate: the same, or [tokens, 1]."""

    def norm_then_gate(self, x: Tensor, norm: Norm, gate: Tensor, function: GateFunction) -> Tensor:
        """x: [tokens, heads, dim], normed by head; gate, result: [tokens, heads * dim]."""

    def softplus(
        self,
        x: Tensor,
        bias: Tensor,
        scale: Tensor | None = None,
        limits: tuple[float, float] | None = None,
    ) -> Tensor:
        """softplus(x + bias), within the limits, times `scale`.

        x: [tokens, width], which may be fp32; bias, scale: [width] and the result, fp32
        """
