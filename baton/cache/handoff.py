"""What workers tell each other about a cache, and what they count as they move it."""

from collections import Counter
from dataclasses import dataclass, field

from baton.scheduler.kinds import Kind
from baton.scheduler.plan import Extent


@dataclass(frozen=True, slots=True)
class Handoff:
    source_id: str
    source_address: str
    lease_id: str
    lease_seconds: float | None
    """None for a lease that needs no renewing."""
    extent: Extent
    partial: bool = False
    """More will follow under the same lease. Only the last has the window and the state."""


@dataclass(slots=True)
class PeerTraffic:
    transport: str = ""
    bytes: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Traffic:
    """All that a worker has pulled."""

    bytes: Counter[Kind] = field(default_factory=Counter)
    late_bytes: int = 0
    """Those that were still to come when their source had finished."""
    checked_bytes: int = 0
    seconds: float = 0.0
    failures: int = 0
    peers: dict[str, PeerTraffic] = field(default_factory=dict)
