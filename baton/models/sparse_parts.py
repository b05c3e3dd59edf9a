"""The pieces that the sparse-attention families spell the same way."""

from collections.abc import Callable
from dataclasses import replace

from baton.kernels.interface import SWIGLU_LIMIT
from baton.kernels.sparse import StreamMixing
from baton.layers.basic import MlpFormat
from baton.layers.builder import Builder
from baton.layers.hyper_connections import Streams
from baton.layers.indexer import Indexer, IndexerSizes
from baton.model_config import ModelConfig
from baton.models import parts

INDEXED = {"indexed_attention": True, "deepseek_sparse_attention": True}
"""What `layer_types` may call such a layer."""


def indexer_sizes(config: ModelConfig, count: int, every: int = 1) -> IndexerSizes:
    return IndexerSizes(
        hidden=config.size("hidden_size"),
        query_rank=config.size("q_lora_rank"),
        heads=config.size("index_n_heads"),
        dim=config.size("index_head_dim"),
        count=count,
        every=every,
    )


def _has_indexers(config: ModelConfig) -> list[bool]:
    meanings = {"full": True, "shared": False, "F": True, "S": False}
    if (key := config.spelling("indexer_types", "index_topk_pattern")) in config:
        return parts.layer_types(config, key, meanings)
    period = max(1, config.size("index_topk_freq", 1, least=0))
    offset = config.size("index_skip_topk_offset", 2, least=0)
    return [max(0, n - offset + 1) % period == 0 for n in range(config.size("num_hidden_layers"))]


def shared_indexers(
    config: ModelConfig, make: Callable[[Builder], Indexer]
) -> Callable[[Builder, int], Indexer]:
    """GLM's: call it for each layer in turn. One with no indexer gets that of the layer before."""
    has_own = [*_has_indexers(config), True]  # The MTP layer has one.
    made: dict[int, Indexer] = {}

    def indexer(attention: Builder, index: int) -> Indexer:
        if not has_own[index] and index - 1 not in made:
            key = config.spelling("indexer_types", "index_topk_pattern")
            raise config.error(key, f"layer {index} has no indexer before it to share")
        made[index] = make(attention / "indexer") if has_own[index] else made[index - 1]
        return made[index]

    return indexer


def streams(config: ModelConfig) -> Streams:
    eps, rounds = config.number("hc_eps", 1e-6), config.size("hc_sinkhorn_iters", 20)
    mixing = StreamMixing(config.number("rms_norm_eps"), eps, rounds)
    return Streams(config.size("hc_mult", 4), config.size("hidden_size"), mixing)


def limited(config: ModelConfig, form: MlpFormat) -> MlpFormat:
    config.choice("hidden_act", "silu", "swish")
    config.choice("swiglu_limit", SWIGLU_LIMIT)
    return replace(form, activation="swiglu_limited")
