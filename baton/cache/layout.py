"""What a model's layers cache. Pools, their sizes and transfers all derive from this."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["kv", "state"]
"""Pages hold `kv`, which grows with the tokens. Slots hold `state`, one for each request."""


@dataclass(frozen=True, slots=True)
class Field:
    """One layer's part of one page or slot: `heads` blocks of `shape`."""

    name: str
    kind: Kind
    heads: int
    """The axis that could be split between devices."""
    shape: tuple[int, ...]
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
    def entry_shapes(self) -> dict[Field, tuple[int, ...]]:
        layers = Counter(self.declared)
        return {field: (field.heads, count, *field.shape) for field, count in layers.items()}

    def entry_bytes(self, kind: Kind) -> int:
        """The size of one page or one slot, over all pools."""
        return sum(
            math.prod(shape) * field.dtype.itemsize
            for field, shape in self.entry_shapes.items()
            if field.kind == kind
        )
