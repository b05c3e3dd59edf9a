"""Llama, and models in its format such as SmolLM2: grouped-query attention and SwiGLU."""

from baton.layers.basic import Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings


def llama(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("sliding_window", None)

    def attention(layer: Builder, index: int) -> Mixer:
        return parts.attention(layer / "self_attn", config)

    mlp = parts.dense_mlp(config, config.flag("mlp_bias"))
    rope = RopeSettings(config).rope(parts.head_dim(config), max_model_len)
    return parts.transformer(build, config, attention, mlp, rope)
