"""DeepSeek-V2 and V3, and Kimi-K2: latent attention, a few dense layers, then experts."""

from baton.kernels.fused import Routing
from baton.layers.basic import MLP, Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.latent_attention import LatentAttention
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings


def deepseek_v2(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("scoring_func", "softmax")
    # DeepSeek's own code and transformers disagree on what true means.
    config.choice("norm_topk_prob", False)
    grouped = config.choice("topk_method", "greedy", "group_limited_greedy") != "greedy"
    return _deepseek(build, config, max_model_len, parts.routing(config, "softmax", grouped))


def deepseek_v3(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    return _deepseek(build, config, max_model_len, parts.routing(config, "sigmoid"))


def _deepseek(
    build: Builder, config: ModelConfig, max_model_len: int, routing: Routing
) -> CausalLM:
    config.choice("mlp_bias", False)
    sizes = parts.latent_sizes(config)
    rope = RopeSettings(config)

    def attention(layer: Builder, index: int) -> Mixer:
        interleaved, bias = config.flag("rope_interleave", True), config.flag("attention_bias")
        return LatentAttention(layer / "self_attn", sizes, rope.softmax_factor, interleaved, bias)

    def mlp(layer: Builder, index: int) -> Mixer:
        if index < config.size("first_k_dense_replace", least=0):
            return MLP(layer / "mlp", sizes.hidden, config.size("intermediate_size"))
        return parts.mixture(layer / "mlp", config, routing)

    rotation = rope.rope(sizes.rope_dim, max_model_len)
    return parts.transformer(build, config, attention, mlp, rotation, has_mtp=True)
