"""Gemma 4: window layers, a few full ones with wider heads, and norms around every block."""

from dataclasses import replace
from functools import cache

from baton.layers.attention import Attention, AttentionConfig, EachHeadNorm
from baton.layers.basic import GEGLU, MLP, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, Rope, Stack
from baton.layers.moe import DenseAndExperts, Experts
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings

_ROPES = dict(
    sliding_attention=dict(rope_theta=1e4),
    full_attention=dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
)


def _heads(config: ModelConfig, index: int, full: bool) -> AttentionConfig:
    """Full layers have sizes of their own, which transformers saves layer by layer."""
    sizes = {}
    if "per_layer_config" in config:
        layers = config.section("per_layer_config")
        own = layers.section(next((k for k in layers.values if k == f"{index:0{len(k)}}"), ""))
        if other := sorted(own.values.keys() - {"head_dim", "num_key_value_heads"}):
            raise own.error(other[0], "layers may differ only in head_dim and num_key_value_heads")
        sizes = own.values
    elif full:
        sizes["head_dim"] = config.size("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            heads = config.size("num_attention_heads")
            sizes["num_key_value_heads"] = config.divisor("num_global_key_value_heads", heads)
    layer = parts.attention_config(ModelConfig(config.values | sizes, config.where))
    return replace(layer, scale=1.0, keys_as_values=full and config.flag("attention_k_eq_v"))


def _mlp_block(layer: Builder, config: ModelConfig) -> Block:
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    dense = MLP(layer / "mlp", hidden, config.size("intermediate_size"), GEGLU)
    scalar = layer.fp32("layer_scalar", 1)
    post_norm = RMSNorm(layer / "post_feedforward_layernorm", hidden, eps)
    post_norm.weight *= scalar  # It scales the layer's whole result: this part, and the stream.
    if not config.flag("enable_moe_block"):
        norm = RMSNorm(layer / "pre_feedforward_layernorm", hidden, eps)
        return Block(norm, dense, post_norm, scalar)
    routing = parts.plain_routing(config, "softmax", normalize=True)
    width = config.size("moe_intermediate_size")
    experts = Experts.numbered(layer / "experts", routing.experts, hidden, width, GEGLU)
    both = DenseAndExperts(layer, hidden, dense, experts, routing, post_norm)
    return Block(RMSNorm(layer, hidden, eps, "1"), both, both.join, scalar)


def gemma4(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config = config.with_defaults(head_dim=256, hidden_size_per_layer_input=256)
    config = config.with_defaults(rope_parameters=_ROPES, tie_word_embeddings=True)
    config.choice("hidden_size_per_layer_input", 0)
    config.choice("num_kv_shared_layers", 0)
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    config.choice("use_bidirectional_attention", None, "vision")
    config.choice("rope_scaling", None)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    windows = parts.windows(config, lambda index: (index + 1) % 6 > 0)
    windows[-1] = None  # Whatever layer_types says, as in transformers.

    @cache
    def rope(full: bool, dim: int) -> Rope:
        settings = RopeSettings(config, "full_attention" if full else "sliding_attention")
        return settings.rope(dim, max_model_len).on(build.kernels)

    def attention_block(layer: Builder, index: int) -> Block:
        full, at = windows[index] is None, layer / "self_attn"
        heads = _heads(config, index, full)
        dim = heads.head_dim
        norms = EachHeadNorm(
            RMSNorm(at / "q_norm", dim, eps),
            RMSNorm(at / "k_norm", dim, eps),
            RMSNorm(at, dim, eps, "1"),
        )
        return Block(
            RMSNorm(layer / "input_layernorm", hidden, eps),
            Attention(at, replace(heads, window=windows[index], rope=rope(full, dim)), norms),
            RMSNorm(layer / "post_attention_layernorm", hidden, eps),
        )

    embedding = parts.embedding(build, config, "model.embed_tokens", hidden**0.5)
    if "final_logit_softcapping" in config:
        embedding.softcap = config.positive("final_logit_softcapping")
    blocks = []
    for index in range(len(windows)):
        layer = build / "model.layers" / index
        blocks += [attention_block(layer, index), _mlp_block(layer, config)]
    stack = Stack(build, blocks, RMSNorm(build / "model.norm", hidden, eps))
    return CausalLM(build, embedding, stack, rope=None)
