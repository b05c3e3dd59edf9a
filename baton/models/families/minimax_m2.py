"""MiniMax-M2: attention whose norms span all heads, and experts in every layer."""

from baton.layers.attention import AllHeadsNorm, Attention
from baton.layers.basic import W1_W3_W2, Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.moe import Experts, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings


def minimax_m2(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("use_qk_norm", True)
    config.choice("qk_norm_type", "per_layer")
    config.choice("attention_bias", False)
    config.choice("sliding_window", None)
    config.choice("scoring_func", "sigmoid")
    config.choice("use_routing_bias", True)
    config.choice("shared_intermediate_size", 0)
    if any(kind != 1 for kind in config.items("attn_type_list", [])):
        raise config.error("attn_type_list", "Baton supports only 1, which is softmax attention")
    dim = config.size("head_dim", 128)
    turning = config.size("rotary_dim", dim) / dim
    config = config.with_defaults(head_dim=dim, partial_rotary_factor=turning, rope_theta=5e6)
    sizes, eps = parts.attention_config(config), config.number("rms_norm_eps")
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    routing = parts.plain_routing(config, "sigmoid", normalize=True)

    def attention(layer: Builder, index: int) -> Mixer:
        return Attention(layer / "self_attn", sizes, AllHeadsNorm(layer / "self_attn", sizes, eps))

    def mlp(layer: Builder, index: int) -> Mixer:
        moe = layer / "block_sparse_moe"
        experts = Experts.numbered(moe / "experts", routing.experts, hidden, width, W1_W3_W2)
        return MoE(MoEGate(moe / "gate", hidden, routing, correction_at=moe), experts, None)

    rope = RopeSettings(config).rope(dim, max_model_len, partial=True)
    # The config declares MTP layers, but their weights aren't published.
    return parts.transformer(build, config, attention, mlp, rope)
