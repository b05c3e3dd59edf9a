"""DeepSeek-V4's config.json, as published and as transformers 5 saves it."""

from baton.kernels.fused import Routing
from baton.layers.builder import Builder
from baton.layers.compressed_attention import CompressedSizes
from baton.layers.keys import PartialRope
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings

WINDOW_ONLY = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"


def sizes(config: ModelConfig) -> CompressedSizes:
    config.choice("num_key_value_heads", 1)
    config.choice("attention_bias", False)
    heads = config.size("num_attention_heads")
    return CompressedSizes(
        hidden=config.size("hidden_size"),
        heads=heads,
        dim=config.size("head_dim", 512),
        query_rank=config.size("q_lora_rank"),
        groups=config.divisor("o_groups", heads, default=8),
        output_rank=config.size("o_lora_rank"),
        window=config.size("sliding_window", 128),
        eps=config.number("rms_norm_eps"),
    )


def routing(config: ModelConfig) -> Routing:
    config.choice("scoring_func", "sqrtsoftplus")
    config.choice("topk_method", "noaux_tc")
    config.choice("norm_topk_prob", True)
    config.choice("n_shared_experts", 1)
    config.choice("mlp_bias", False)
    defaults = config.with_defaults(routed_scaling_factor=1.5)
    return parts.routing(defaults, "sqrtsoftplus", grouped=False)


def rates(config: ModelConfig) -> dict[str, int]:
    """How many tokens a pooled key stands for, in each kind of layer."""
    saved = config.section("compress_rates")
    return {
        SPARSE: config.size("compress_rate_csa", saved.size(SPARSE, 4)),
        HEAVY: config.size("compress_rate_hca", saved.size(HEAVY, 128)),
    }


def layers(config: ModelConfig) -> list[tuple[str, bool]]:
    """Each one's kind of attention, and whether its experts go by the token's id."""
    count = config.size("num_hidden_layers")
    if "layer_types" in config:
        kinds = parts.layer_types(
            config, "layer_types", {k: k for k in (WINDOW_ONLY, SPARSE, HEAVY)}
        )
    else:
        kinds = config.each("compress_ratios", {"0": WINDOW_ONLY, "4": SPARSE, "128": HEAVY})
        if len(kinds) < count:
            raise config.error("compress_ratios", "it must have an entry for each layer")
    if "mlp_layer_types" in config:
        hashed = parts.layer_types(config, "mlp_layer_types", {"hash_moe": True, "moe": False})
    else:
        hashed = [index < config.size("num_hash_layers", 3, least=0) for index in range(count)]
    return list(zip(kinds[:count], hashed, strict=True))


def ropes(build: Builder, config: ModelConfig, max_model_len: int) -> list[PartialRope]:
    """For the layers that have only a window, and for the others."""
    dim = config.size("head_dim", 512)
    share = config.number("partial_rotary_factor", config.size("qk_rope_head_dim", dim // 8) / dim)
    saved = config.section(config.spelling("rope_scaling", "rope_parameters"))
    if "main" in saved and "compress" in saved:
        sections = [saved.section("main").values, saved.section("compress").values]
    else:
        pooled = {"rope_theta": config.positive("compress_rope_theta", 160_000)}
        plain = {"rope_theta": config.positive("rope_theta", 10_000)}
        sections = [plain, {"attention_factor": 1.0} | saved.values | pooled]
    found = []
    for section in sections:
        own = {"partial_rotary_factor": share, "rope_parameters": section, "rope_scaling": None}
        settings = RopeSettings(ModelConfig(config.values | own, config.where))
        rope = settings.rope(dim, max_model_len, partial=True).on(build.kernels)
        last = slice(-2 * len(rope.frequencies), None)
        found.append(PartialRope(build.kernels, rope, last, interleaved=True))
    return found
