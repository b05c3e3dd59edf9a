"""MLA decode alone, on an engine's pool, against the card's copy bandwidth."""

from collections.abc import Iterator

import numpy as np
import torch

from baton.engine.graphs import CudaGraphs
from baton.kernels.interface import Batch, LatentShape, RowTable
from benchmarks.gpu import card
from benchmarks.gpu.model import random_engine
from benchmarks.gpu.workload import PAGE_SIZE, Figure, Workload

TARGET = 0.8


def cache_bytes(work: Workload) -> int:
    """What a step must read: each token's latent and rotary key, once in each layer."""
    model = work.model
    tokens = work.mla_batch * work.long_context
    width = model["kv_lora_rank"] + model["qk_rope_head_dim"]
    return tokens * width * torch.bfloat16.itemsize * model["num_hidden_layers"]


def _scattered_batch(rows: int, context: int, device: torch.device) -> Batch:
    """Pages lie anywhere in the pool, as they do in a busy worker."""
    pages = 1 + torch.randperm(rows * -(-context // PAGE_SIZE)).view(rows, -1)
    zeros = torch.zeros(rows, dtype=torch.int64, device=device)
    last = context - 1
    starts = np.arange(rows + 1, dtype=np.int32)
    lengths = np.full(rows, context, np.int32)
    table = RowTable(starts, lengths, pages.int().numpy(), np.zeros(rows, np.int32))
    places = pages[:, -1].contiguous().to(device), zeros + last % PAGE_SIZE
    return Batch(zeros, zeros + last, *places, zeros, table, decodes=rows, static=True)


def measure(work: Workload) -> Iterator[Figure]:
    rows, context, model, dtype = work.mla_batch, work.long_context, work.model, torch.bfloat16
    heads, rank, rope = (
        model[key] for key in ("num_attention_heads", "kv_lora_rank", "qk_rope_head_dim")
    )
    shapes = (heads, rank), (heads, rope), (rank,), (rope,)
    query, query_rope, latent, key_rope = (
        torch.randn(rows, *shape, dtype=dtype, device=work.device) for shape in shapes
    )
    batch = _scattered_batch(rows, context, work.device)
    with random_engine(work, rows, context) as engine:
        scale = (rank + rope) ** -0.5
        shape = LatentShape(heads, rank, rope, True, scale, PAGE_SIZE, dtype, context)
        kernel = engine.model.kernels.latent_attention(shape)
        forward = engine.model.context(batch, engine.pools.views)

        def every_layer() -> None:
            for cache in forward.cache:
                kernel.attend(query, query_rope, latent, key_rope, forward.rotation, cache, batch)

        kernel.prepare(batch)
        every_layer()
        graphs = CudaGraphs()
        graphs.capture("mla", every_layer)
        rate = cache_bytes(work) / card.seconds_per_call(work, lambda: graphs.replay("mla"))
    limit = card.copy_bandwidth(work)
    basis = f"{rate / 1e9:,.0f} of a copy's {limit / 1e9:,.0f} GB/s"
    yield Figure(f"MLA decode, batch {rows}, context {context:,}", rate / limit, basis, TARGET)
