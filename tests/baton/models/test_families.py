"""Config options that change what a family computes, each against transformers."""

import pytest

from baton.errors import SetupError
from tests.support.checkpoints import make_checkpoint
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


def test_longrope_keeps_to_one_set_of_frequencies(tmp_path):
    make_checkpoint("deepseek_v3", tmp_path, tokenizer=None, rope_scaling=LONGROPE)
    assert check(tmp_path, 20).sizes.max_model_len == 64
    check(tmp_path, 100, max_model_len=200)
    with pytest.raises(SetupError, match="the model's limit is 10240"):
        make_engine(tmp_path, max_model_len=10241)
