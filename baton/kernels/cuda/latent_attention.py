"""MLA for rows of any length: on FlashInfer, or on Triton for an FP8 cache that it can't read."""

from typing import Any

import torch
import torch.nn.functional as F
from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata
from torch import Tensor

from baton.kernels.cuda import attention, rope
from baton.kernels.cuda.attention import PagedRows, PlannedAttention, aligned
from baton.kernels.cuda.fp8_mla import Fp8LatentPlan
from baton.kernels.fused import Norm
from baton.kernels.interface import E4M3, Batch, LatentShape


def for_any_rows(
    shape: LatentShape, dtype: torch.dtype, capability: tuple[int, int], scratch: Tensor
) -> "FlashLatentAttention":
    reads_fp8 = capability == (9, 0) and dtype == torch.bfloat16 and shape.rank == 512
    if shape.cache_dtype == E4M3 and not reads_fp8:
        return TritonLatentAttention(shape, dtype, scratch)
    return FlashLatentAttention(shape, dtype, scratch)


class FlashLatentAttention(PlannedAttention):
    def __init__(self, shape: LatentShape, dtype: torch.dtype, scratch: Tensor) -> None:
        self._shape = shape
        # A tile holds 64 or 128 (token, head) pairs. Where one ends inside a token, FlashInfer
        # refuses some lengths, so the heads are padded to a power of two.
        self.heads = 1 << (shape.heads - 1).bit_length()
        super().__init__(shape.page_size, dtype, scratch)

    def _eager_wrapper(self, decodes: bool) -> Any:
        return BatchMLAPagedAttentionWrapper(self._scratch, backend=self._fastest_backend)

    def _static_wrapper(self, rows: int, width: int) -> Any:
        return BatchMLAPagedAttentionWrapper(
            self._scratch,
            use_cuda_graph=True,
            qo_indptr=self._buffer(rows + 1),
            kv_indptr=self._buffer(rows + 1),
            kv_indices=self._static_pages,
            kv_len_arr=self._buffer(rows),
            backend=self._fastest_backend,
        )

    def _plan(self, wrapper: Any, rows: PagedRows) -> None:
        shape = self._shape
        wrapper.plan(
            metadata=MLAPlanMetadata.csr(rows.starts, rows.page_starts, rows.pages, rows.lengths),
            num_heads=self.heads,
            head_dim_ckv=shape.rank,
            head_dim_kpe=shape.rope_dim,
            page_size=shape.page_size,
            causal=True,
            sm_scale=shape.scale,
            q_data_type=self._dtype,
            kv_data_type=shape.cache_dtype,
            scale_mode="kv-per-tensor" if shape.cache_dtype == E4M3 else "default",
            query_layout="split",
        )

    def _run(
        self, wrapper: Any, queries: tuple[Tensor, Tensor], cache: Tensor, scale: float, out: Tensor
    ) -> None:
        scales = {"ckv_scale": scale, "kpe_scale": scale} if cache.dtype == E4M3 else {}
        wrapper.run(query=queries, kv_cache=cache, out=out, **scales)

    def append(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float,
        norm: Norm | None,
    ) -> tuple[Tensor, Tensor]:
        """Write to the cache. Returns both parts of the queries, padded and rotated."""
        if len(query) > attention.MAX_PLAN_TOKENS:
            # It may be stored head by head, and FlashInfer finds a head with 32-bit arithmetic.
            query = query.contiguous()
        if extra := self.heads - self._shape.heads:
            query, query_rope = (F.pad(q, (0, 0, 0, extra)) for q in (query, query_rope))
        return aligned(query), rope.append_latents(
            query_rope, latent, key_rope, rotation, aligned(cache), batch,
            self._shape.interleaved, cache_scale, norm,
        )  # fmt: skip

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
        query, query_rope = self.append(
            query, query_rope, latent, key_rope, rotation, cache, batch, cache_scale, norm
        )
        out = query.new_empty(query.shape)
        for wrapper, tokens in self._plans:
            queries = (query[tokens], query_rope[tokens])
            self._run(wrapper, queries, cache[:, 0], cache_scale, out[tokens])
        return out[:, : self._shape.heads]


class TritonLatentAttention(FlashLatentAttention):
    def _compile(self) -> None:
        """Triton compiles at a launch, and the engine's warm-up makes those."""

    def _eager_wrapper(self, decodes: bool) -> Any:
        return Fp8LatentPlan(self._shape, self.heads, self._device)

    def _static_wrapper(self, rows: int, width: int) -> Any:
        buffers = [*map(self._buffer, (rows + 1, rows + 1, rows)), self._static_pages]
        return Fp8LatentPlan(self._shape, self.heads, self._device, buffers)

    def _plan(self, wrapper: Any, rows: PagedRows) -> None:
        wrapper.plan(rows)

    def _run(
        self, wrapper: Any, queries: tuple[Tensor, Tensor], cache: Tensor, scale: float, out: Tensor
    ) -> None:
        wrapper.run(*queries, cache, scale, out)
