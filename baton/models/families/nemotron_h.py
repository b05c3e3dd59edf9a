"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention, an MLP or experts."""

from collections.abc import Callable, Sequence

from baton.layers.basic import MLP, RELU2, Linear, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, MtpLayer, Stack
from baton.layers.mamba import Mamba2, MambaConfig
from baton.layers.moe import Experts, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts
from baton.parallel import Shard


def _mamba(build: Builder, config: ModelConfig) -> Mixer:
    config.choice("mamba_hidden_act", "silu", "swish")
    heads = config.size("mamba_num_heads")
    mamba = MambaConfig(
        hidden=config.size("hidden_size"),
        heads=heads,
        head_dim=config.size("mamba_head_dim"),
        state_dim=config.size("ssm_state_size"),
        groups=config.divisor(config.spelling("mamba_n_groups", "n_groups"), heads),
        taps=config.size(config.spelling("mamba_d_conv", "conv_kernel"), 4, least=2),
        eps=config.number("layer_norm_epsilon", 1e-5),
        dt_limits=parts.dt_limits(config),
        conv_bias=config.flag(config.spelling("mamba_conv_bias", "use_conv_bias"), True),
        bias=config.flag("use_bias"),
    )
    return Mamba2(build, mamba)


def _attention(build: Builder, config: ModelConfig) -> Mixer:
    config.choice("sliding_window", None)
    return parts.attention(build, config)


def _mlp(build: Builder, config: ModelConfig, width: str = "intermediate_size") -> Mixer:
    config.choice("mlp_hidden_act", "relu2")
    hidden = config.size("hidden_size")
    return MLP(build, hidden, config.size(width), RELU2, config.flag("mlp_bias"))


def _moe(build: Builder, config: ModelConfig) -> Mixer:
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    routing = parts.routing(config, "sigmoid")
    latent = None
    if narrow := config.optional_size("moe_latent_size"):
        bias = config.flag("mlp_bias")
        latent = (
            Linear(build, {"fc1_latent_proj": narrow}, hidden, bias),
            Linear(build, {"fc2_latent_proj": hidden}, Shard.of(narrow), bias),
        )
    return MoE(
        MoEGate(build / "gate", hidden, routing),
        Experts.numbered(build / "experts", routing.experts, narrow or hidden, width, RELU2),
        _mlp(build / "shared_experts", config, "moe_shared_expert_intermediate_size"),
        latent,
    )


_MIXERS = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["*", "attention", "full_attention"], _attention),
    **dict.fromkeys(["-", "mlp"], _mlp),
    **dict.fromkeys(["E", "moe"], _moe),
}


def _stack(
    build: Builder,
    config: ModelConfig,
    mixers: Sequence[Callable[[Builder, ModelConfig], Mixer]],
    last_norm: Builder,
) -> Stack:
    hidden = config.size("hidden_size")
    eps = config.number("layer_norm_epsilon", 1e-5)
    blocks = [
        Block(RMSNorm(build / index / "norm", hidden, eps), make(build / index / "mixer", config))
        for index, make in enumerate(mixers)
    ]
    return Stack(build, blocks, RMSNorm(last_norm, hidden, eps))


def _mtp_layer(layers: Builder, config: ModelConfig) -> MtpLayer:
    key = config.spelling("mtp_layers_block_type", "mtp_hybrid_override_pattern")
    stateless = {word: make for word, make in _MIXERS.items() if make is not _mamba}
    mixers = config.each(key, stateless) if key in config else [_attention, _moe]
    stack = _stack(layers, config, mixers, layers / (len(mixers) - 1) / "final_layernorm")
    eps = config.number("layer_norm_epsilon", 1e-5)
    return parts.mtp_layer(layers / 0, config.size("hidden_size"), eps, stack)


def nemotron_h(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    key = config.spelling("layers_block_type", "layer_types", "hybrid_override_pattern")
    embedding = parts.embedding(build, config, "backbone.embeddings")
    mixers = config.each(key, _MIXERS)
    stack = _stack(build / "backbone.layers", config, mixers, build / "backbone.norm_f")
    wanted = parts.wants_mtp(build, config)
    mtp = _mtp_layer(build / "mtp.layers", config) if wanted else None
    # The config has a rope_theta, but this attention takes its order from the Mamba layers.
    return CausalLM(build, embedding, stack, None, mtp)
