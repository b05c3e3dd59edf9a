"""DeepSeek sparse attention: MLA over only the tokens that an indexer chooses."""

import torch
from torch import Tensor

from baton.kernels.sparse import KeyChoice
from baton.layers.basic import ForwardContext
from baton.layers.builder import Builder
from baton.layers.indexer import Indexer
from baton.layers.keys import KeyCache, PartialRope, open_group_choice
from baton.layers.latent_attention import LatentProjections, LatentSizes


class IndexedAttention:
    """Consecutive layers with one indexer share the choice that it makes for the first."""

    def __init__(
        self,
        build: Builder,
        sizes: LatentSizes,
        indexer: Indexer,
        rope: PartialRope | None,
        scale_factor: float = 1.0,
        bias: bool = False,
    ) -> None:
        self.kernels, self.sizes, self.indexer, self.rope = build.kernels, sizes, indexer, rope
        self.project = LatentProjections(build, sizes, bias)
        self.scale = scale_factor * (sizes.nope_dim + sizes.rope_dim) ** -0.5
        cache_scale = max(build.kv_scales(sizes.heads))
        width = sizes.rank + sizes.rope_dim
        self.cache = KeyCache(build, "latent", width, build.kv_dtype, scale=cache_scale)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.by_rows(self._attend, x)

    def _attend(self, context: ForwardContext, x: Tensor) -> Tensor:
        weights = self.project.weights
        query_latent, latent, key_rope = self.project(x)
        query, query_rope = self.project.query(query_latent)
        query, latent = self.kernels.head_linear(query, weights.absorb), self.project.norm(latent)
        if self.rope:
            query = self.rope(torch.cat([query, query_rope], dim=-1), context)
            latent = self.rope(torch.cat([latent, key_rope], dim=-1), context)
        keys = self.cache.write(latent, context)
        latest: dict[Indexer, list[KeyChoice]] = context.once("latest choice", dict)
        if self.indexer not in latest:
            latest.clear()  # A chunk's choice takes tens of megabytes.
            latest[self.indexer] = self._choose(x, query_latent, context)
        selections = [(keys, choice) for choice in latest[self.indexer]]
        mixed = self.kernels.attend_keys(query, selections, self.scale, self.sizes.rank)
        return self.project.out(self.kernels.head_linear(mixed, weights.values).flatten(1))

    def _choose(self, x: Tensor, query_latent: Tensor, context: ForwardContext) -> list[KeyChoice]:
        """A pooled key chooses all of its group. The unfinished group is always seen."""
        choice = self.indexer(x, query_latent, context)
        if (every := self.indexer.sizes.every) == 1:
            return [choice]
        offsets = torch.arange(every, dtype=torch.int32, device=x.device)
        tokens = (choice.numbers[..., None] * every + offsets).flatten(1)
        return [KeyChoice(tokens, choice.counts * every), open_group_choice(every, context)]
