"""Granite 4: Mamba2 or attention in each layer, then a shared MLP, with or without experts."""

from baton.layers.basic import MLP, Mixer, MlpFormat
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.mamba import Mamba2, MambaConfig
from baton.layers.moe import Experts, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings

_FUSED = MlpFormat("swiglu", ("input_linear",), "output_linear")


def _mamba(layer: Builder, config: ModelConfig) -> Mixer:
    hidden = config.size("hidden_size")
    width = config.size("mamba_expand", 2) * hidden
    heads = config.divisor("mamba_n_heads", width)
    config.choice("mamba_d_head", "auto", width // heads)
    mamba = MambaConfig(
        hidden=hidden,
        heads=heads,
        head_dim=width // heads,
        state_dim=config.size("mamba_d_state"),
        groups=config.divisor("mamba_n_groups", heads, default=1),
        taps=config.size("mamba_d_conv", 4, least=2),
        eps=config.number("rms_norm_eps"),
        dt_limits=parts.dt_limits(config),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias"),
    )
    return Mamba2(layer / "mamba", mamba)


def _attention(layer: Builder, config: ModelConfig) -> Mixer:
    return parts.attention(layer / "self_attn", config, config.number("attention_multiplier", 1))


def _mlp(layer: Builder, config: ModelConfig) -> Mixer:
    hidden, count = config.size("hidden_size"), config.size("num_local_experts", least=0)
    shared = MLP(layer / "shared_mlp", hidden, config.size("shared_intermediate_size"), _FUSED)
    if count == 0:
        return shared
    routing = parts.plain_routing(config, "softmax", normalize=True)
    layer /= "block_sparse_moe"
    experts = Experts.stacked(layer, count, hidden, config.size("intermediate_size"), _FUSED)
    return MoE(MoEGate(layer / "router.layer", hidden, routing), experts, shared)


_MIXERS = {
    **dict.fromkeys(["mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["attention", "full_attention"], _attention),
}


def granite(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("normalization_function", "rmsnorm")
    mixers = parts.layer_types(config, config.spelling("layer_types", "layers_block_type"), _MIXERS)
    rope = None
    if config.choice("position_embedding_type", "nope", "rope") == "rope":
        rope = RopeSettings(config).rope(parts.head_dim(config), max_model_len)
    multipliers = parts.Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        residual=config.positive("residual_multiplier", 1),
        logits=1 / config.positive("logits_scaling", 1),
    )

    def attention(layer: Builder, index: int) -> Mixer:
        return mixers[index](layer, config)

    def mlp(layer: Builder, index: int) -> Mixer:
        return _mlp(layer, config)

    return parts.transformer(build, config, attention, mlp, rope, multipliers)
