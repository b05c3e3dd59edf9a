"""Static MLA steps on Blackwell, with FlashInfer's TRT-LLM kernel.

It has no plan: it finds each row's pages in a dense table. It reads whole tiles of keys and gives
no weight to those past a row's end, which lets a NaN there through. So the rest of a row's last
page is cleared first, and that page also fills the rest of the row's line in the table.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import logging
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from flashinfer.mla import trtllm_batch_decode_with_kv_cache_mla
from flashinfer.utils import get_device_sm_count, get_trtllm_gen_multi_ctas_kv_counter_bytes
from torch import Tensor

from baton.kernels.cuda.attention import pinned
from baton.kernels.cuda.fp8_cache import for_triton
from baton.kernels.cuda.latent_attention import FlashLatentAttention
from baton.kernels.fused import Norm
from baton.kernels.interface import E4M3, Batch, LatentShape
from baton.kernels.reference.attention import narrow

logger = logging.getLogger(__name__)

TRTLLM_CARDS = ((10, 0), (10, 3))
TILE_TOKENS = 128


def with_trtllm(
    others: FlashLatentAttention, shape: LatentShape, dtype: torch.dtype, scratch: Tensor
) -> "FlashLatentAttention | TrtllmLatentAttention":
    """For a card that has the kernel. Where it can't serve, `others` takes static steps too."""
    if shape.page_size not in (32, 64):
        reason = f"it needs --block-size 32 or 64, not {shape.page_size}"
    elif dtype != torch.bfloat16:
        reason = "it needs --dtype bfloat16"
    elif shape.rank not in (256, 512):
        reason = f"it takes no latent of {shape.rank}"
    else:
        kernel = TrtllmLatentAttention(others, shape, scratch)
        try:
            kernel.load()
            return kernel
        except (RuntimeError, AssertionError, OSError) as error:  # Its code is a download.
            reason = "it didn't load: " + str(error).partition("\n")[0].rstrip(".")
    logger.warning("MLA decodes without the TRT-LLM kernel, since %s.", reason)
    return others


@dataclass(frozen=True, slots=True)
class _Tables:
    """What the graphs of one batch shape read."""

    pages: Tensor  # [rows, columns]
    lengths: Tensor  # [rows]
    counters: Tensor
    """The kernel's semaphores. It leaves them at zero."""


class TrtllmLatentAttention:
    def __init__(self, others: FlashLatentAttention, shape: LatentShape, scratch: Tensor) -> None:
        self._others, self._shape, self._scratch = others, shape, scratch
        self._columns = self._columns_for(shape.max_model_len + TILE_TOKENS)  # Room for drafts.
        self._pages = scratch.new_zeros(0, self._columns, dtype=torch.int32)
        self._tables: dict[tuple[int, int], _Tables] = {}

    def load(self) -> None:
        """Launch it once, so that a failure comes while there is still a choice."""
        shape, tables = self._shape, self._tables_for(1, 1)
        entries = self._others.heads + shape.page_size, shape.rank + shape.rope_dim
        zeros = self._scratch.new_zeros(entries, dtype=shape.cache_dtype)
        query, page = zeros.tensor_split([self._others.heads])
        self._launch(query[None, None], page[None, None], tables, 1.0, 1.0)

    def prepare(self, batch: Batch) -> None:
        if not batch.static:
            self._others.prepare(batch)
            return
        rows, tables = batch.rows, self._tables_for(len(batch.slots), batch.width)
        last = (rows.lengths[:, None] - 1) // self._shape.page_size
        columns = np.arange(self._columns_for(int(rows.lengths.max())))
        pages = pinned(np.take_along_axis(rows.pages, np.minimum(columns, last), axis=1))
        tables.pages[:, : len(columns)] = pages.to(self._scratch.device, non_blocking=True)
        tables.lengths.copy_(pinned(rows.lengths), non_blocking=True)

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float = 1.0,
        norm: Norm | None = None,
    ) -> Tensor:
        inputs = query, query_rope, latent, key_rope, rotation, cache, batch, cache_scale, norm
        if not batch.static:
            return self._others.attend(*inputs)
        shape, rows = self._shape, len(batch.slots)
        tables = self._tables[rows, batch.width]
        query = torch.cat(self._others.append(*inputs), dim=-1)
        _clear_last_pages[(rows,)](
            for_triton(cache), tables.pages, tables.lengths, cache.stride(0), self._columns,
            shape.page_size, cache.shape[-1], 4096,
        )  # fmt: skip
        query_scale = 1.0
        if cache.dtype == E4M3:  # The queries must be FP8 too. Keys past its range have small ones.
            query_scale = min(1.0, 1 / cache_scale)
            query = narrow(query, E4M3, query_scale)
        query = query.unflatten(0, (rows, batch.width))
        out = self._launch(query, cache, tables, query_scale, cache_scale)
        return out.flatten(0, 1)[:, : shape.heads]

    def _columns_for(self, tokens: int) -> int:
        return triton.cdiv(tokens, TILE_TOKENS) * TILE_TOKENS // self._shape.page_size

    def _tables_for(self, rows: int, width: int) -> _Tables:
        if (rows, width) not in self._tables:
            if rows > len(self._pages):  # Steps run in turn, so they share the largest so far.
                self._pages = self._pages.new_zeros(triton.next_power_of_2(rows), self._columns)
            processors = get_device_sm_count(self._scratch.device)
            size = get_trtllm_gen_multi_ctas_kv_counter_bytes(
                rows * width, self._others.heads, processors
            )
            self._tables[rows, width] = _Tables(
                self._pages[:rows], self._pages.new_ones(rows), self._scratch.new_zeros(size)
            )
        return self._tables[rows, width]

    def _launch(
        self, query: Tensor, cache: Tensor, tables: _Tables, query_scale: float, cache_scale: float
    ) -> Tensor:
        """[rows, width, heads, rank + rope_dim] -> [rows, width, heads, rank], causally."""
        shape = self._shape
        return trtllm_batch_decode_with_kv_cache_mla(
            query=query,
            kv_cache=cache,
            workspace_buffer=self._scratch,
            qk_nope_head_dim=shape.rank // 4,  # Required, but this back end doesn't read it.
            kv_lora_rank=shape.rank,
            qk_rope_head_dim=shape.rope_dim,
            block_tables=tables.pages,
            seq_lens=tables.lengths,
            max_seq_len=self._columns * shape.page_size,
            bmm1_scale=shape.scale * query_scale * cache_scale,
            bmm2_scale=cache_scale,
            multi_ctas_kv_counter_buffer=tables.counters,
            backend="trtllm-gen",
        )


@triton.jit
def _clear_last_pages(
    cache, pages, lengths, cache_page, columns,
    PAGE: tl.constexpr, ENTRY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From each row's end on."""
    row = tl.program_id(0)
    last = tl.load(lengths + row) - 1
    page = cache + tl.load(pages + row * columns + last // PAGE).to(tl.int64) * cache_page
    for first in range((last % PAGE + 1) * ENTRY, PAGE * ENTRY, BLOCK):
        place = first + tl.arange(0, BLOCK)
        tl.store(page + place, 0, place < PAGE * ENTRY)
