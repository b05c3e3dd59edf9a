"""Kernel by kernel against `reference`: the CPU's cases, then sizes that only a GPU can run."""

import pytest
import torch

from tests.baton.kernels.cuda.comparisons import PAGE, Comparison, make_batch
from tests.baton.kernels.cuda.test_kernels import (  # noqa: F401
    test_attention,
    test_causal_conv,
    test_experts,
    test_latent_attention,
    test_mamba_scan,
    test_norms,
)


def long_batches(device):
    """Contexts long enough to be split between SMs, and more rows than there are SMs."""
    return [
        make_batch([(9000, 1), (1, 1)], device, static=True),
        make_batch([(1 + 2 * row, 1) for row in range(256)], device, static=True),
        make_batch([(3000, 1), (7, 1), (0, 700), (2500, 300), (4000, 3)], device),
    ]


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (32, 2), (16, 16)])
def test_attention_on_long_rows(device, heads, kv_heads):
    Comparison(device, torch.bfloat16).attention(long_batches(device), heads, kv_heads, 128)


@pytest.mark.parametrize("heads", [16, 128])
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
def test_experts_at_published_widths(device, dtype, tokens):
    Comparison(device, dtype).experts(tokens, 64, 6, 2048, 1408, "swiglu")


def test_recurrent_layers_at_published_widths(device):
    comparison = Comparison(device, torch.bfloat16)
    batch = make_batch([(5, 1), (900, 1), (0, 1000), (70, 130)], device)
    comparison.norms(len(batch.tokens), 4096)
    comparison.causal_conv(batch, 6144)
    comparison.mamba_scan(batch, 64, 8, 64, 128)
