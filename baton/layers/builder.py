"""Where a layer gets its weights, kernels and cache from, when it is made."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from baton import huge_pages
from baton.cache.layout import Layout
from baton.errors import SetupError
from baton.kernels.fused import MlaBackend, NormedAttentionBackend
from baton.kernels.interface import Kernels, Matrix
from baton.kernels.quantized import Quantized, Weight
from baton.layers.page_table import PageTablePlanner
from baton.parallel import Mesh, Shard, Size

Use = Literal["linear", "transposed", "embedding", "matrix", "fp32", "indices"]
"""The first three may be quantized. A `transposed` one is asked for as [..., inputs, outputs],
as checkpoints have it, and comes as [..., outputs, inputs]."""
Source = Callable[[str, tuple[Size, ...], Use], Weight]
"""Returns this rank's shard of the checkpoint's tensor, on the host, in the form for its use."""
KvScales = Callable[[str, int], tuple[float, float]]
"""What a layer's cached keys and values are to be multiplied by, given its prefix and KV heads."""
Rule = Callable[[int], bool]
"""Whether a number of ranks will do for an attention group."""

_Planned = NormedAttentionBackend | MlaBackend | PageTablePlanner
_Backend = TypeVar("_Backend", bound=_Planned)
_ALIGNMENT = 128  # Ranks divide a width at quantization's blocks, if they can.


def _form(weight: Weight) -> object:
    return weight.encoding if isinstance(weight, Quantized) else weight.dtype


def _join(weights: list[Any]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    return Quantized.cat(weights) if isinstance(weights[0], Quantized) else torch.cat(weights)


class Builder:
    """A place in the checkpoint's tree of names: `build / "mlp"` is one level down.

    Making a model is the only description of its weights. On a source of empty tensors, the same
    code yields the names and shapes to check a checkpoint against, and the memory that it needs.
    """

    def __init__(
        self,
        source: Source,
        kv_scales: KvScales,
        kernels: Kernels,
        max_model_len: int,
        page_size: int,
        kv_dtype: torch.dtype,
        mesh: Mesh,
        with_mtp: bool,
    ) -> None:
        self.kernels, self.mesh, self.group = kernels, mesh, mesh.attention
        self.max_model_len, self.page_size = max_model_len, page_size
        self.kv_dtype = kv_dtype
        self.with_mtp = with_mtp
        """Whether to load the multi-token prediction layer, if the family has one."""
        self.layout = Layout()
        self.planned: dict[_Planned, int | None] = {}
        """The kernels that have host work to do before each step, and their windows."""
        self.rules: list[Rule] = []
        self.expert_counts: list[int] = []
        self.expert_load = cache(lambda: torch.zeros(1, dtype=torch.int64, device=kernels.device))
        """How many times any layer has sent a token to one of this attention group's experts."""
        self.attention = cache(
            lambda shape: self._plan(kernels.normed_attention(shape), shape.window)
        )
        self.mla = cache(lambda *sizes: self._plan(kernels.mla(*sizes)))
        self.page_table = cache(
            lambda windowed: self._plan(
                PageTablePlanner(windowed, page_size, max_model_len, kernels.device)
            )
        )
        self._source, self._kv_scales = source, kv_scales
        self._prefix = ""

    def __truediv__(self, name: str | int) -> "Builder":
        child = copy.copy(self)
        child._prefix = f"{self._prefix}{name}."
        return child

    def heads(self, count: int, shared: bool = False) -> Shard:
        """This rank's equal shard. If heads can be `shared`, several ranks may hold one head."""
        self.rules.append(lambda ranks: count % ranks == 0 or (shared and ranks % count == 0))
        first = self.group.rank * count // self.group.size
        return Shard(count, (range(first, first + max(1, count // self.group.size)),))

    def spread(self, count: int) -> Shard:
        """This rank's shard of an axis that needn't divide evenly."""
        self.rules.append(lambda ranks: ranks <= count)
        rank, ranks = self.group.rank, self.group.size
        unit = _ALIGNMENT if count % _ALIGNMENT == 0 and count >= _ALIGNMENT * ranks else 1
        units = count // unit
        return Shard(units, (range(rank * units // ranks, (rank + 1) * units // ranks),)) * unit

    def experts(self, count: int) -> Shard:
        """This rank's, of those that are spread over the whole worker."""
        self.expert_counts.append(count)
        rank, ranks = self.mesh.rank, self.mesh.size
        return Shard(count, (range(rank * count // ranks, (rank + 1) * count // ranks),))

    def fp32(self, name: str, *shape: Size) -> Tensor:
        """A small tensor that keeps full precision: a norm's weight, a bias, a router."""
        return self._tensor(name, shape, "fp32").to(self.kernels.device)

    def indices(self, name: str, *shape: Size, below: int) -> Tensor:
        """A table of whole numbers, in int64."""
        table = self._tensor(name, shape, "indices")
        if table.min() < 0 or table.max() >= below:
            raise SetupError(f"{self._prefix}{name} has a number outside 0 to {below - 1}")
        return table.to(self.kernels.device)

    def weight(self, name: str, *shape: Size) -> Tensor:
        """Weights on the host, to be cut up or padded."""
        return self._tensor(name, shape, "matrix")

    def linear(self, name: str, *shape: Size, use: Use = "linear") -> Weight:
        """Weights on the host, of which only whole rows may be taken."""
        return self._source(self._prefix + name, shape, use)

    def fused(self, outputs: Mapping[str, Size], inputs: Size) -> Iterator[Weight]:
        """Of linear layers that share their input. Neighbours in the same form are joined."""
        weights = (self.linear(f"{name}.weight", size, inputs) for name, size in outputs.items())
        for _, run in groupby(weights, key=_form):
            yield _join(list(run))

    def stack(self, numbers: range, weight_of: Callable[[int], Weight]) -> Matrix:
        """Equal matrices as one. They are read in turn, so that no second copy builds up."""
        stacks: dict[str, Tensor] = {}
        for place, number in enumerate(numbers):
            matrix = self.kernels.pack(weight_of(number))
            for part in ("data", "scales", "row_scales"):
                if (tensor := getattr(matrix, part)) is None:
                    continue
                if part not in stacks:
                    shape = (len(numbers), *tensor.shape)
                    stacks[part] = huge_pages.empty(shape, tensor.dtype, tensor.device)
                stacks[part][place] = tensor
        scales, row_scales = stacks.get("scales"), stacks.get("row_scales")
        return replace(matrix, data=stacks["data"], scales=scales, row_scales=row_scales)

    def kv_scales(self, kv_heads: int) -> tuple[float, float]:
        """For this attention layer's cached keys and values. Both are 1 unless the cache is FP8."""
        return self._kv_scales(self._prefix, kv_heads)

    def _tensor(self, name: str, shape: tuple[Size, ...], use: Use) -> Tensor:
        tensor = self._source(self._prefix + name, shape, use)
        assert isinstance(tensor, Tensor)
        return tensor

    def _plan(self, kernel: _Backend, window: int | None = None) -> _Backend:
        self.planned[kernel] = window
        return kernel
