"""Qwen3's dense models: Llama with a norm on each head's query and key."""

from baton.layers.attention import Attention
from baton.layers.basic import MLP, Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings


def qwen3(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("use_sliding_window", False)
    if "layer_types" in config:
        parts.layer_types(config, "layer_types", {"full_attention": None})
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    heads, kv_heads, head_dim = parts.attention_heads(config)

    def attention(layer: Builder, index: int) -> Mixer:
        bias = config.flag("attention_bias")
        return Attention(layer / "self_attn", hidden, heads, kv_heads, head_dim, bias, norm_eps=eps)

    def mlp(layer: Builder, index: int) -> Mixer:
        return MLP(layer / "mlp", hidden, config.size("intermediate_size"))

    rope = RopeSettings(config).rope(head_dim, max_model_len)
    return parts.transformer(build, config, attention, mlp, rope)
