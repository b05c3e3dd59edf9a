"""The sparse kernels compile at the published sizes, and fit a card's shared memory."""

import pytest
import torch

from baton.kernels.interface import E4M3
from baton.kernels.sparse import StreamMixing
from tests.baton.kernels.cuda.comparisons import make_batch
from tests.baton.kernels.cuda.simulator import BLACKWELL, HOPPER, triton_launches
from tests.baton.kernels.cuda.sparse_comparisons import (
    PUBLISHED_ATTENTION,
    PUBLISHED_INDEXERS,
    SparseComparison,
)

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

KERNELS = {
    "_rotate", "_write_keys", "_pool_keys", "_score_keys", "_select_keys", "_attend_to_keys",
    "_merge_splits", "_read_streams", "_write_streams",
}  # fmt: skip
LEAST_SHARED_BYTES = 99 * 1024
"""Of any card from Ampere on."""


@pytest.mark.parametrize(
    ("capability", "cache_dtype", "model", "pool"),
    [
        (HOPPER, torch.bfloat16, "DeepSeek-V3.2", (128, 512, 512)),
        (BLACKWELL, E4M3, "DeepSeek-V4", (4, 1024, 512)),
    ],
    ids=["Hopper", "Blackwell"],
)
def test_every_kernel_compiles(device, monkeypatch, capability, cache_dtype, model, pool):
    compiled = triton_launches.compile_only(monkeypatch, capability)
    wide = SparseComparison(device, torch.bfloat16)
    narrow, cuda = SparseComparison(device, torch.bfloat16, cache_dtype), wide.cuda
    batch = make_batch([(5, 1)], device, static=True)

    cuda.attend_keys(*narrow.attention_inputs(batch, *PUBLISHED_ATTENTION[model], sinks=True))
    heads, dim, count, every = PUBLISHED_INDEXERS[model]
    cuda.choose_keys(*wide.index_inputs(batch, heads, dim, every, wide.fp32), count)
    cuda.rotate(wide.random(1, heads, 64), wide.fp32(1, 2, 32), interleaved=every > 1)
    cuda.write_keys(wide.random(1, 512), narrow.empty_keys(batch, 512, every))
    group, width, dim = pool
    cuda.pool_keys(wide.empty_keys(batch, 2 * width), wide.fp32(group, width), dim)
    streams, mixing = wide.random(1, 4, 7168).contiguous(), StreamMixing(1e-6, 1e-6, 20)
    cuda.write_streams(
        streams, *cuda.read_streams(streams, wide.fp32(1, 24), wide.fp32(24), mixing)
    )

    assert {kernel.name for kernel in compiled if kernel.asm["cubin"]} == KERNELS
    assert max(kernel.metadata.shared for kernel in compiled) <= LEAST_SHARED_BYTES
