"""GLM-5.3-Flash: KDA in most layers and sparse MLA in the rest, on hyper-connections."""

from dataclasses import replace

from torch import Tensor

from baton.layers.basic import MLP, SWIGLU, ForwardContext, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM, Stack
from baton.layers.delta_attention import DeltaAttention
from baton.layers.hyper_connections import HyperConnection, HyperStack
from baton.layers.indexed_attention import IndexedAttention
from baton.layers.indexer import Indexer, PooledIndexKey
from baton.model_config import ModelConfig
from baton.models import parts, sparse_parts


def _recurrent_layers(config: ModelConfig) -> list[bool]:
    if "layer_types" not in config:
        return [index % 4 != 3 for index in range(config.size("num_hidden_layers"))]
    indexed = dict.fromkeys([*sparse_parts.INDEXED, "full_attention"], False)
    return parts.layer_types(config, "layer_types", {"linear_attention": True} | indexed)


def _delta_attention(build: Builder, config: ModelConfig) -> Mixer:
    linear = config.section("linear_attn_config")
    linear.choice("safe_gate", True)
    return DeltaAttention(
        build,
        config.size("hidden_size"),
        heads=linear.size("num_heads", config.size("linear_num_heads", 64)),
        dim=linear.size("head_dim", config.size("linear_head_dim", 128)),
        taps=linear.size("short_conv_kernel_size", config.size("linear_conv_kernel_dim", 4)),
        eps=config.number("rms_norm_eps"),
        lowest_decay=linear.number("gate_lower_bound", config.number("linear_lower_bound", -5)),
    )


def glm5_next(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    for key in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        config.choice(key, True)
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    config.choice("qk_rope_head_dim", 0)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps")
    count, streams = config.size("num_hidden_layers"), sparse_parts.streams(config)
    sizes = replace(parts.latent_sizes(config, rotary=False), eps=eps)
    routing = parts.routing(config.with_defaults(n_group=1, topk_group=1), "sigmoid")
    form = sparse_parts.limited(config, SWIGLU)
    # The MTP layer comes last.
    recurrent = [*_recurrent_layers(config), False]
    dense = [*parts.dense_layers(config, default=3), False]
    tokens = config.size("index_topk", 2048)
    every = config.divisor("index_kpool", tokens, default=16)
    index_sizes = sparse_parts.indexer_sizes(config, tokens // every, every)
    indexer_of = sparse_parts.shared_indexers(
        config, lambda place: Indexer(place, index_sizes, PooledIndexKey(place, index_sizes), None)
    )

    def attention(place: Builder, index: int) -> Mixer:
        if recurrent[index]:
            return _delta_attention(place, config)
        bias = config.flag("attention_bias")
        return IndexedAttention(place, sizes, indexer_of(place, index), None, bias=bias)

    def mlp(place: Builder, index: int) -> Mixer:
        if dense[index]:
            return MLP(place, hidden, config.size("intermediate_size"), form)
        return parts.mixture(place, config, routing, form, shared_form=form)

    def blocks(layer: Builder, index: int) -> list[Block]:
        norms = (
            RMSNorm(layer / f"{n}_layernorm", hidden, eps) for n in ("input", "post_attention")
        )
        mixers = attention(layer / "self_attn", index), mlp(layer / "mlp", index)
        return list(map(Block, norms, mixers))

    embedding = parts.embedding(build, config, "model.embed_tokens")
    layers = build / "model.layers"
    connected = [
        (HyperConnection(layers / index, name, streams), block)
        for index in range(count)
        for name, block in zip(("hc_attn", "hc_ffn"), blocks(layers / index, index), strict=True)
    ]
    stack, norm = HyperStack(build, connected), RMSNorm(build / "model.norm", hidden, eps)

    def forward(x: Tensor, context: ForwardContext) -> Tensor:
        return norm(stack(streams.copies(x), context).mean(1))

    mtp = None
    if parts.wants_mtp(build, config):  # It has one plain residual stream.
        last = layers / count
        last_norm = RMSNorm(last / "shared_head.norm", hidden, eps)
        mtp = parts.mtp_layer(last, hidden, eps, Stack(build, blocks(last, count), last_norm))
    return CausalLM(build, embedding, forward, None, mtp)
