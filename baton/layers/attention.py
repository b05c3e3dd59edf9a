"""Grouped-query attention over paged keys and values."""

from torch import Tensor

from baton.cache.layout import FULL, Field
from baton.kernels.interface import AttentionShape
from baton.layers.basic import ForwardContext, Linear, RMSNorm
from baton.layers.builder import Builder


class Attention:
    def __init__(
        self,
        build: Builder,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool,
        scale: float | None,
        norm_eps: float | None,
    ) -> None:
        """With `norm_eps`, each head's query and key are normed before they are rotated."""
        self.head_dim = head_dim
        own, own_kv = build.heads(heads), build.heads(kv_heads, shared=True)
        query, key = own * head_dim, own_kv * head_dim
        heads, kv_heads = own.size, own_kv.size
        self.qkv = Linear(build, {"q_proj": query, "k_proj": key, "v_proj": key}, hidden, bias)
        self.out = Linear(build, {"o_proj": hidden}, query, bias)
        self.norms = []
        if norm_eps is not None:
            self.norms = [
                (slice(heads), RMSNorm(build / "q_norm", head_dim, norm_eps)),
                (slice(heads, heads + kv_heads), RMSNorm(build / "k_norm", head_dim, norm_eps)),
            ]
        scale = head_dim**-0.5 if scale is None else scale
        self.kernel = build.attention(
            AttentionShape(heads, kv_heads, head_dim, scale, build.page_size, build.kv_dtype)
        )
        self.cache = build.layout.declare(
            Field("keys_values", FULL, own_kv, (2, build.page_size, head_dim), build.kv_dtype)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.head_dim)  # [tokens, heads + 2 kv_heads, dim]
        for heads, norm in self.norms:
            qkv[:, heads] = norm(qkv[:, heads])
        cache = context.cache[self.cache]
        return self.out(self.kernel.attend(qkv, context.rotation, cache, context.batch))
