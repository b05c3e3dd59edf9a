"""Kimi-Linear: KDA in most layers, latent attention without RoPE in the rest, and experts."""

from baton.layers.basic import MLP, W1_W3_W2, Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.delta_attention import DeltaAttention
from baton.layers.latent_attention import LatentAttention
from baton.model_config import ModelConfig
from baton.models import parts


def _recurrent_layers(config: ModelConfig) -> list[bool]:
    if "layer_types" in config:
        meanings = {"linear_attention": True, "full_attention": False}
        return parts.layer_types(config, "layer_types", meanings)
    linear = config.section("linear_attn_config")
    kda, full = linear.items("kda_layers"), linear.items("full_attn_layers")
    numbers = range(1, config.size("num_hidden_layers") + 1)  # These lists count from 1.
    if any((kda + full).count(number) != 1 for number in numbers):
        raise linear.error("kda_layers", "with full_attn_layers it must name each layer once")
    return [number in kda for number in numbers]


def kimi_linear(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("mla_use_nope", True)
    config.choice("moe_router_activation_func", "sigmoid")
    config.choice("use_grouped_topk", True)
    sizes = parts.latent_sizes(config)
    linear = config.section("linear_attn_config")
    recurrent, dense = _recurrent_layers(config), parts.dense_layers(config, default=1)

    def size(published: str, saved: str) -> int:
        return linear.size(published) if published in linear else config.size(saved)

    def attention(layer: Builder, index: int) -> Mixer:
        if not recurrent[index]:
            return LatentAttention(layer / "self_attn", sizes, bias=config.flag("attention_bias"))
        return DeltaAttention(
            layer / "self_attn",
            sizes.hidden,
            heads=size("num_heads", "linear_num_heads"),
            dim=size("head_dim", "linear_head_dim"),
            taps=size("short_conv_kernel_size", "linear_conv_kernel_dim"),
            eps=config.number("rms_norm_eps"),
        )

    def mlp(layer: Builder, index: int) -> Mixer:
        if dense[index]:
            return MLP(layer / "mlp", sizes.hidden, config.size("intermediate_size"))
        routing = parts.routing(config, "sigmoid")
        return parts.mixture(layer / "block_sparse_moe", config, routing, W1_W3_W2)

    return parts.transformer(build, config, attention, mlp, rope=None)
