"""Qwen3's dense models: Llama with a norm on each head's query and key."""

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
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")

    def attention(layer: Builder, index: int) -> Mixer:
        return parts.attention(layer / "self_attn", config, norm_eps=config.number("rms_norm_eps"))

    def mlp(layer: Builder, index: int) -> Mixer:
        return MLP(layer / "mlp", hidden, width)

    rope = RopeSettings(config).rope(parts.head_dim(config), max_model_len)
    return parts.transformer(build, config, attention, mlp, rope)
