"""Multi-head latent attention (MLA), absorbed: only the latent and one rotary key are cached."""

from dataclasses import dataclass

from torch import Tensor

from baton.cache.layout import FULL, Field
from baton.kernels.interface import LatentShape
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder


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
        self.kernels, self.sizes = build.kernels, sizes
        heads = build.heads(sizes.heads)
        self.heads = heads.size
        hidden, rank, nope = sizes.hidden, sizes.rank, sizes.nope_dim
        width = heads * (nope + sizes.rope_dim)

        self._narrowing: list[Linear | RMSNorm] = []
        if sizes.query_rank is None:
            self._query = Linear(build, {"q_proj": width}, hidden)
        else:
            self._narrowing = [
                Linear(build, {"q_a_proj": sizes.query_rank}, hidden, bias),
                RMSNorm(build / "q_a_layernorm", sizes.query_rank, sizes.eps),
            ]
            self._query = Linear(build, {"q_b_proj": width}, sizes.query_rank)
        self._compress = Linear(build, {"kv_a_proj_with_mqa": rank + sizes.rope_dim}, hidden, bias)
        self._latent_norm = RMSNorm(build / "kv_a_layernorm", rank, sizes.eps)

        # kv_b_proj would expand the latent to each head's key and value. Its key half is applied
        # to the query instead, and its value half to the attention's result.
        expand = build.weight("kv_b_proj.weight", heads * (nope + sizes.value_dim), rank)
        expand = expand.view(self.heads, -1, rank)
        numbers = range(self.heads)
        self._absorb = build.stack(numbers, lambda head: expand[head, :nope].T.contiguous())
        self._values = build.stack(numbers, lambda head: expand[head, nope:])
        self._out = Linear(build, {"o_proj": hidden}, heads * sizes.value_dim, bias)

    def query_latent(self, x: Tensor) -> Tensor:
        for layer in self._narrowing:
            x = layer(x)
        return x

    def query(self, query_latent: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, heads, rank], and the rotary part."""
        query = self._query(query_latent).view(query_latent.shape[0], self.heads, -1)
        query, rotary = query.split_with_sizes((self.sizes.nope_dim, self.sizes.rope_dim), -1)
        return self.kernels.head_linear(query, self._absorb), rotary

    def latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, rank], and the rotary key."""
        parts = self.sizes.rank, self.sizes.rope_dim
        latent, rotary = self._compress(x).split_with_sizes(parts, -1)
        return self._latent_norm(latent), rotary

    def output(self, mixed: Tensor) -> Tensor:
        """From [tokens, heads, rank]."""
        return self._out(self.kernels.head_linear(mixed, self._values).reshape(len(mixed), -1))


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
        self.kernel = build.latent_attention(
            LatentShape(
                self.project.heads, sizes.rank, sizes.rope_dim, interleaved, scale, page_size,
                dtype, build.max_model_len,
            )
        )  # fmt: skip
        # The latent is both key and value, so it takes the scale with the wider range.
        self.cache_scale = max(build.kv_scales(sizes.heads))
        shape = page_size, sizes.rank + sizes.rope_dim
        self.cache = build.layout.declare(Field("latent", FULL, 1, shape, dtype))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        mixed = self.kernel.attend(
            *self.project.query(self.project.query_latent(x)),
            *self.project.latent(x),
            context.rotation,
            context.cache[self.cache],
            context.batch,
            self.cache_scale,
        )
        return self.project.output(mixed)
