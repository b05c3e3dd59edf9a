"""What a model's layers cache. Pools, their sizes and transfers all derive from this."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from baton.parallel import Shard, Size, held, whole
from baton.scheduler.kinds import Kind


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """What a layer keeps, and for how long. The layers of one kind share their page or slot ids."""

    kind: Kind
    window: int | None = None

    @classmethod
    def sliding(cls, window: int | None) -> "CacheGroup":
        """For a layer whose query sees `window` tokens, its own included. None is all of them."""
        return FULL if window is None else cls("window", window)


FULL = CacheGroup("kv")
STATE = CacheGroup("state")


@dataclass(frozen=True, slots=True)
class Field:
    """One layer's part of one page or slot: `heads` blocks of `shape`.

    Ranks may divide the heads, or the last axis of a field that has one head.
    """

    name: str
    group: CacheGroup
    heads: Size
    shape: tuple[Size, ...]
    dtype: torch.dtype


class Layout:
    """Layers that declare equal fields share a pool: [entry, head, layer, *shape].

    An entry is then one run of bytes for all layers, and so is any range of its heads.
    """

    def __init__(self) -> None:
        self.declared: list[Field] = []

    def declare(self, field: Field) -> int:
        """Returns the index of this layer's view in `Pools.views`."""
        self.declared.append(field)
        return len(self.declared) - 1

    @property
    def window(self) -> int | None:
        """The longest, if any layer has one. Layers with shorter ones keep as much."""
        return max((f.group.window for f in self.declared if f.group.window), default=None)

    @property
    def entry_shapes(self) -> dict[Field, tuple[int, ...]]:
        layers = Counter(self.declared)
        return {f: tuple(map(held, (f.heads, count, *f.shape))) for f, count in layers.items()}

    def whole_shape(self, field: Field) -> tuple[int, ...]:
        """An entry's, if one rank held all of it."""
        return tuple(map(whole, (field.heads, self.declared.count(field), *field.shape)))

    def entry_runs(self, field: Field) -> tuple[range, ...]:
        """The bytes of that whole entry that this rank's entry consists of, in order."""
        *outer, _ = self.whole_shape(field)
        line = Shard.of(field.shape[-1]) * field.dtype.itemsize
        if line.size == line.total:
            return (Shard.of(field.heads) * (math.prod(outer[1:]) * line.total)).ranges
        return sum([line] * (math.prod(outer) - 1), start=line).ranges

    def entry_bytes(self, kind: Kind) -> int:
        """The size of one page or one slot, over all pools."""
        return sum(
            math.prod(shape) * field.dtype.itemsize
            for field, shape in self.entry_shapes.items()
            if field.group.kind == kind
        )

    def total_bytes(self, entries: Mapping[Kind, int]) -> int:
        return sum(count * self.entry_bytes(kind) for kind, count in entries.items())
