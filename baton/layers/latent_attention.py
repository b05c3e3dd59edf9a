"""Multi-head latent attention (MLA): only the latent and one rotary key are cached."""

from dataclasses import dataclass

from torch import Tensor

from baton.cache.layout import FULL, Field
from baton.kernels.fused import LatentWeights
from baton.kernels.interface import LatentShape
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder
from baton.parallel import Size, held


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentSizes:
    hidden: int
    heads: int
    query_rank: int | None
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    eps: float = 1e-6
    """Of the inner norms. DeepSeek's have this one, whatever its config says."""


class LatentProjections:
    """All of MLA but the attention itself. Every rank computes the whole latent."""

    def __init__(self, build: Builder, sizes: LatentSizes, bias: bool) -> None:
        self.sizes = sizes
        heads = build.heads(sizes.heads)
        self.heads = heads.size
        hidden, rank, nope = sizes.hidden, sizes.rank, sizes.nope_dim
        width = heads * (nope + sizes.rope_dim)

        self._query_norm: RMSNorm | None = None
        self._query: Linear | None = None
        biased: dict[str, Size] = {"kv_a_proj_with_mqa": rank + sizes.rope_dim}
        if sizes.query_rank is None:
            outputs = {"q_proj": width, **biased}
        else:
            outputs = biased = {"q_a_proj": sizes.query_rank, **biased}
            self._query_norm = RMSNorm(build / "q_a_layernorm", sizes.query_rank, sizes.eps)
            self._query = Linear(build, {"q_b_proj": width}, sizes.query_rank)
        self._project = Linear(build, outputs, hidden, bias and biased.keys())
        self._widths = held(sizes.query_rank or width), rank, sizes.rope_dim
        self.norm = RMSNorm(build / "kv_a_layernorm", rank, sizes.eps)

        # kv_b_proj would expand the latent to each head's key and value. Its key half may be
        # applied to the query instead, and its value half to the attention's result.
        expand = build.weight("kv_b_proj.weight", heads * (nope + sizes.value_dim), rank)
        expand = expand.view(self.heads, -1, rank)
        numbers = range(self.heads)
        self.weights = LatentWeights(
            self.norm.arguments,
            build.stack(numbers, lambda head: expand[head, :nope].T.contiguous()),
            build.stack(numbers, lambda head: expand[head, nope:]),
        )
        self.out = Linear(build, {"o_proj": hidden}, heads * sizes.value_dim, bias)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `query` takes, the latent before its norm, and the rotary key."""
        query_latent, latent, key_rope = self._project(x).split_with_sizes(self._widths, -1)
        if self._query_norm:
            query_latent = self._query_norm(query_latent)
        return query_latent, latent, key_rope

    def query(self, query_latent: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, heads, nope_dim], and the rotary part."""
        query = self._query(query_latent) if self._query else query_latent
        parts = self.sizes.nope_dim, self.sizes.rope_dim
        query, rotary = query.unflatten(1, (self.heads, -1)).split_with_sizes(parts, -1)
        return query, rotary


class LatentAttention:
    def __init__(
        self,
        build: Builder,
        sizes: LatentSizes,
        scale_factor: float = 1.0,
        interleaved: bool = True,
        bias: bool = False,
    ) -> None:
        self.project = LatentProjections(build, sizes, bias)
        page_size, dtype = build.page_size, build.kv_dtype
        scale = scale_factor * (sizes.nope_dim + sizes.rope_dim) ** -0.5
        latent_shape = LatentShape(
            self.project.heads, sizes.rank, sizes.rope_dim, interleaved, scale, page_size, dtype,
            build.max_model_len,
        )  # fmt: skip
        self.kernel = build.mla(latent_shape, sizes.nope_dim, sizes.value_dim)
        # The latent is both key and value, so it takes the scale with the wider range.
        self.cache_scale = max(build.kv_scales(sizes.heads))
        shape = page_size, sizes.rank + sizes.rope_dim
        self.cache = build.layout.declare(Field("latent", FULL, 1, shape, dtype))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        query_latent, latent, key_rope = self.project(x)
        query, query_rope = self.project.query(query_latent)
        return self.project.out(context.by_rows(self._attend, query, query_rope, latent, key_rope))

    def _attend(
        self,
        context: ForwardContext,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
    ) -> Tensor:
        return self.kernel.attend(
            query,
            query_rope,
            latent,
            key_rope,
            context.rotation,
            context.cache[self.cache],
            context.batch,
            self.cache_scale,
            self.project.weights,
        )
