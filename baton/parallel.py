"""A rank's shard of an axis, a group of ranks, and the mesh of groups that is a worker."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Shard:
    """The ranges that one rank holds of an axis of `total` entries."""

    total: int
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, size: "Size") -> "Shard":
        return size if isinstance(size, Shard) else cls(size, (range(size),))

    @property
    def size(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def start(self) -> int:
        return self.ranges[0].start

    def __mul__(self, width: int) -> "Shard":
        """Each entry becomes `width` of them, as a head becomes its dimensions."""
        ranges = tuple(range(run.start * width, run.stop * width) for run in self.ranges)
        return Shard(self.total * width, ranges)

    def __add__(self, other: "Shard") -> "Shard":
        """Two axes side by side."""
        ranges = list(self.ranges)
        for run in other.ranges:
            start, stop = run.start + self.total, run.stop + self.total
            if ranges[-1].stop == start:
                start = ranges.pop().start
            ranges.append(range(start, stop))
        return Shard(self.total + other.total, tuple(ranges))


Size = int | Shard
"""A plain number is an axis that every rank holds whole."""


def held(size: Size) -> int:
    return size if isinstance(size, int) else size.size


def whole(size: Size) -> int:
    return size if isinstance(size, int) else size.total


@dataclass(frozen=True, slots=True)
class Group:
    """Ranks that work together. Every rank makes the same calls in the same order."""

    rank: int = 0
    size: int = 1
    backend: Any = None
    """A gloo or NCCL process group. A group of one needs none, nor does one that never runs."""

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self.size > 1:
            x = x.contiguous()
            self.backend.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, ranks * width]."""
        if self.size == 1:
            return x
        shards = x.new_empty(self.size, *x.shape)
        self.backend.allgather([list(shards.unbind())], [x.contiguous()]).wait()
        return torch.cat(shards.unbind(), dim=1)

    def gather_tokens(self, x: Tensor) -> Tensor:
        """[tokens, width] -> [ranks * tokens, width]."""
        every = x.new_empty(self.size * len(x), x.shape[1])
        self.backend._allgather_base(every, x.contiguous()).wait()
        return every

    def scatter_sums(self, x: Tensor) -> Tensor:
        """[ranks * tokens, width] -> the sum, over the ranks, of this rank's tokens."""
        own = x.new_empty(len(x) // self.size, x.shape[1])
        self.backend._reduce_scatter_base(own, x.contiguous()).wait()
        return own

    def broadcast(self, x: Tensor) -> None:
        """From rank 0, in place."""
        if self.size > 1:
            self.backend.broadcast([x]).wait()

    def abort(self) -> None:
        if self.backend is not None:
            self.backend.abort()


@dataclass(frozen=True, slots=True)
class Mesh:
    """One rank's place on a worker's two axes."""

    attention: Group = Group()
    """The ranks that have the same requests, and divide everything but the experts."""
    data: Group = Group()
    """One rank of each attention group. They exchange tokens around the experts."""

    @property
    def rank(self) -> int:
        return self.data.rank * self.attention.size + self.attention.rank

    @property
    def size(self) -> int:
        return self.data.size * self.attention.size

    def abort(self) -> None:
        self.attention.abort()
        self.data.abort()
