"""Whole engines on a GPU, real or simulated."""

import contextlib
import functools

import pytest

from tests.support.checkpoints import FULL, SLIDING
from tests.support.engine import Driver, make_engine
from tests.support.models import tiny
from tests.support.oracle import TOLERANCE, random_prompt

_HEADS = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=128)
_ONE_LAYER = dict(_HEADS, num_hidden_layers=1)
_WINDOWED = dict(_HEADS, num_hidden_layers=2, layer_types=(SLIDING, FULL), sliding_window=3)
_DELTA_NET = dict(
    _HEADS, num_hidden_layers=2, layer_types=("linear_attention", FULL), linear_num_key_heads=1,
    linear_num_value_heads=2, linear_key_head_dim=32, linear_value_head_dim=32,
)  # fmt: skip
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2)

# Few layers, for the interpreter's sake, and few head sizes, since FlashInfer compiles for each.
FAMILIES = {
    "llama": dict(num_hidden_layers=2, head_dim=128),
    "qwen3": dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1),
    "deepseek_v2": dict(num_hidden_layers=1, first_k_dense_replace=0),
    "deepseek_v3": dict(num_hidden_layers=2),
    "nemotron_h": dict(
        hybrid_override_pattern="M*EM", num_hidden_layers=4, mamba_num_heads=2, n_groups=1,
        moe_latent_size=48,
    ),
    "granitemoehybrid": dict(
        num_hidden_layers=2, layer_types=("mamba", "attention"), num_attention_heads=1,
        mamba_expand=1, mamba_n_heads=2,
    ),
    "kimi_linear": dict(
        num_hidden_layers=2,
        linear_attn_config=dict(
            kda_layers=[1], full_attn_layers=[2], num_heads=2, head_dim=128,
            short_conv_kernel_size=4,
        ),
    ),
}  # fmt: skip
# Each has a shorter test, on the simulator and in a GPU group of their own.
MORE_FAMILIES = {
    "qwen2": _ONE_LAYER,
    "qwen3_moe": _ONE_LAYER | _EXPERTS,
    "minimax_m2": dict(_ONE_LAYER, attn_type_list=(1,), num_local_experts=4),
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET | _EXPERTS,
    "qwen3_next": _DELTA_NET | _EXPERTS,
    "gpt_oss": dict(_WINDOWED, num_local_experts=4, intermediate_size=64),
    "gemma4": dict(_WINDOWED, num_experts=4),
    "muse_glimmer": dict(_WINDOWED, layer_rope_theta=(5e5, 0)),
    "kimi_k25": dict(num_hidden_layers=1),
}
# A few tokens pass their top-k, their window and several groups.
_INDEXED = dict(
    num_attention_heads=2, num_key_value_heads=2, n_routed_experts=4, num_experts_per_tok=2,
    n_group=1, topk_group=1, index_topk=4,
)  # fmt: skip
SPARSE_FAMILIES = {
    "deepseek_v32": dict(_INDEXED, num_hidden_layers=1),
    "glm_moe_dsa": dict(
        _INDEXED, num_hidden_layers=2, first_k_dense_replace=2, indexer_types=("full", "shared")
    ),
    "deepseek_v4": dict(
        num_hidden_layers=2, compress_ratios=(4, 128), compress_rate_csa=2, compress_rate_hca=3,
        sliding_window=3, index_topk=2, num_attention_heads=2, o_groups=2,
        num_experts_per_tok=2, hc_sinkhorn_iters=2,
    ),
    "glm5_next": dict(
        _INDEXED, num_hidden_layers=2, mlp_layer_types=("dense", "dense"), index_kpool=2,
        layer_types=("linear_attention", "deepseek_sparse_attention"), hc_sinkhorn_iters=2,
        linear_attn_config=dict(
            num_heads=1, head_dim=32, short_conv_kernel_size=4, gate_lower_bound=-5.0
        ),
    ),
}  # fmt: skip
# (prompt tokens, output tokens). Rows cross a page, and leave one by one, so that the batch goes
# from a padded bucket down to the smallest, past rows that the buffers still hold.
REQUESTS = [(14, 6), (3, 4), (1, 3)]


@functools.cache
def checkpoint(family):
    sizes = (FAMILIES | MORE_FAMILIES | SPARSE_FAMILIES)[family]
    return tiny.__wrapped__(family, **sizes)  # Its own cache can't hash a dict.


@contextlib.contextmanager
def gpu_engine(family, warm=True, folder=None, **changes):
    """Without warming up it has no graphs, and runs the static step as it is."""
    defaults = dict(
        gpu=0,
        dtype="bfloat16",
        num_blocks=16,
        max_num_seqs=4,
        max_num_batched_tokens=12,
        max_model_len=64,
    )
    with contextlib.closing(
        make_engine(folder or checkpoint(family), **defaults | changes)
    ) as engine:
        if warm:
            engine.warm_up()
        yield engine


def serve(engine, requests=REQUESTS):
    """The tokens and log-probabilities of each request."""
    driver = Driver(engine)
    for index, (length, count) in enumerate(requests):
        driver.submit(str(index), random_prompt(length, index), count)
    driver.drain()
    return [driver.result(str(index)) for index in range(len(requests))]


def assert_same(results, expected):
    for (tokens, logprobs), (wanted, wanted_logprobs) in zip(results, expected, strict=True):
        assert tokens == wanted
        assert logprobs == pytest.approx(wanted_logprobs, abs=TOLERANCE)
