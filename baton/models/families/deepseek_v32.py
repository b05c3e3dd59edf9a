"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, with an indexer that chooses what attention sees."""

from baton.layers.basic import MLP, Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.indexed_attention import IndexedAttention
from baton.layers.indexer import Indexer, IndexKey
from baton.layers.keys import PartialRope
from baton.model_config import ModelConfig
from baton.models import parts, sparse_parts
from baton.models.rope import RopeSettings


def deepseek_v32(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    # transformers would ignore these, and other servers would share the choice.
    config.choice("index_topk_freq", 1)
    config.choice("index_topk_pattern", None)
    config.choice("indexer_types", None)
    interleaved = config.choice("indexer_rope_interleave", False)
    return _indexed(
        build, config.with_defaults(n_group=8, topk_group=4), max_model_len, interleaved
    )


def glm_moe_dsa(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    interleaved = config.choice("indexer_rope_interleave", True)
    return _indexed(
        build, config.with_defaults(n_group=1, topk_group=1), max_model_len, interleaved
    )


def _indexed(
    build: Builder, config: ModelConfig, max_model_len: int, index_interleaved: bool
) -> CausalLM:
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    config.choice("mlp_bias", False)
    config.choice("rope_interleave", True)
    if "layer_types" in config:
        parts.layer_types(config, "layer_types", sparse_parts.INDEXED)
    sizes, routing = parts.latent_sizes(config), parts.routing(config, "sigmoid")
    index_sizes = sparse_parts.indexer_sizes(config, config.size("index_topk", 2048))
    if index_sizes.dim < sizes.rope_dim:
        raise config.error("index_head_dim", "it must be at least qk_rope_head_dim")
    dense = [*parts.dense_layers(config, default=3), False]
    settings = RopeSettings(config)
    rope = settings.rope(sizes.rope_dim, max_model_len).on(build.kernels)
    latent_rope = PartialRope(build.kernels, rope, slice(sizes.rank, None), interleaved=True)
    index_rope = PartialRope(build.kernels, rope, slice(sizes.rope_dim), index_interleaved)

    def make_indexer(place: Builder) -> Indexer:
        return Indexer(place, index_sizes, IndexKey(place, index_sizes, index_rope), index_rope)

    indexer_of = sparse_parts.shared_indexers(config, make_indexer)

    def attention(layer: Builder, index: int) -> Mixer:
        place, bias = layer / "self_attn", config.flag("attention_bias")
        indexer = indexer_of(place, index)
        return IndexedAttention(place, sizes, indexer, latent_rope, settings.softmax_factor, bias)

    def mlp(layer: Builder, index: int) -> Mixer:
        if dense[index]:
            return MLP(layer / "mlp", sizes.hidden, config.size("intermediate_size"))
        return parts.mixture(layer / "mlp", config, routing)

    return parts.transformer(build, config, attention, mlp, rope=None, has_mtp=True)
