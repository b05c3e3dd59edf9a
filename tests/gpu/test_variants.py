"""Attention as published models vary it. These come last: a module not in the kit takes minutes."""

import pytest
import torch

from tests.baton.kernels.cuda.comparisons import PUBLISHED_VARIANTS, Comparison
from tests.gpu.test_kernels import long_batches


@pytest.mark.parametrize("name", PUBLISHED_VARIANTS)
def test_attention_on_long_rows(device, name):
    sizes, options = PUBLISHED_VARIANTS[name]
    Comparison(device, torch.bfloat16).attention(long_batches(device), *sizes, **options)
