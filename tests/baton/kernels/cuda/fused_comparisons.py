"""Each fused kernel against the plain ones of `reference` in fp32, one after another."""

from dataclasses import replace

import numpy as np
import torch

from baton.kernels.fused import HeadNorms, HeldExperts, LatentWeights, Norm, Routing
from baton.kernels.interface import (
    E4M3,
    UNSCALED,
    AttentionShape,
    LatentShape,
    Matrix,
    SamplingBatch,
)
from tests.baton.kernels.cuda.comparisons import PAGE, Comparison, assert_close


def _routing(scoring, experts, per_token, normalize=True, **options):
    return Routing(
        scoring=scoring, experts=experts, per_token=per_token, normalize=normalize, **options
    )


PUBLISHED_ROUTINGS = {
    "DeepSeek-V2-Lite": _routing("softmax", 64, 6, normalize=False),
    "DeepSeek-V2": _routing("softmax", 160, 6, False, groups=8, kept_groups=3, scale=16.0),
    "DeepSeek-R1": _routing("sigmoid", 256, 8, groups=8, kept_groups=4, scale=2.5),
    "DeepSeek-V4": _routing("sqrtsoftplus", 384, 6, scale=2.5),
    "Nemotron 3 Ultra": _routing("sigmoid", 512, 22, scale=5.0),
    "Qwen3-Next": _routing("softmax", 512, 10),
}


def sampling_params(settings, vocab_size, seed=0):
    """settings: (temperature, top-k or None, top-p) for each row."""
    temperature, top_k, top_p = zip(*settings, strict=True)
    return SamplingBatch(
        np.array(temperature, np.float32),
        np.array([k or vocab_size for k in top_k]),
        np.array(top_p, np.float32),
        np.random.default_rng(seed).integers(2**32, size=(len(settings), 2), dtype=np.uint32),
    )


class FusedComparison(Comparison):
    def norm(self, width, eps):
        return Norm(1 + 0.3 * self.fp32(width), eps)

    def stack(self, count, outputs, inputs):
        """Ours, and the same in fp32."""
        data = (self.fp32(count, outputs, inputs) / inputs**0.5).to(self.dtype)
        return Matrix(data, outputs, inputs), Matrix(data.float(), outputs, inputs)

    def gates(self, tokens, heads, dim):
        width = heads * dim
        x, gate = self.random(tokens, width), self.random(tokens, width).mul_(3)
        self.check("sigmoid_gate", x, gate)
        self.check("sigmoid_gate", x, self.random(tokens, 1))
        for function in ("silu", "sigmoid"):
            by_head = self.random(tokens, heads, dim)
            self.check("norm_then_gate", by_head, self.norm(dim, 0.1), gate, function)

    def softplus(self, tokens, width):
        """Each result to fp32's precision, since the smallest set the longest memories."""
        x, bias = self.random(tokens, width).mul_(12), self.fp32(width)
        for options in (dict(scale=self.fp32(width)), dict(limits=(0.01, 25.0))):
            expected = self.reference.softplus(x.float(), bias, **options)
            result = self.cuda.softplus(x, bias, **options)
            torch.testing.assert_close(result, expected, rtol=2e-5, atol=0)

    def route(self, tokens, routing, fixed=False):
        logits = self.fp32(tokens, routing.experts + 3)[:, 3:]
        correction = chosen = None
        if fixed:
            chosen = self.fp32(tokens, routing.experts).topk(routing.per_token).indices
        elif routing.scoring != "softmax":
            correction = 0.1 * self.fp32(routing.experts) - 1  # Below what a masked lane may hold.
        results = []
        for kernels in (self.cuda, self.reference):
            picks, weights = kernels.route(logits, routing, correction, chosen)
            results.append(torch.zeros_like(logits).scatter_add_(1, picks, weights))
        assert_close(*results, torch.float32)

    def mix_experts(self, tokens, choices, first, count, total, width=72):
        """The stack has `count` experts of `total`, from `first` on."""
        ups, downs = self.stack(count, 80, width), self.stack(count, width, 40)
        biases = self.fp32(count, 80), self.fp32(count, width)
        ours, theirs = (
            HeldExperts(up, down, "swiglu", biases, first, total)
            for up, down in zip(ups, downs, strict=True)
        )
        x, addend = self.random(tokens, width), self.random(tokens, width)
        routes = (
            self.fp32(tokens, total).topk(choices).indices,
            self.random(tokens, choices).float(),
        )
        expected = self.reference.mix_experts(x.float(), theirs, *routes, addend.float())
        assert_close(self.cuda.mix_experts(x, ours, *routes, addend), expected, self.dtype)

    def normed_attention(self, batches, heads, kv_heads, dim, rope_dim, keys_as_values=False):
        shape = AttentionShape(heads, kv_heads, dim, dim**-0.5, PAGE, self.dtype)
        owners = self.cuda.normed_attention(shape), self.reference.normed_attention(shape)
        value = self.norm(dim, 1.0) if keys_as_values else None
        norms = HeadNorms(self.norm(dim, 0.1), self.norm(dim, 3.0), value, keys_as_values)
        for batch in batches:
            tokens = len(batch.tokens)
            qkv = self.random(tokens, heads + (1 if keys_as_values else 2) * kv_heads, dim).mul_(2)
            for owner in owners:
                owner.prepare(batch)
            inputs = (
                qkv,
                self._rotation(tokens, rope_dim),
                self._cache(batch, kv_heads, 2, PAGE, dim),
            )
            self.check("attend", *inputs, batch, None, UNSCALED, norms, owners=owners)

    def mla(self, batches, heads, rotary=True, fp8_scale=None, room=None):
        """Returns, for each batch, how many of its tokens were expanded, within `room` numbers."""
        cache_dtype = E4M3 if fp8_scale else self.dtype
        shape = LatentShape(heads, 512, 64, True, 192**-0.5, PAGE, cache_dtype, 2**14)
        ours, theirs = (kernels.mla(shape, 128, 128) for kernels in (self.cuda, self.reference))
        ours._expanded._scratch = ours._expanded._scratch[:room]
        absorb, values = self.stack(heads, 512, 128), self.stack(heads, 128, 512)
        weights = LatentWeights(self.norm(512, 0.5), absorb[0], values[0])
        wide_weights = replace(weights, absorb=absorb[1], values=values[1])
        expanded = []
        for batch in batches:
            tokens = len(batch.tokens)
            queries = self.random(tokens, heads, 192).mul_(0.5).split([128, 64], -1)
            inputs = [*queries, *self.random(tokens, 576).split([512, 64], -1)]
            rotation = self._rotation(tokens, 64) if rotary else None
            cache = self._cache(batch, 1, PAGE, 576)
            cache = cache.to(E4M3) if fp8_scale else cache
            wide_cache = cache.clone() if fp8_scale else cache.to(torch.float32, copy=True)
            rest = batch, fp8_scale or 1.0
            ours.prepare(batch)
            theirs.prepare(batch)
            wide = [one.float() for one in inputs]
            expected = theirs.attend(*wide, rotation, wide_cache, *rest, wide_weights)
            assert expected.isfinite().all()
            assert_close(
                ours.attend(*inputs, rotation, cache, *rest, weights), expected, self.dtype
            )
            if not fp8_scale:
                assert_close(cache, wide_cache, self.dtype)
            expanded.append(tokens - ours._absorbed_tokens)
        return expanded

    def mla_with_a_nan(self, batch, token):
        """Returns which tokens' results have NaN, when one token's latent has."""
        shape = LatentShape(1, 512, 64, True, 192**-0.5, PAGE, self.dtype, 2**14)
        kernel, tokens = self.cuda.mla(shape, 128, 128), len(batch.tokens)
        stacks = self.stack(1, 512, 128)[0], self.stack(1, 128, 512)[0]
        inputs = [self.random(tokens, *size) for size in ((1, 128), (1, 64), (512,), (64,))]
        inputs[2][token, 5] = torch.nan
        kernel.prepare(batch)
        cache, weights = (
            self._cache(batch, 1, PAGE, 576),
            LatentWeights(self.norm(512, 1.0), *stacks),
        )
        return kernel.attend(*inputs, None, cache, batch, 1.0, weights).isnan().any(1).tolist()

    def sample(self, logits, params):
        before = logits.clone()
        tokens = self.cuda.sample(logits, params)
        assert tokens.tolist() == self.reference.sample(logits, params).tolist()
        assert torch.equal(logits, before)
        return tokens
