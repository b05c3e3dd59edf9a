"""Kernel by kernel against `reference`: the CPU's cases, then sizes that only a GPU can run."""

import pytest
import torch

from tests.baton.kernels.cuda.comparisons import (
    PAGE,
    PUBLISHED_HEADS,
    PUBLISHED_LATENT_HEADS,
    Comparison,
    make_batch,
)
from tests.baton.kernels.cuda.test_kernels import (  # noqa: F401
    test_activations_and_expert_biases,
    test_another_ranks_experts_are_passed_over,
    test_attention,
    test_attention_in_several_plans,
    test_causal_conv,
    test_delta_scan,
    test_delta_steps_go_on_from_a_prefill,
    test_experts,
    test_gated_delta_scan,
    test_latent_attention,
    test_mamba_scan,
    test_norms,
    test_windows_sinks_and_partial_rope,
)


def long_batches(device, page_size=PAGE):
    """Contexts long enough to be split between SMs, and more rows than there are SMs."""
    options = dict(device=device, page_size=page_size)
    return [
        make_batch([(9000, 1), (1, 1)], static=True, **options),
        make_batch([(1 + 2 * row, 1) for row in range(256)], static=True, **options),
        make_batch([(3000, 1), (7, 1), (0, 700), (2500, 300), (4000, 3)], **options),
    ]


@pytest.mark.parametrize(("heads", "kv_heads"), [*PUBLISHED_HEADS, (16, 16)])
def test_attention_on_long_rows(device, heads, kv_heads):
    Comparison(device, torch.bfloat16).attention(long_batches(device), heads, kv_heads, 128)


@pytest.mark.parametrize("heads", PUBLISHED_LATENT_HEADS)
def test_latent_attention_on_long_rows(device, heads):
    Comparison(device, torch.bfloat16).latent_attention(long_batches(device), heads)


@pytest.mark.parametrize(
    ("kind", "sizes", "token_width"),
    [("attention", (8, 2, 128), 2 * 2 * 128), ("latent_attention", (16,), 512 + 64)],
)
def test_pages_past_8_gib(device, kind, sizes, token_width):
    """There, a 16-bit element's index no longer fits 32 bits."""
    layers = 64
    first = 1 + 2**32 // (layers * PAGE * token_width)
    batches = [
        make_batch([(40, 1), (15, 1)], device, static=True, first_page=first),
        make_batch([(40, 1), (20, 30)], device, first_page=first),
    ]
    getattr(Comparison(device, torch.bfloat16, layers), kind)(batches, *sizes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 32, 2000])
@pytest.mark.parametrize(
    "sizes",
    [
        (64, 6, 2048, 1408, "swiglu"),
        (64, 6, 1536, 512, "swiglu"),
        (512, 22, 512, 640, "relu2"),
        (32, 4, 2880, 2880, "swiglu_oai", True),
        (128, 8, 2816, 704, "geglu"),
    ],
    ids=["DeepSeek-V2-Lite", "Granite", "Nemotron 3 Ultra, narrowed", "gpt-oss-20b", "Gemma 4"],
)
def test_experts_at_published_widths(device, dtype, tokens, sizes):
    Comparison(device, dtype).experts(tokens, *sizes)


@pytest.mark.parametrize(
    ("heads", "groups", "state_dim"),
    [(48, 1, 128), (64, 8, 128), (256, 8, 256)],
    ids=["Granite", "Nemotron 3 Nano", "Nemotron-H-56B"],
)
def test_mamba_at_published_widths(device, heads, groups, state_dim):
    comparison = Comparison(device, torch.bfloat16)
    batch = make_batch([(5, 1), (900, 1), (0, 1000), (70, 130)], device)
    comparison.norms(len(batch.tokens), 64 * heads)
    comparison.causal_conv(batch, 64 * heads + 2 * groups * state_dim)
    comparison.mamba_scan(batch, heads, groups, 64, state_dim)


@pytest.mark.parametrize("length", [300, 2500])
def test_kda_at_published_widths(device, length):
    """fla changes kernels past 1,024 chunks of 64 tokens, counted over all heads."""
    comparison = Comparison(device, torch.bfloat16)
    batch = make_batch([(5, 1), (900, 1), (0, length), (70, 130)], device)
    comparison.causal_conv(batch, 3 * 32 * 128, bias=False)
    comparison.delta_scan(batch, 32, 128)


@pytest.mark.parametrize("heads", [32, 48], ids=["Qwen3.5-35B-A3B", "Qwen3.5-27B"])
def test_the_gated_delta_net_at_published_widths(device, heads):
    batch = make_batch([(5, 1), (900, 1), (0, 1000), (70, 130)], device)
    Comparison(device, torch.bfloat16).gated_delta_scan(batch, 16, heads, 128)
