"""Paged attention on FlashInfer, which reads the pool's strided views in place.

A FlashInfer wrapper plans on the host and leaves its schedule in device buffers. A graph holds
those buffers' addresses, so each static batch size keeps a wrapper, planned before every replay.

The previous step may still be running during `prepare`. So everything that it uploads leaves from
fresh pinned memory, which torch doesn't reuse before the copy is done, and arrives in stream order.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from flashinfer.utils import is_sm90a_supported
from numpy.typing import NDArray
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.cuda import activations, rope
from baton.kernels.fused import HeadNorms
from baton.kernels.interface import E4M3, UNSCALED, AttentionShape, Batch, LatentShape, RowTable

logger = logging.getLogger(__name__)

SCRATCH_BYTES = 256 * 2**20
"""For the partial results of rows that are split along their context."""
MAX_STATIC_CONTEXT_TOKENS = 2**26
"""Summed over a static batch's rows: 256 rows of 256k tokens."""
MAX_PLAN_TOKENS = 16_000
"""An MLA plan holds 16,384 tiles: at most one for each token, and one more for each SM."""


def refusal(
    shape: AttentionShape | LatentShape, dtype: torch.dtype, capability: tuple[int, int]
) -> str | None:
    """Why this attention has no kernel that a graph can hold, or None if it has."""
    if capability < (8, 0):
        return "FlashInfer's kernels need an Ampere GPU or a later one"
    if dtype not in (torch.float16, torch.bfloat16) or shape.cache_dtype not in (dtype, E4M3):
        return f"FlashInfer doesn't take {dtype} queries with a {shape.cache_dtype} cache"
    if isinstance(shape, AttentionShape):
        if shape.head_dim not in (64, 128, 256, 512):
            return f"FlashInfer has no kernel for a head size of {shape.head_dim}"
    elif shape.rank not in (128, 256, 512) or shape.rope_dim != 64 or shape.heads > 128:
        widths = f"{shape.heads} heads on a latent of {shape.rank} + {shape.rope_dim}"
        return f"FlashInfer has no kernel for {widths}"
    return None


@dataclass(frozen=True, slots=True)
class PagedRows:
    """Consecutive rows with their pages end to end, as pinned int32 tensors."""

    starts: Tensor
    page_starts: Tensor
    pages: Tensor
    lengths: Tensor
    last_page_lengths: Tensor

    @classmethod
    def cut(cls, table: RowTable, tokens: slice, page_size: int) -> "PagedRows":
        """The rows of these tokens. One that goes on past them ends early, as a chunk would."""
        first = table.starts.searchsorted(tokens.start, "right") - 1
        last = table.starts.searchsorted(tokens.stop)
        whole = table.starts[first : last + 1]
        starts = whole.clip(tokens.start, tokens.stop)
        lengths = table.lengths[first:last] - (whole - starts)[1:]
        counts = -(-lengths // page_size)
        pages = table.pages[first:last, : counts.max()]
        return cls(
            pinned(starts - tokens.start),
            pinned(np.concatenate([[0], counts.cumsum()])),
            pinned(pages[np.arange(pages.shape[1]) < counts[:, None]]),
            pinned(lengths),
            pinned((lengths - 1) % page_size + 1),
        )


def pinned(array: NDArray[np.integer]) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()


def aligned(tensor: Tensor) -> Tensor:
    """FlashInfer loads 16 bytes at a time, and doesn't check that it may."""
    steps = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
    if tensor.stride(-1) != 1 or any(offset % 16 for offset in (tensor.data_ptr(), *steps)):
        raise ValueError(f"A view with strides {tensor.stride()} isn't aligned to 16 bytes.")
    return tensor


@contextmanager
def building() -> Iterator[None]:
    """Around a wrapper's first plan. That builds its kernels, which no request should wait for."""
    try:
        yield
    except (RuntimeError, FileNotFoundError) as error:
        logger.error("%s", error)
        cause = str(error).partition("\n")[0]
        raise SetupError(f"FlashInfer couldn't build its kernels: {cause}") from error


class PlannedAttention(ABC):
    """Plans a step. Decode rows and the others never share a wrapper: their tiles differ."""

    def __init__(self, page_size: int, dtype: torch.dtype, scratch: Tensor) -> None:
        self._page_size, self._dtype = page_size, dtype
        self._device = scratch.device
        self._fastest_backend = "fa3" if is_sm90a_supported(self._device) else "fa2"
        # One stream plans and runs the wrappers in turn, so they can share the large buffers.
        self._scratch = scratch
        self._static_pages = self._buffer(MAX_STATIC_CONTEXT_TOKENS // page_size)
        self._static: dict[tuple[int, int], Any] = {}
        self._eager: dict[tuple[bool, int], Any] = {}
        self._plans: list[tuple[Any, slice]] = []
        self._compile()

    @abstractmethod
    def _eager_wrapper(self, decodes: bool) -> Any: ...

    @abstractmethod
    def _static_wrapper(self, rows: int, width: int) -> Any: ...

    @abstractmethod
    def _plan(self, wrapper: Any, rows: PagedRows) -> None: ...

    def _buffer(self, length: int) -> Tensor:
        return torch.empty(length, dtype=torch.int32, device=self._device)

    def _compile(self) -> None:
        logger.info("Loading FlashInfer's kernels. The first start compiles them, for minutes.")
        zero_one = np.arange(2, dtype=np.int32)
        zero, one = zero_one[:1], zero_one[1:]
        padding = RowTable(starts=zero_one, lengths=one, pages=zero[None], slots=zero)
        with building():
            for decodes in (True, False):
                for wrapper, tokens in self._eager_plans(decodes, 0, 1):
                    self._plan(wrapper, PagedRows.cut(padding, tokens, self._page_size))

    def _eager_plans(self, decodes: bool, start: int, stop: int) -> Iterator[tuple[Any, slice]]:
        """These tokens in as few plans as hold them, each with a wrapper of its own."""
        for index, first in enumerate(range(start, stop, MAX_PLAN_TOKENS)):
            if (decodes, index) not in self._eager:
                self._eager[decodes, index] = self._eager_wrapper(decodes)
            yield self._eager[decodes, index], slice(first, min(first + MAX_PLAN_TOKENS, stop))

    def prepare(self, batch: Batch) -> None:
        count = len(batch.tokens)
        if batch.static:
            shape = len(batch.slots), batch.width
            if shape not in self._static:
                self._static[shape] = self._static_wrapper(len(batch.slots), batch.width)
            self._plans = [(self._static[shape], slice(0, count))]
        else:
            self._plans = [
                *self._eager_plans(True, 0, batch.decodes * batch.width),
                *self._eager_plans(False, batch.decodes * batch.width, count),
            ]
        for wrapper, tokens in self._plans:
            self._plan(wrapper, PagedRows.cut(batch.rows, tokens, self._page_size))


class FlashAttention(PlannedAttention):
    """Decode rows use the prefill wrapper too.

    FlashInfer's decode wrapper runs the same fa2 kernel on tensor cores, but it overwrites its one
    pinned plan buffer without waiting for the last upload. This wrapper has two, and waits.
    """

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, scratch: Tensor) -> None:
        self._shape = shape
        super().__init__(shape.page_size, dtype, scratch)

    def _eager_wrapper(self, decodes: bool) -> Any:
        # Only fa2 splits a long context and packs the heads that share a key, which decode needs.
        # fa3 has no 512-wide heads, and in a window too little work to earn a module of its own.
        # With an FP8 cache it takes only FP8 queries.
        shape = self._shape
        needs_fa2 = decodes or shape.head_dim > 256 or shape.window or shape.cache_dtype == E4M3
        backend = "fa2" if needs_fa2 else self._fastest_backend
        return BatchPrefillWithPagedKVCacheWrapper(self._scratch, "HND", backend=backend)

    def _static_wrapper(self, rows: int, width: int) -> Any:
        wrapper = BatchPrefillWithPagedKVCacheWrapper(
            self._scratch,
            "HND",
            use_cuda_graph=True,
            qo_indptr_buf=self._buffer(rows + 1),
            paged_kv_indptr_buf=self._buffer(rows + 1),
            paged_kv_indices_buf=self._static_pages,
            paged_kv_last_page_len_buf=self._buffer(rows),
            backend="fa2",
        )
        # A schedule takes 21 bytes a tile, for a tile a row or two for each SM. The default is
        # 8 MiB on the device and twice that pinned, for every batch size.
        schedule = torch.empty(2**16 + 128 * rows * width, dtype=torch.uint8, device=self._device)
        wrapper.reset_workspace_buffer(self._scratch, schedule)
        return wrapper

    def _plan(self, wrapper: Any, rows: PagedRows) -> None:
        shape = self._shape
        wrapper.plan(
            qo_indptr=rows.starts,
            paged_kv_indptr=rows.page_starts,
            # From the host, a static wrapper would copy these with a wait for the device.
            paged_kv_indices=rows.pages.to(self._device, non_blocking=True),
            paged_kv_last_page_len=rows.last_page_lengths,
            seq_lens=rows.lengths,
            num_qo_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim_qk=shape.head_dim,
            page_size=shape.page_size,
            causal=True,
            window_left=-1 if shape.window is None else shape.window - 1,
            sm_scale=shape.scale,
            q_data_type=self._dtype,
            kv_data_type=shape.cache_dtype,
            uniform_q_len=int(rows.starts[1]) if wrapper.is_cuda_graph_enabled else None,
        )

    def attend(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
        cache_scales: tuple[float, float] = UNSCALED,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        query = rope.append_keys_values(qkv, rotation, aligned(cache), batch, cache_scales, norms)
        out = torch.empty_like(query)
        key_scale, value_scale = cache_scales
        scales = {} if cache_scales == UNSCALED else {"k_scale": key_scale, "v_scale": value_scale}
        for wrapper, tokens in self._plans:
            run = partial(wrapper.run, query[tokens], cache.unbind(2), out=out[tokens], **scales)
            if sinks is None:
                run()
            else:  # A sink only adds to the softmax's denominator, so it needs no other module.
                result, log2_totals = run(return_lse=True)
                activations.apply_sinks(result, log2_totals, sinks)
        return out.flatten(1)
