"""DeepSeek-V3: latent attention, a few dense layers, then mixtures of experts."""

from baton.layers.basic import MLP, Mixer
from baton.layers.builder import Builder
from baton.layers.decoder import Decoder
from baton.layers.latent_attention import LatentAttention
from baton.layers.moe import Experts, MoE, Router
from baton.models import parts
from baton.models.config import Config
from baton.models.rope import RopeSettings


def deepseek_v3(build: Builder, config: Config, max_model_len: int) -> Decoder:
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    config.choice("moe_layer_freq", 1)
    sizes, rope = parts.latent_sizes(config), RopeSettings(config)
    hidden = sizes.hidden

    def attention(layer: Builder, index: int) -> Mixer:
        interleaved, bias = config.flag("rope_interleave", True), config.flag("attention_bias")
        return LatentAttention(layer / "self_attn", sizes, rope.softmax_factor, interleaved, bias)

    def mlp(layer: Builder, index: int) -> Mixer:
        layer /= "mlp"
        if index < config.size("first_k_dense_replace", least=0):
            return MLP(layer, hidden, config.size("intermediate_size"))
        routing, width = parts.routing(config), config.size("moe_intermediate_size")
        shared = config.size("n_shared_experts", 0, least=0) * width
        return MoE(
            Router(layer / "gate", hidden, routing),
            Experts.numbered(layer / "experts", routing.experts, hidden, width),
            MLP(layer / "shared_experts", hidden, shared) if shared else None,
        )

    return parts.transformer(
        build, config, attention, mlp, rope.rope(sizes.rope_dim, max_model_len)
    )
