"""Config options that change what a family computes, each against transformers."""

import pytest

from baton.errors import SetupError
from tests.support.checkpoints import (
    EVERY_FAMILY,
    FULL,
    SLIDING,
    WINDOW,
    make_checkpoint,
)
from tests.support.engine import generate, make_engine
from tests.support.oracle import assert_exact, random_prompt

LONGROPE = dict(
    type="longrope",
    short_factor=[1 + index / 32 for index in range(32)],
    long_factor=[2 + index / 4 for index in range(32)],
    original_max_position_embeddings=64,
)
VARIANTS = {
    "llama, biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "llama, tied, plain rope": ("llama", dict(tie_word_embeddings=True, rope_scaling=None)),
    "llama, linear rope": ("llama", dict(rope_scaling=dict(type="linear", factor=4.0))),
    "llama, odd sizes": ("llama", dict(head_dim=40, num_key_value_heads=1, intermediate_size=203)),
    "llama, yarn": ("llama", dict(rope_scaling=dict(
        type="yarn", factor=32.0, original_max_position_embeddings=256, truncate=False))),
    "deepseek, no query rank": ("deepseek_v3", dict(q_lora_rank=None, attention_bias=True)),
    "deepseek, halves": ("deepseek_v3", dict(rope_interleave=False, norm_topk_prob=False)),
    "deepseek, short longrope": ("deepseek_v3", dict(rope_scaling=LONGROPE)),
    "nemotron, biases": ("nemotron_h", dict(use_bias=True, mlp_bias=True, use_conv_bias=False)),
    "nemotron, dt limits": ("nemotron_h", dict(time_step_limit=[0.02, 0.05])),
    "nemotron, no attention": (
        "nemotron_h", dict(hybrid_override_pattern="M-M", num_hidden_layers=3)),
    "nemotron, latent experts": ("nemotron_h", dict(moe_latent_size=48, mlp_bias=True)),
    "qwen3, biases, untied": ("qwen3", dict(attention_bias=True, tie_word_embeddings=False)),
    "deepseek v2, groups": ("deepseek_v2", dict(
        topk_method="group_limited_greedy", n_group=4, topk_group=2, routed_scaling_factor=16.0,
        q_lora_rank=48)),
    "granite, dense with rope": ("granitemoehybrid", dict(
        num_local_experts=0, position_embedding_type="rope", rope_theta=1e5)),
    "granite, groups and biases": ("granitemoehybrid", dict(
        mamba_n_groups=2, mamba_proj_bias=True, attention_bias=True, rms_norm_eps=0.05)),
    "kimi, groups": ("kimi_linear", dict(
        num_expert_group=2, moe_renormalize=False, first_k_dense_replace=2)),
    "qwen2, windows": ("qwen2", dict(use_sliding_window=True, tie_word_embeddings=True)),
    "qwen3, windows by type": ("qwen3", dict(
        use_sliding_window=True, sliding_window=WINDOW, layer_types=[SLIDING, FULL, SLIDING])),
    "qwen3 moe, only windows": ("qwen3_moe", dict(
        use_sliding_window=True, sliding_window=WINDOW, max_window_layers=2)),
    "qwen3 moe, dense layers": ("qwen3_moe", dict(
        num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], attention_bias=True)),
    "minimax, whole rope": ("minimax_m2", dict(rotary_dim=128, rms_norm_eps=0.05)),
    "qwen3.5, tied, biases": ("qwen3_5", dict(
        tie_word_embeddings=True, attention_bias=True, rms_norm_eps=0.05)),
    "qwen3.5, yarn": ("qwen3_5", dict(rope_parameters=dict(
        rope_type="yarn", factor=4.0, original_max_position_embeddings=64, rope_theta=1e4,
        partial_rotary_factor=0.5, mrope_section=[22, 22, 20]))),
    "qwen3.5, other heads": ("qwen3_5_text", dict(
        linear_num_value_heads=6, linear_key_head_dim=64, linear_value_head_dim=64,
        linear_conv_kernel_dim=3)),
    "qwen3 next, dense layer": ("qwen3_next", dict(
        mlp_only_layers=[1], norm_topk_prob=False, linear_num_value_heads=6)),
    "gpt-oss, no biases": ("gpt_oss", dict(attention_bias=False, intermediate_size=96)),
    "gemma, dense, own values": ("gemma4", dict(
        enable_moe_block=False, attention_k_eq_v=False, attention_bias=True)),
    "gemma, untied, no cap": ("gemma4", dict(
        tie_word_embeddings=False, final_logit_softcapping=None, rms_norm_eps=0.05)),
    "gemma, other ropes": ("gemma4_text", dict(
        layer_types=[FULL, SLIDING, SLIDING], rope_parameters={
            SLIDING: dict(rope_type="linear", factor=2.0, rope_theta=1e3),
            FULL: dict(
                rope_type="proportional", factor=4.0, rope_theta=1e2, partial_rotary_factor=0.1)})),
    "muse, rope in full layers": ("muse_glimmer", dict(
        layer_rope_theta=[0, 5e5, 5e5], post_norm_eps=0.1, rms_norm_eps=0.02)),
}  # fmt: skip
# Keys that a config may leave out, and changes that let their defaults show.
OPTIONAL = {
    "qwen3_moe": (["norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"], {}),
    "minimax_m2": (["rope_theta", "rotary_dim", "head_dim"], {}),
    "qwen3_5_text": (["rope_parameters", "layer_types", "head_dim"], dict(num_hidden_layers=4)),
    "qwen3_next": (["norm_topk_prob", "partial_rotary_factor", "rope_theta"], {}),
    "gpt_oss": (["layer_types", "rope_theta", "rope_scaling", "attention_bias", "head_dim"], {}),
    "gemma4_text": (
        ["layer_types", "rope_parameters", "tie_word_embeddings", "head_dim", "global_head_dim"],
        dict(num_hidden_layers=7)),
    "muse_glimmer": (
        ["layer_types", "layer_rope_theta", "qk_scale_factor", "output_multiplier", "head_dim",
         "final_logit_softcapping", "post_norm_eps"], dict(num_hidden_layers=5)),
}  # fmt: skip


def check(folder, length, **changes):
    prompt = random_prompt(length)
    engine = make_engine(folder, **changes)
    assert_exact(folder, prompt, *generate(engine, [prompt], 6)[0])
    return engine


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_is_exact(variant, tmp_path):
    family, changes = VARIANTS[variant]
    make_checkpoint(family, tmp_path, tokenizer=None, **changes)
    check(tmp_path, 50)


@pytest.mark.parametrize("family", OPTIONAL)
def test_an_absent_key_means_what_it_does_in_transformers(family, tmp_path):
    keys, changes = OPTIONAL[family]
    make_checkpoint(family, tmp_path, tokenizer=None, without=keys, **changes)
    check(tmp_path, 50)


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("new_config", [False, True], ids=["published", "saved"])
@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.sampled("published-whole|saved-sharded")
def test_each_form_of_a_checkpoint_is_exact(family, new_config, sharded, tmp_path):
    seed = 1 + new_config + 2 * sharded
    make_checkpoint(family, tmp_path, seed, new_config, tokenizer=None, sharded=sharded)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == sharded
    check(tmp_path, 70, max_num_batched_tokens=32)


def test_longrope_keeps_to_one_set_of_frequencies(tmp_path):
    make_checkpoint("deepseek_v3", tmp_path, tokenizer=None, rope_scaling=LONGROPE)
    assert check(tmp_path, 20).sizes.max_model_len == 64
    check(tmp_path, 100, max_model_len=200)
    with pytest.raises(SetupError, match="the model's limit is 10240"):
        make_engine(tmp_path, max_model_len=10241)
