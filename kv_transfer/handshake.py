"""What one worker tells another about its pools, and whether the two can pair."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from baton.cache.layout import Kind
from baton.cache.pools import Pools
from baton.scheduler.plan import Extent

PROTOCOL_VERSION = 1


class TransferError(Exception):
    """A transfer that ended without a cache that can be trusted."""


@dataclass(frozen=True, slots=True)
class Region:
    """One pool, as a run of equal entries."""

    kind: Kind
    layout: str
    dtype: str
    address: int
    entry_bytes: int
    entries: int
    gpu: int | None


def regions_of(pools: Pools) -> list[Region]:
    return [
        Region(
            kind=field.kind,
            layout=f"{field.name} {list(tensor.shape[1:])}",
            dtype=str(tensor.dtype),
            address=tensor.data_ptr(),
            entry_bytes=tensor[0].nbytes,
            entries=len(tensor),
            gpu=tensor.device.index if tensor.is_cuda else None,
        )
        for field, tensor in pools.tensors.items()
    ]


def entry_indices(regions: list[Region], extent: Extent, with_state: bool) -> NDArray[np.int32]:
    """An extent's entries, numbered through all the regions in turn."""
    indices, first = [], 0
    for region in regions:
        for entry in extent.pages if region.kind == "kv" else [extent.slot] * with_state:
            if entry is None or not 0 < entry < region.entries:
                raise TransferError(f"{region.layout} has no entry {entry}")
            indices.append(first + entry)
        first += region.entries
    return np.array(indices, np.int32)


@dataclass(frozen=True, slots=True)
class Card:
    agent_metadata: bytes
    regions: list[Region]
    identity: Mapping[str, str]
    host: str
    version: int = PROTOCOL_VERSION

    def encode(self) -> bytes:
        metadata = base64.b64encode(self.agent_metadata).decode()
        return json.dumps(asdict(self) | {"agent_metadata": metadata}).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Card":
        card = json.loads(data)
        _agree("protocol version", card.get("version"), PROTOCOL_VERSION)
        regions = [Region(**region) for region in card["regions"]]
        return cls(
            base64.b64decode(card["agent_metadata"]), regions, card["identity"], card["host"]
        )

    def check_pairs_with(self, ours: "Card") -> None:
        sides = self.regions, ours.regions
        _agree("cache layout", *([region.layout for region in side] for side in sides))
        _agree("cache's dtype", *([region.dtype for region in side] for side in sides))
        for name, value in ours.identity.items():
            _agree(name, self.identity.get(name), value)


def _agree(name: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise TransferError(f"the workers differ in their {name}: {theirs} there, {ours} here")
