"""gpt-oss: attention with sinks, through a window in every other layer, and experts with biases."""

from dataclasses import replace

import torch

from baton.kernels.interface import OAI_ALPHA, OAI_LIMIT
from baton.layers.attention import Attention
from baton.layers.basic import Mixer
from baton.layers.builder import Builder
from baton.layers.causal_lm import CausalLM
from baton.layers.moe import Experts, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts
from baton.models.rope import RopeSettings

_YARN = dict(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)


def _experts(build: Builder, count: int, hidden: int, width: int) -> Experts:
    """The checkpoint stacks them, with gates and ups alternating."""
    own = build.experts(count)
    numbers = range(own.size)
    gates_first = torch.arange(2 * width).view(width, 2).T.flatten()
    weights = build.linear("gate_up_proj", own, hidden, 2 * width, use="transposed")
    up = build.stack(numbers, lambda i: weights[i][gates_first])
    weights = build.linear("down_proj", own, width, hidden, use="transposed")
    down = build.stack(numbers, weights.__getitem__)
    up_bias = build.fp32("gate_up_proj_bias", own, 2 * width)[:, gates_first]
    down_bias = build.fp32("down_proj_bias", own, hidden)
    return Experts(build, own, up, down, "swiglu_oai", (up_bias, down_bias))


def gpt_oss(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    config.choice("swiglu_alpha", OAI_ALPHA)
    config.choice("swiglu_limit", OAI_LIMIT)
    config = config.with_defaults(head_dim=64, attention_bias=True, rope_theta=150_000)
    if "rope_parameters" not in config:
        config = config.with_defaults(rope_scaling=_YARN)
    sizes = replace(parts.attention_config(config), sinks=True)
    windows = parts.windows(config, lambda index: index % 2 == 0)
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    routing = parts.plain_routing(config, "softmax", normalize=True)

    def attention(layer: Builder, index: int) -> Mixer:
        return Attention(layer / "self_attn", replace(sizes, window=windows[index]))

    def mlp(layer: Builder, index: int) -> Mixer:
        gate = MoEGate(layer / "mlp.router", hidden, routing, bias=True)
        return MoE(gate, _experts(layer / "mlp.experts", routing.experts, hidden, width), None)

    rope = RopeSettings(config).rope(sizes.head_dim, max_model_len)
    return parts.transformer(build, config, attention, mlp, rope)
