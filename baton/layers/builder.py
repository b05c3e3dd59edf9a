"""Where a layer gets its weights, kernels and cache from, when it is made."""

import copy
import functools
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from baton.cache.layout import Layout
from baton.kernels.interface import (
    Attention,
    AttentionShape,
    Kernels,
    LatentAttention,
    LatentShape,
    Matrix,
)

Use = Literal["matrix", "fp32"]
Source = Callable[[str, tuple[int, ...], Use], Tensor]
"""Returns the checkpoint's tensor of that name and shape, on the host, in the dtype for its use."""


class Builder:
    """A place in the checkpoint's tree of names: `build / "mlp"` is one level down.

    Making a model is the only description of its weights. On a source of empty tensors, the same
    code yields the names and shapes to check a checkpoint against, and the memory that it needs.
    """

    def __init__(
        self, source: Source, kernels: Kernels, page_size: int, kv_dtype: torch.dtype
    ) -> None:
        self.kernels = kernels
        self.page_size = page_size
        self.kv_dtype = kv_dtype
        self.layout = Layout()
        self.planned: list[Attention | LatentAttention] = []
        """The kernels that have host work to do before each step."""
        self.attention = functools.cache(self._attention)
        self.latent_attention = functools.cache(self._latent_attention)
        self._source = source
        self._prefix = ""

    def __truediv__(self, name: str | int) -> "Builder":
        child = copy.copy(self)
        child._prefix = f"{self._prefix}{name}."
        return child

    def fp32(self, name: str, *shape: int) -> Tensor:
        """A small tensor that keeps full precision: a norm's weight, a bias, a router."""
        return self._source(self._prefix + name, shape, "fp32").to(self.kernels.device)

    def weight(self, name: str, *shape: int) -> Tensor:
        """Weights on the host, to be cut up for `stack`."""
        return self._source(self._prefix + name, shape, "matrix")

    def fused(self, outputs: Mapping[str, int], inputs: int) -> Tensor:
        """The weights of several linear layers that share their input, as one."""
        parts = (self.weight(f"{name}.weight", size, inputs) for name, size in outputs.items())
        first = next(parts)
        if len(outputs) == 1:
            return first
        whole = first.new_empty(sum(outputs.values()), inputs)
        for place, part in zip(
            whole.split([*outputs.values()]), chain([first], parts), strict=True
        ):
            place.copy_(part)
        return whole

    def stack(self, count: int, weight_of: Callable[[int], Tensor]) -> Matrix:
        """Equal matrices as one. They are read in turn, so that no second copy builds up."""
        first = self.kernels.pack(weight_of(0))
        data = first.data.new_empty((count, *first.data.shape))
        data[0] = first.data
        for index in range(1, count):
            data[index] = self.kernels.pack(weight_of(index)).data
        return Matrix(data, first.outputs, first.inputs)

    def _attention(self, shape: AttentionShape) -> Attention:
        self.planned.append(kernel := self.kernels.attention(shape))
        return kernel

    def _latent_attention(self, shape: LatentShape) -> LatentAttention:
        self.planned.append(kernel := self.kernels.latent_attention(shape))
        return kernel
