"""How many workers a role should have. Pure functions of its recent load.

A role's *pressure* is its load over what a number of workers can carry within the target. Above 1
they are too few. A worker is removed only if the rest would stay well under 1, so that doing it
can't call for adding it again.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from baton.settings import RoleName, Settings

# In samples, which are a second apart.
GROW_AFTER = 8
SHRINK_AFTER = 180
SHRINK_BELOW = 0.6
# Of the time to a first token. The rest is for the prompt itself and its transfer.
QUEUE_SHARE = 0.5
FULL_CACHE = 0.9


@dataclass(frozen=True, slots=True, kw_only=True)
class RoleLoad:
    """At one moment, over a role's workers in service."""

    workers: int
    requests: int = 0
    busy: float = 0
    """The sum of the shares of time that they spend in steps. Likewise the next two are sums."""
    queued_seconds: float = 0
    cache_usage: float = 0
    step_seconds: float = 0
    """The mean."""
    starved: bool = False
    """Prompts are queued at the prefill workers, and hold pages here while they wait."""


def pressure(role: RoleName, load: RoleLoad, workers: int, settings: Settings) -> float:
    """What it would be with this many workers."""
    divisible = load.requests > workers  # More workers don't speed up one that has one request.
    if role == "prefill":
        wait_ms = 1000 * load.queued_seconds / workers
        queue = wait_ms / (QUEUE_SHARE * settings.ttft_slo_ms) if divisible else 0
        # Being busy is a reason to keep a worker, but only a queue is a reason to add one.
        return max(queue, min(1, load.busy / workers))
    cache = load.cache_usage / workers / FULL_CACHE
    step = 1000 * load.step_seconds * load.workers / workers / settings.itl_slo_ms
    if not divisible:
        return min(1, cache)
    return max(step, min(1, cache) if load.starved else cache)


def bounds(role: RoleName, settings: Settings, gained: int) -> tuple[int, int]:
    """They limit a pool, so a role's own move with the workers that it has `gained` by flips."""
    least, most = settings.worker_bounds(role)
    return max(1, least + gained), max(1, most + gained)


def decide(
    role: RoleName, count: int, history: Sequence[RoleLoad], settings: Settings, gained: int = 0
) -> int:
    """The next count. `history` starts when the count or the workers in service changed."""
    least, most = bounds(role, settings, gained)
    if not least <= count <= most:
        return min(max(count, least), most)
    if len(history) >= GROW_AFTER and history[-1].workers >= count:  # None is still starting.
        high = statistics.median_low(
            pressure(role, load, count, settings) for load in history[-GROW_AFTER:]
        )
        if high > 1:
            return min(most, 2 * count, math.ceil(count * high))
    if len(history) >= SHRINK_AFTER and count > least:
        without = [pressure(role, load, count - 1, settings) for load in history[-SHRINK_AFTER:]]
        if statistics.quantiles(without, n=50)[-1] < SHRINK_BELOW:  # All but the odd spike.
            return count - 1
    return count
