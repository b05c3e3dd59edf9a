"""The pieces that several families spell the same way in their configs and checkpoints."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from baton.kernels.fused import Routing, Scoring
from baton.layers.attention import Attention, AttentionConfig
from baton.layers.basic import MLP, SWIGLU, Linear, Mixer, MlpFormat, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, EmbeddingAndHead, MtpLayer, Rope, Stack
from baton.layers.latent_attention import LatentSizes
from baton.layers.moe import Experts, MoE, MoEGate
from baton.model_config import ModelConfig, T

MakeMixer = Callable[[Builder, int], Mixer]
"""Makes a mixer from its layer's builder and number."""


@dataclass(frozen=True, slots=True)
class Multipliers:
    """What the embeddings, each block's result and the logits are multiplied by."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


def transformer(
    build: Builder,
    config: ModelConfig,
    make_attention: MakeMixer,
    make_mlp: MakeMixer,
    rope: Rope | None,
    multipliers: Multipliers | None = None,
    has_mtp: bool = False,
) -> CausalLM:
    """Llama's skeleton: each layer is a normed attention, then a normed MLP.

    In a family that `has_mtp`, the layer after the last is for multi-token prediction.
    """
    config.choice("hidden_act", "silu", "swish")
    hidden = config.size("hidden_size")
    scales = multipliers or Multipliers()
    # The stream is kept divided by the residual multiplier, which a norm notices only in its eps.
    eps = config.number("rms_norm_eps") / scales.residual**2
    embed = embedding(build, config, "model.embed_tokens", scales.embedding / scales.residual)
    layers = build / "model.layers"
    count = config.size("num_hidden_layers")

    def blocks(index: int) -> list[Block]:
        layer = layers / index
        return [
            Block(RMSNorm(layer / "input_layernorm", hidden, eps), make_attention(layer, index)),
            Block(RMSNorm(layer / "post_attention_layernorm", hidden, eps), make_mlp(layer, index)),
        ]

    main = [block for index in range(count) for block in blocks(index)]
    norm = RMSNorm(build / "model.norm", hidden, eps)
    norm.weight *= scales.logits
    mtp = None
    if has_mtp and wants_mtp(build, config):
        last_norm = RMSNorm(layers / count / "shared_head.norm", hidden, eps)
        mtp = mtp_layer(layers / count, hidden, eps, Stack(build, blocks(count), last_norm))
    return CausalLM(build, embed, Stack(build, main, norm), rope, mtp)


def mtp_layer(build: Builder, hidden: int, eps: float, stack: Stack) -> MtpLayer:
    """Under DeepSeek's names."""
    token_norm, hidden_norm = (RMSNorm(build / name, hidden, eps) for name in ("enorm", "hnorm"))
    return MtpLayer(token_norm, hidden_norm, Linear(build, {"eh_proj": hidden}, 2 * hidden), stack)


def wants_mtp(build: Builder, config: ModelConfig) -> bool:
    key = config.spelling("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    return build.with_mtp and config.size(key, 0, least=0) > 0


def embedding(
    build: Builder, config: ModelConfig, name: str, scale: float = 1.0
) -> EmbeddingAndHead:
    size, hidden = config.size("vocab_size"), config.size("hidden_size")
    return EmbeddingAndHead(build, name, size, hidden, config.flag("tie_word_embeddings"), scale)


def layer_types(config: ModelConfig, key: str, meanings: Mapping[str, T]) -> list[T]:
    if len(types := config.each(key, meanings)) != config.size("num_hidden_layers"):
        raise config.error(key, "it must have num_hidden_layers entries")
    return types


def windows(config: ModelConfig, slides: Callable[[int], bool]) -> list[int | None]:
    """Each layer's. For a config without `layer_types`, `slides` says which layers have one."""
    if "layer_types" in config:
        meanings = {"full_attention": False, "sliding_attention": True}
        sliding = layer_types(config, "layer_types", meanings)
    else:
        sliding = list(map(slides, range(config.size("num_hidden_layers"))))
    return [config.size("sliding_window") if has_one else None for has_one in sliding]


def head_dim(config: ModelConfig) -> int:
    default = config.size("hidden_size") // config.size("num_attention_heads")
    return config.size(config.spelling("head_dim", "attention_head_dim"), default)


def attention_config(config: ModelConfig) -> AttentionConfig:
    heads = config.size("num_attention_heads")
    return AttentionConfig(
        hidden=config.size("hidden_size"),
        heads=heads,
        kv_heads=config.divisor("num_key_value_heads", heads, default=heads),
        head_dim=head_dim(config),
        bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
    )


def attention(build: Builder, config: ModelConfig, scale: float | None = None) -> Attention:
    return Attention(build, replace(attention_config(config), scale=scale))


def dense_mlp(config: ModelConfig, bias: bool = False) -> MakeMixer:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    return lambda layer, _: MLP(layer / "mlp", hidden, width, bias=bias)


def dense_layers(config: ModelConfig, default: int) -> list[bool]:
    """Which layers have an MLP in place of experts."""
    if "mlp_layer_types" in config:
        return layer_types(config, "mlp_layer_types", {"dense": True, "sparse": False})
    dense = config.size("first_k_dense_replace", default, least=0)
    return [index < dense for index in range(config.size("num_hidden_layers"))]


def latent_sizes(config: ModelConfig, rotary: bool = True) -> LatentSizes:
    return LatentSizes(
        hidden=config.size("hidden_size"),
        heads=config.size("num_attention_heads"),
        query_rank=config.optional_size("q_lora_rank"),
        rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=config.size("qk_rope_head_dim") if rotary else 0,
        value_dim=config.size("v_head_dim"),
    )


def routing(config: ModelConfig, scoring: Scoring, grouped: bool = True) -> Routing:
    experts = config.size(config.spelling("n_routed_experts", "num_experts"))
    groups = kept_groups = 1
    if grouped:
        groups = config.divisor(config.spelling("n_group", "num_expert_group"), experts)
        kept_groups = config.size("topk_group")
        if kept_groups > groups:
            raise config.error("topk_group", f"there are only {groups} groups")
    per_token = config.spelling("num_experts_per_tok", "num_experts_per_token")
    if config.size(per_token) > kept_groups * experts // groups:
        raise config.error(per_token, "a token can't reach that many experts")
    normalize = config.spelling("norm_topk_prob", "moe_renormalize")
    return Routing(
        scoring=scoring,
        experts=experts,
        per_token=config.size(per_token),
        groups=groups,
        kept_groups=kept_groups,
        normalize=config.flag(normalize, default=scoring != "softmax"),
        scale=config.number("routed_scaling_factor"),
    )


def plain_routing(config: ModelConfig, scoring: Scoring, normalize: bool) -> Routing:
    """With no groups and no scale."""
    experts = config.size(config.spelling("num_local_experts", "num_experts"))
    key = config.spelling("num_experts_per_tok", "top_k_experts")
    if (per_token := config.size(key)) > experts:
        raise config.error(key, "there aren't that many experts")
    return Routing(scoring=scoring, experts=experts, per_token=per_token, normalize=normalize)


def mixture(
    build: Builder,
    config: ModelConfig,
    routing: Routing,
    form: MlpFormat = SWIGLU,
    shared_form: MlpFormat = SWIGLU,
) -> MoE:
    """DeepSeek's arrangement: routed experts, and shared ones of the same width as one MLP."""
    config.choice("moe_layer_freq", 1)
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    shared = config.size(config.spelling("n_shared_experts", "num_shared_experts"), 0, least=0)
    return MoE(
        MoEGate(build / "gate", hidden, routing),
        Experts.numbered(build / "experts", routing.experts, hidden, width, form),
        MLP(build / "shared_experts", hidden, shared * width, shared_form) if shared else None,
    )


def dt_limits(config: ModelConfig) -> tuple[float, float]:
    key = config.spelling("mamba_dt_limit", "time_step_limit")
    low, high = config.numbers(key, 2, [0, math.inf])
    return low, high
