"""Qwen3.5 and Qwen3-Next: a gated delta net in most layers, and gated attention in the rest."""

from dataclasses import replace

from baton.layers.attention import Attention, EachHeadNorm
from baton.layers.basic import Linear, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, MtpLayer, Stack
from baton.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.families.qwen import sparse_mlp
from baton.models.rope import RopeSettings


def qwen3_5(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    return _hybrid(build, config, max_model_len, parts.dense_mlp(config), grouped=False)


def qwen3_5_moe(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("norm_topk_prob", True)  # transformers would pass over a false.
    mlp = sparse_mlp(config.with_defaults(norm_topk_prob=True), shared=True)
    return _hybrid(build, config, max_model_len, mlp, grouped=False)


def qwen3_next(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    mlp = sparse_mlp(config.with_defaults(norm_topk_prob=True), shared=True)
    return _hybrid(build, config, max_model_len, mlp, grouped=True)


def _recurrent_layers(config: ModelConfig) -> list[bool]:
    if "layer_types" in config:
        meanings = {"linear_attention": True, "full_attention": False}
        return parts.layer_types(config, "layer_types", meanings)
    interval = config.size("full_attention_interval", 4)
    return [(index + 1) % interval > 0 for index in range(config.size("num_hidden_layers"))]


def _delta_net(config: ModelConfig, grouped: bool) -> DeltaNetConfig:
    config.choice("output_gate_type", "swish", "silu")
    heads, dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
    if config.size("linear_key_head_dim") != dim:
        raise config.error("linear_key_head_dim", "it must equal linear_value_head_dim")
    return DeltaNetConfig(
        hidden=config.size("hidden_size"),
        heads=heads,
        key_heads=config.divisor("linear_num_key_heads", heads),
        dim=dim,
        taps=config.size("linear_conv_kernel_dim", 4, least=2),
        eps=config.number("rms_norm_eps"),
        grouped=grouped,
    )


def _hybrid(
    build: Builder, config: ModelConfig, max_model_len: int, mlp: parts.MakeMixer, grouped: bool
) -> CausalLM:
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25, mtp_num_hidden_layers=1)
    config.choice("hidden_act", "silu", "swish")
    config.choice("attn_output_gate", True)
    config.choice("use_sliding_window", False)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    gated = replace(parts.attention_config(config), gate="q_proj")
    rope = RopeSettings(config).rope(gated.head_dim, max_model_len, partial=True, mrope=True)

    def norm(build: Builder, width: int = hidden) -> RMSNorm:
        return RMSNorm(build, width, eps, "1 + w")

    def mixer(layer: Builder, recurrent: bool) -> Mixer:
        if recurrent:
            return GatedDeltaNet(layer / "linear_attn", _delta_net(config, grouped))
        norms = (norm(layer / "self_attn" / name, gated.head_dim) for name in ("q_norm", "k_norm"))
        return Attention(layer / "self_attn", gated, EachHeadNorm(*norms))

    def stack(model: Builder, recurrent_layers: list[bool]) -> Stack:
        blocks = []
        for index, recurrent in enumerate(recurrent_layers):
            layer = model / "layers" / index
            blocks.append(Block(norm(layer / "input_layernorm"), mixer(layer, recurrent)))
            blocks.append(Block(norm(layer / "post_attention_layernorm"), mlp(layer, index)))
        return Stack(build, blocks, norm(model / "norm"))

    embedding = parts.embedding(build, config, "model.embed_tokens")
    main = stack(build / "model", _recurrent_layers(config))
    mtp = None
    if parts.wants_mtp(build, config):
        config.choice("mtp_use_dedicated_embeddings", False)
        mtp = MtpLayer(
            norm(build / "mtp.pre_fc_norm_embedding"),
            norm(build / "mtp.pre_fc_norm_hidden"),
            Linear(build, {"mtp.fc": hidden}, 2 * hidden),
            stack(build / "mtp", [False]),
        )
    return CausalLM(build, embedding, main, rope, mtp)
