"""Grouped-query attention over paged keys and values."""

from torch import Tensor

from baton.cache.layout import Field
from baton.kernels.interface import AttentionShape
from baton.layers.basic import Linear, Step
from baton.layers.builder import Builder


class Attention:
    def __init__(
        self,
        build: Builder,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        bias: bool = False,
    ) -> None:
        self.head_dim = head_dim
        query, key = heads * head_dim, kv_heads * head_dim
        self.qkv = Linear(build, {"q_proj": query, "k_proj": key, "v_proj": key}, hidden, bias)
        self.out = Linear(build, {"o_proj": hidden}, query, bias)
        self.kernel = build.attention(
            AttentionShape(
                heads, kv_heads, head_dim, head_dim**-0.5, build.page_size, build.kv_dtype
            )
        )
        self.cache = build.layout.declare(
            Field("keys_values", "kv", kv_heads, (2, build.page_size, head_dim), build.kv_dtype)
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.head_dim)  # [tokens, heads + 2 kv_heads, dim]
        return self.out(self.kernel.attend(qkv, step.rotation, step.cache[self.cache], step.batch))
