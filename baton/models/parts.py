"""The pieces that several families spell the same way in their configs and checkpoints."""

from collections.abc import Callable

from baton.layers.basic import Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.decoder import Block, Decoder, Rope
from baton.layers.latent_attention import LatentSizes
from baton.layers.moe import Routing
from baton.models.config import Config

MakeMixer = Callable[[Builder, int], Mixer]
"""Makes a mixer from its layer's builder and number."""


def transformer(
    build: Builder, config: Config, attention: MakeMixer, mlp: MakeMixer, rope: Rope | None
) -> Decoder:
    """Llama's skeleton: each layer is a normed attention, then a normed MLP."""
    config.choice("hidden_act", "silu", "swish")
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    blocks: list[Block] = []
    for index in range(config.size("num_hidden_layers")):
        layer = build / "model.layers" / index
        blocks += [
            (RMSNorm(layer / "input_layernorm", hidden, eps), attention(layer, index)),
            (RMSNorm(layer / "post_attention_layernorm", hidden, eps), mlp(layer, index)),
        ]
    norm = RMSNorm(build / "model.norm", hidden, eps)
    vocab_size, tied = config.size("vocab_size"), config.flag("tie_word_embeddings")
    return Decoder(build, "model.embed_tokens", vocab_size, blocks, norm, rope, tied)


def attention_heads(config: Config) -> tuple[int, int, int]:
    """Query heads, key heads, and their size."""
    heads = config.size("num_attention_heads")
    head_dim = config.size(
        config.spelling("head_dim", "attention_head_dim"), config.size("hidden_size") // heads
    )
    return heads, config.divisor("num_key_value_heads", heads, default=heads), head_dim


def latent_sizes(config: Config) -> LatentSizes:
    return LatentSizes(
        hidden=config.size("hidden_size"),
        heads=config.size("num_attention_heads"),
        query_rank=config.optional_size("q_lora_rank"),
        rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=config.size("qk_rope_head_dim"),
        value_dim=config.size("v_head_dim"),
    )


def routing(config: Config) -> Routing:
    experts = config.size("n_routed_experts")
    groups = config.divisor("n_group", experts, default=1)
    kept_groups, per_token = config.size("topk_group", groups), config.size("num_experts_per_tok")
    if per_token > min(kept_groups, groups) * experts // groups:
        raise config.error("num_experts_per_tok", "a token can't reach that many experts")
    return Routing(
        experts=experts,
        per_token=per_token,
        groups=groups,
        kept_groups=kept_groups,
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
    )
