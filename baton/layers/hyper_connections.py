"""Manifold-constrained hyper-connections (mHC): several residual streams, mixed at each block."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.sparse import StreamMixing
from baton.layers.basic import ForwardContext
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block


@dataclass(frozen=True, slots=True)
class Streams:
    count: int
    hidden: int
    mixing: StreamMixing

    def copies(self, x: Tensor) -> Tensor:
        return x[:, None].repeat(1, self.count, 1)


class HyperConnection:
    """From a token's streams: how a block reads them, how it adds to them, and how they mix."""

    def __init__(self, build: Builder, name: str, streams: Streams, writes: bool = True) -> None:
        """A model's last one only reads."""
        self.kernels, self._mixing = build.kernels, streams.mixing
        count = streams.count
        sizes = [count, count, count * count] if writes else [count]
        matrix = build.fp32(f"{name}_fn", sum(sizes), count * streams.hidden)
        for part, gain in zip(
            matrix.split(sizes), build.fp32(f"{name}_scale", len(sizes)), strict=True
        ):
            part *= gain
        unused = (2 + count) * count - sum(sizes)
        self._matrix = F.pad(matrix, (0, 0, 0, unused))
        self._bias = F.pad(build.fp32(f"{name}_base", sum(sizes)), (0, unused))

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The block's input, and the weights for `write_streams`."""
        logits = F.linear(streams.flatten(1).float(), self._matrix)
        return self.kernels.read_streams(streams, logits, self._bias, self._mixing)


class HyperStack:
    """[tokens, streams, hidden], through each block in turn."""

    def __init__(self, build: Builder, blocks: Sequence[tuple[HyperConnection, Block]]) -> None:
        self.kernels, self._sum, self._blocks = build.kernels, build.group.sum, blocks

    def __call__(self, streams: Tensor, context: ForwardContext) -> Tensor:
        for connection, block in self._blocks:
            x, weights = connection(streams)
            y = self._sum(block.mixer(block.norm(x), context))
            streams = self.kernels.write_streams(streams, y, weights)
        return streams
