"""Multi-head latent attention (MLA), absorbed: only the latent and one rotary key are cached."""

from dataclasses import dataclass

from torch import Tensor

from baton.cache.layout import FULL, Field
from baton.kernels.interface import LatentShape
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder

_EPS = 1e-6  # The published models use this for the inner norms, whatever their config says.


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentSizes:
    hidden: int
    heads: int
    query_rank: int | None
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


class LatentAttention:
    def __init__(
        self,
        build: Builder,
        sizes: LatentSizes,
        scale_factor: float = 1.0,
        interleaved: bool = True,
        bias: bool = False,
    ) -> None:
        self.kernels, self.sizes = build.kernels, sizes
        heads = build.heads(sizes.heads)  # Every rank computes and caches the whole latent.
        self.heads = heads.size
        hidden, rank, nope = sizes.hidden, sizes.rank, sizes.nope_dim
        key_dim, entry = nope + sizes.rope_dim, rank + sizes.rope_dim

        self.query: list[Linear | RMSNorm]
        if sizes.query_rank is None:
            self.query = [Linear(build, {"q_proj": heads * key_dim}, hidden)]
        else:
            self.query = [
                Linear(build, {"q_a_proj": sizes.query_rank}, hidden, bias),
                RMSNorm(build / "q_a_layernorm", sizes.query_rank, _EPS),
                Linear(build, {"q_b_proj": heads * key_dim}, sizes.query_rank),
            ]
        self.compress = Linear(build, {"kv_a_proj_with_mqa": entry}, hidden, bias)
        self.latent_norm = RMSNorm(build / "kv_a_layernorm", rank, _EPS)

        # kv_b_proj would expand the latent to each head's key and value. Its key half is applied
        # to the query instead, and its value half to the attention's result.
        expand = build.weight("kv_b_proj.weight", heads * (nope + sizes.value_dim), rank)
        expand = expand.view(self.heads, -1, rank)
        numbers = range(self.heads)
        self.absorb = build.stack(numbers, lambda head: expand[head, :nope].T.contiguous())
        self.values = build.stack(numbers, lambda head: expand[head, nope:])
        self.out = Linear(build, {"o_proj": hidden}, heads * sizes.value_dim, bias)

        page_size, dtype = build.page_size, build.kv_dtype
        scale = scale_factor * key_dim**-0.5
        self.kernel = build.latent_attention(
            LatentShape(
                self.heads, rank, sizes.rope_dim, interleaved, scale, page_size, dtype,
                build.max_model_len,
            )
        )  # fmt: skip
        # The latent is both key and value, so it takes the scale with the wider range.
        self.cache_scale = max(build.kv_scales(sizes.heads))
        self.cache = build.layout.declare(Field("latent", FULL, 1, (page_size, entry), dtype))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        sizes = self.sizes
        tokens = x.shape[0]
        query = x
        for layer in self.query:
            query = layer(query)
        query = query.view(tokens, self.heads, -1)
        query, query_rope = query.split_with_sizes((sizes.nope_dim, sizes.rope_dim), -1)
        latent, key_rope = self.compress(x).split_with_sizes((sizes.rank, sizes.rope_dim), -1)
        mixed = self.kernel.attend(  # [tokens, heads, rank]
            self.kernels.head_linear(query, self.absorb),
            query_rope,
            self.latent_norm(latent),
            key_rope,
            context.rotation,
            context.cache[self.cache],
            context.batch,
            self.cache_scale,
        )
        return self.out(self.kernels.head_linear(mixed, self.values).reshape(tokens, -1))
