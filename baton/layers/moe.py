"""Mixtures of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.fused import HeldExperts, Routing
from baton.kernels.interface import Activation, Matrix
from baton.kernels.quantized import Weight
from baton.layers.basic import MLP, SWIGLU, ForwardContext, Linear, Mixer, MlpFormat, RMSNorm
from baton.layers.builder import Builder
from baton.layers.token_exchange import TokenExchange
from baton.parallel import Shard, Size


class MoEGate:
    """It runs in fp32, since rounding here picks other experts."""

    def __init__(
        self,
        build: Builder,
        hidden: int,
        routing: Routing,
        bias: bool = False,
        correction_at: Builder | None = None,
    ) -> None:
        """`correction_at` is where the checkpoint has sigmoid scores' bias, if not here."""
        self.kernels, self.routing = build.kernels, routing
        self.weight = build.fp32("weight", routing.experts, hidden)
        self.bias = build.fp32("bias", routing.experts) if bias else None
        self.correction_bias = None
        if routing.scoring != "softmax":
            place = correction_at or build
            self.correction_bias = place.fp32("e_score_correction_bias", routing.experts)

    def __call__(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, per_token]."""
        logits = F.linear(x.float(), self.weight, self.bias)
        return self.kernels.route(logits, self.routing, self.correction_bias, self._fixed(context))

    def _fixed(self, context: ForwardContext) -> Tensor | None:
        """The experts, where the scores don't choose them."""
        return None


class HashGate(MoEGate):
    """A table gives each token id its experts. The scores only weigh them."""

    def __init__(self, build: Builder, hidden: int, routing: Routing, vocab_size: int) -> None:
        self.kernels, self.routing = build.kernels, routing
        self.bias = self.correction_bias = None
        self.weight = build.fp32("weight", routing.experts, hidden)
        self.table = build.indices("tid2eid", vocab_size, routing.per_token, below=routing.experts)

    def _fixed(self, context: ForwardContext) -> Tensor:
        return self.table[context.batch.tokens]


class Experts:
    """A rank holds some of them whole, and passes over the tokens that chose others."""

    def __init__(
        self,
        build: Builder,
        own: Shard,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.kernels = build.kernels
        self._exchange = TokenExchange(build, own.total) if build.mesh.data.size > 1 else None
        self.held = HeldExperts(up, down, activation, biases, own.start, own.total)

    @classmethod
    def numbered(
        cls, build: Builder, count: int, hidden: int, width: int, form: MlpFormat = SWIGLU
    ) -> "Experts":
        """From a checkpoint that has a tensor for each matrix of each expert, or is read as if."""
        own = build.experts(count)
        ups = form.up_outputs(Shard.of(width))
        (numbers,) = own.ranges

        def read(outputs: Mapping[str, Size], inputs: int, expert: int) -> Weight:
            (weight,) = (build / expert).fused(outputs, inputs)
            return weight

        up = build.stack(numbers, partial(read, ups, hidden))
        down = build.stack(numbers, partial(read, {form.down: hidden}, width))
        return cls(build, own, up, down, form.activation)

    @classmethod
    def stacked(
        cls, build: Builder, count: int, hidden: int, width: int, form: MlpFormat
    ) -> "Experts":
        """From a checkpoint that has one tensor for all the experts' ups, and one for downs."""
        own = build.experts(count)

        def stack(name: str, outputs: Size, inputs: int) -> Matrix:
            weights = build.linear(f"{name}.weight", own, outputs, inputs)
            return build.stack(range(own.size), weights.__getitem__)

        ((name, outputs),) = form.up_outputs(Shard.of(width)).items()
        up, down = stack(name, outputs, hidden), stack(form.down, hidden, width)
        return cls(build, own, up, down, form.activation)

    def __call__(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        context: ForwardContext,
        addend: Tensor | None = None,
    ) -> Tensor:
        if self._exchange is None:
            return self.kernels.mix_experts(x, self.held, chosen, weights, addend)
        every, chosen, weights = self._exchange.gather(
            x, chosen, weights, context.batch.most_tokens
        )
        routed = self.kernels.mix_experts(every, self.held, chosen, weights, None)
        routed = self._exchange.scatter(routed, len(x))
        return routed if addend is None else routed + addend


@dataclass(frozen=True, slots=True)
class MoE:
    gate: MoEGate
    experts: Experts
    shared: Mixer | None
    latent: tuple[Linear, Linear] | None = None
    """The way into and out of a narrower space that the routed experts work in."""

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        chosen, weights = self.gate(x, context)
        shared = self.shared(x, context) if self.shared else None
        if self.latent is None:
            return self.experts(x, chosen, weights, context, shared)
        narrow, widen = self.latent
        routed = widen(self.experts(narrow(x), chosen, weights, context))
        return routed if shared is None else routed + shared


class GatedMLP:
    """Qwen's shared expert, which a sigmoid turns up or down for each token."""

    def __init__(self, build: Builder, hidden: int, width: int) -> None:
        self.kernels = build.kernels
        self.mlp = MLP(build / "shared_expert", hidden, width)
        self.gate = Linear(build, {"shared_expert_gate": 1}, hidden)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.kernels.sigmoid_gate(self.mlp(x, context), self.gate(x))


class DenseAndExperts:
    """Gemma's MLP and experts, side by side, each between norms of its own.

    The norms before them and before the router differ only in their weights. So the input is
    normed once, without any. The two results stay apart until the ranks have added each up.
    """

    def __init__(
        self,
        layer: Builder,
        hidden: int,
        dense: MLP,
        experts: Experts,
        routing: Routing,
        post_norm: RMSNorm,
    ) -> None:
        self.dense, self.experts, self.post_norm = dense, experts, post_norm
        self.gate = MoEGate(layer / "router.proj", hidden, routing)
        self.gate.weight *= layer.fp32("router.scale", hidden) * hidden**-0.5
        self.expert_scales = layer.fp32("router.per_expert_scale", routing.experts)
        self.dense_scale, self.routed_scale = (
            layer.fp32(f"pre_feedforward_layernorm{suffix}.weight", hidden).to(layer.kernels.dtype)
            for suffix in ("", "_2")
        )
        self.dense_norm, self.routed_norm = (
            RMSNorm(layer / f"post_feedforward_layernorm_{n}", hidden, post_norm.eps) for n in "12"
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, 2 * hidden], for `join`."""
        chosen, weights = self.gate(x, context)
        routed = self.experts(
            x * self.routed_scale, chosen, weights * self.expert_scales[chosen], context
        )
        return torch.cat([self.dense(x * self.dense_scale, context), routed], dim=-1)

    def join(self, both: Tensor) -> Tensor:
        dense, routed = both.chunk(2, dim=-1)
        return self.post_norm.of_sum(self.dense_norm(dense), self.routed_norm(routed))
