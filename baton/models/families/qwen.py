"""Qwen2 and Qwen3: Llama with biases on q, k and v, or with a norm on each head's q and k."""

from dataclasses import replace

from baton.layers.attention import Attention, EachHeadNorm
from baton.layers.basic import MLP, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.moe import Experts, GatedMLP, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings


def qwen2(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    windows = _windows(config)
    sizes = replace(parts.attention_config(config), bias=True, out_bias=False)

    def attention(layer: Builder, index: int) -> Mixer:
        return Attention(layer / "self_attn", replace(sizes, window=windows[index]))

    return _qwen(build, config, max_model_len, attention, parts.dense_mlp(config))


def qwen3(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config = config.with_defaults(head_dim=128)
    attention = _normed_attention(config, _windows(config))
    return _qwen(build, config, max_model_len, attention, parts.dense_mlp(config))


def qwen3_moe(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    # In this family transformers gives a window to every layer or to none.
    window = config.size("sliding_window") if config.flag("use_sliding_window") else None
    attention = _normed_attention(config, [window] * config.size("num_hidden_layers"))
    return _qwen(build, config, max_model_len, attention, sparse_mlp(config, shared=False))


def sparse_mlp(config: ModelConfig, shared: bool) -> parts.MakeMixer:
    """Experts, in all but the layers that the config keeps dense."""
    hidden = config.size("hidden_size")
    count = config.size(config.spelling("num_experts", "num_local_experts"), least=0)
    dense, step = config.items("mlp_only_layers", []), config.size("decoder_sparse_step", 1)

    def mlp(layer: Builder, index: int) -> Mixer:
        build = layer / "mlp"
        if count == 0 or index in dense or (index + 1) % step:
            return MLP(build, hidden, config.size("intermediate_size"))
        routing = parts.plain_routing(config, "softmax", config.flag("norm_topk_prob"))
        width = config.size("moe_intermediate_size")
        return MoE(
            MoEGate(build / "gate", hidden, routing),
            Experts.numbered(build / "experts", count, hidden, width),
            GatedMLP(build, hidden, config.size("shared_expert_intermediate_size"))
            if shared
            else None,
        )

    return mlp


def _windows(config: ModelConfig) -> list[int | None]:
    """Published configs give a `sliding_window` that they don't use."""
    used, first = config.flag("use_sliding_window"), config.size("max_window_layers", 28, least=0)
    if not used and "sliding_attention" in config.items("layer_types", []):
        raise config.error("layer_types", "use_sliding_window isn't true")
    return parts.windows(config, lambda index: used and index >= first)


def _normed_attention(config: ModelConfig, windows: list[int | None]) -> parts.MakeMixer:
    sizes, eps = parts.attention_config(config), config.number("rms_norm_eps")

    def attention(layer: Builder, index: int) -> Mixer:
        build = layer / "self_attn"
        norms = (RMSNorm(build / name, sizes.head_dim, eps) for name in ("q_norm", "k_norm"))
        return Attention(build, replace(sizes, window=windows[index]), EachHeadNorm(*norms))

    return attention


def _qwen(
    build: Builder,
    config: ModelConfig,
    max_model_len: int,
    attention: parts.MakeMixer,
    mlp: parts.MakeMixer,
) -> CausalLM:
    config.choice("dual_chunk_attention_config", None)
    rope = RopeSettings(config).rope(parts.head_dim(config), max_model_len)
    return parts.transformer(build, config, attention, mlp, rope)
