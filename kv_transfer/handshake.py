"""What one worker tells another about its pools, and whether the two can pair."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from baton.cache.pools import Pools
from baton.scheduler.kinds import Kind

PROTOCOL_VERSION = 2


class TransferError(Exception):
    """A transfer that ended without a cache that can be trusted."""


@dataclass(frozen=True, slots=True)
class Region:
    """One rank's pool for one field, as a run of equal entries."""

    kind: Kind
    layout: str
    """Of an entry that no ranks divide."""
    dtype: str
    runs: list[tuple[int, int]]
    """The start and stop of each run of that whole entry's bytes that an entry here consists of."""
    address: int
    entry_bytes: int
    entries: int
    gpu: int | None


def regions_of(pools: Pools) -> list[Region]:
    return [
        Region(
            kind=field.group.kind,
            layout=f"{field.name} {list(pools.layout.whole_shape(field))}",
            dtype=str(tensor.dtype),
            runs=[(run.start, run.stop) for run in pools.layout.entry_runs(field)],
            address=tensor.data_ptr(),
            entry_bytes=tensor[0].nbytes,
            entries=len(tensor),
            gpu=tensor.device.index if tensor.is_cuda else None,
        )
        for field, tensor in pools.tensors.items()
    ]


@dataclass(frozen=True, slots=True)
class RankMetadata:
    agent_metadata: str
    """NIXL's, in base64."""
    host: str
    regions: list[Region]
    board_address: int


@dataclass(frozen=True, slots=True)
class AgentMetadata:
    ranks: list[RankMetadata]
    identity: Mapping[str, str]
    version: int = PROTOCOL_VERSION

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "AgentMetadata":
        metadata = json.loads(data)
        _agree("protocol version", metadata.get("version"), PROTOCOL_VERSION)
        ranks = [
            RankMetadata(**rank | {"regions": [Region(**region) for region in rank["regions"]]})
            for rank in metadata["ranks"]
        ]
        return cls(ranks, metadata["identity"])

    def check_pairs_with(self, ours: "AgentMetadata") -> None:
        there, here = self.ranks[0].regions, ours.ranks[0].regions
        _agree("cache layout", [each.layout for each in there], [each.layout for each in here])
        _agree("cache's dtype", [each.dtype for each in there], [each.dtype for each in here])
        for name, value in ours.identity.items():
            _agree(name, self.identity.get(name), value)


def _agree(name: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise TransferError(f"the workers differ in their {name}: {theirs} there, {ours} here")
