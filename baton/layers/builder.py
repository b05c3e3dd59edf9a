"""Where a layer gets its weights, kernels and cache from, when it is made."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Literal, TypeVar

import torch
from torch import Tensor

from baton import huge_pages
from baton.cache.layout import Layout
from baton.errors import SetupError
from baton.kernels import interface
from baton.kernels.interface import Kernels, Matrix, Quantized
from baton.parallel import Group, Shard, Size, held

Use = Literal["linear", "matrix", "fp32"]
"""A `linear` weight goes to `Kernels.pack` as it is, so it may stay in FP8."""
Source = Callable[[str, tuple[Size, ...], Use], Tensor | Quantized]
"""Returns this rank's shard of the checkpoint's tensor, on the host, in the dtype for its use."""
Rule = Callable[[int], bool]
"""Whether a number of ranks will do."""

_Planned = interface.AttentionBackend | interface.LatentAttentionBackend
_Backend = TypeVar("_Backend", interface.AttentionBackend, interface.LatentAttentionBackend)
_ALIGNMENT = 128  # Ranks divide a width at FP8's blocks, if they can.


class Builder:
    """A place in the checkpoint's tree of names: `build / "mlp"` is one level down.

    Making a model is the only description of its weights. On a source of empty tensors, the same
    code yields the names and shapes to check a checkpoint against, and the memory that it needs.
    """

    def __init__(
        self,
        source: Source,
        kernels: Kernels,
        page_size: int,
        kv_dtype: torch.dtype,
        group: Group,
        with_mtp: bool,
    ) -> None:
        self.kernels, self.group = kernels, group
        self.page_size = page_size
        self.kv_dtype = kv_dtype
        self.with_mtp = with_mtp
        """Whether to load the multi-token prediction layer, if the family has one."""
        self.layout = Layout()
        self.planned: dict[_Planned, int | None] = {}
        """The kernels that have host work to do before each step, and their windows."""
        self.rules: list[Rule] = []
        self.attention = cache(lambda shape: self._plan(kernels.attention(shape), shape.window))
        self.latent_attention = cache(lambda shape: self._plan(kernels.latent_attention(shape)))
        self._source = source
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

    def fp32(self, name: str, *shape: Size) -> Tensor:
        """A small tensor that keeps full precision: a norm's weight, a bias, a router."""
        return self._tensor(name, shape, "fp32").to(self.kernels.device)

    def weight(self, name: str, *shape: Size) -> Tensor:
        """Weights on the host, to be cut up or padded."""
        return self._tensor(name, shape, "matrix")

    def fused(self, outputs: Mapping[str, Size], inputs: Size) -> Tensor | Quantized:
        """The weights of several linear layers that share their input, as one."""
        weights: Iterator[Tensor | Quantized] = (
            self._source(f"{self._prefix}{name}.weight", (size, inputs), "linear")
            for name, size in outputs.items()
        )
        first = next(weights)
        if len(outputs) == 1:
            return first
        if isinstance(first, Quantized):
            rest = list(weights)
            fp8 = [weight for weight in (first, *rest) if isinstance(weight, Quantized)]
            if len(fp8) == len(outputs):
                data, scales = torch.cat([w.data for w in fp8]), torch.cat([w.scales for w in fp8])
                return Quantized(data, scales, first.block)
            weights = iter(rest)
            first = first.widen()
        sizes = [held(size) for size in outputs.values()]
        whole = first.new_empty(sum(sizes), held(inputs))
        for place, weight in zip(whole.split(sizes), chain([first], weights), strict=True):
            place.copy_(weight.widen() if isinstance(weight, Quantized) else weight)
        return whole

    def stack(self, numbers: range, weight_of: Callable[[int], Tensor | Quantized]) -> Matrix:
        """Equal matrices as one. They are read in turn, so that no second copy builds up."""
        matrices = (self.kernels.pack(weight_of(number)) for number in numbers)
        first = next(matrices)
        shape = (len(numbers), *first.data.shape)
        data = huge_pages.empty(shape, first.data.dtype, first.data.device)
        scales = []
        for place, matrix in zip(data, chain([first], matrices), strict=True):
            if (matrix.scales is None) != (first.scales is None):
                raise SetupError(f"only some of {self._prefix}* are FP8, and they must all agree")
            place.copy_(matrix.data)
            if matrix.scales is not None:
                scales.append(matrix.scales)
        return replace(first, data=data, scales=torch.stack(scales) if scales else None)

    def _tensor(self, name: str, shape: tuple[Size, ...], use: Use) -> Tensor:
        tensor = self._source(self._prefix + name, shape, use)
        assert isinstance(tensor, Tensor)
        return tensor

    def _plan(self, kernel: _Backend, window: int | None = None) -> _Backend:
        self.planned[kernel] = window
        return kernel
