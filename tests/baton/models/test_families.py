"""Config options that change what a family computes, each against transformers."""

import pytest

from baton.errors import SetupError
from tests.support.checkpoints import FAMILIES, make_checkpoint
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


@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])
@pytest.mark.parametrize("new_config", [False, True], ids=["published", "saved"])
@pytest.mark.parametrize("family", FAMILIES)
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
