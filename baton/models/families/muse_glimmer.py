"""Muse Glimmer: gated attention, with RoPE through a window or without it over everything."""

from dataclasses import replace

from baton.layers.attention import Attention, EachHeadNorm
from baton.layers.basic import MLP, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, Stack
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings

_DEFAULTS = dict(
    head_dim=128,
    post_norm_eps=1e-8,
    qk_scale_factor=3.87,
    output_multiplier=26**-0.5,
    final_logit_softcapping=20,
)


def muse_glimmer(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config = config.with_defaults(**_DEFAULTS)
    config.choice("hidden_activation", "silu", "swish")
    config.choice("attention_bias", False)
    hidden, count = config.size("hidden_size"), config.size("num_hidden_layers")
    eps, post_eps = config.number("rms_norm_eps"), config.number("post_norm_eps")
    sizes = parts.attention_config(config)
    scale = config.number("qk_scale_factor") * sizes.head_dim**-0.5
    sizes = replace(sizes, scale=scale, gate="gate_proj")

    local = [(count - 1 - index) % 4 > 0 for index in range(count)]  # Unless the config says.
    windows = parts.windows(config, local.__getitem__)
    rope = RopeSettings(config)
    thetas = config.numbers("layer_rope_theta", count, [rope.theta * turns for turns in local])
    if not {0, rope.theta} >= set(thetas):
        raise config.error("layer_rope_theta", "each must be rope_theta, or 0 for no RoPE")

    def block(layer: Builder, before: str, mixer: Mixer, after: str) -> Block:
        norm = RMSNorm(layer / f"{before}_layernorm", hidden, eps, "1 + w")
        return Block(norm, mixer, RMSNorm(layer / f"{after}_layernorm", hidden, post_eps, "1 + w"))

    embedding = parts.embedding(build, config, "model.embed_tokens")
    embedding.norm = RMSNorm(build, hidden, eps, "1")
    embedding.softcap = config.positive("final_logit_softcapping")
    head_norm = RMSNorm(build, sizes.head_dim, eps, "1")
    blocks = []
    for index in range(count):
        layer = build / "model.layers" / index
        own = replace(sizes, window=windows[index], rope=thetas[index] > 0)
        attention = Attention(layer / "self_attn", own, EachHeadNorm(head_norm, head_norm))
        mlp = MLP(layer / "mlp", hidden, config.size("intermediate_size"))
        blocks.append(block(layer, "input", attention, "post_attention"))
        blocks.append(block(layer, "pre_feedforward", mlp, "post_feedforward"))
    norm = RMSNorm(build / "model.norm", hidden, eps)
    norm.weight *= config.number("output_multiplier")
    stack = Stack(build, blocks, norm)
    return CausalLM(build, embedding, stack, rope.rope(sizes.head_dim, max_model_len))
