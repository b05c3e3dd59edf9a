"""When a worker should change its role, and which. Pure functions.

A role gives a worker only if the rest would stay well within its target. So the role that gave
has no reason to ask for it back, until the load changes.
"""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from baton.settings import RoleName, Settings
from deploy.control.autoscale import RoleLoad, pressure
from deploy.control.snapshot import PoolMember

FLIP_AFTER = 5  # Samples, which are a second apart.
GIVE_BELOW = 0.8
OTHER: dict[RoleName, RoleName] = {"prefill": "decode", "decode": "prefill"}


def role_to_grow(
    counts: Mapping[RoleName, int],
    histories: Mapping[RoleName, Sequence[RoleLoad]],
    settings: Settings,
) -> RoleName | None:
    """Each history starts when its role's count or the workers in service changed."""
    recent = {role: history[-FLIP_AFTER:] for role, history in histories.items()}
    for role, loads in recent.items():
        if len(loads) < FLIP_AFTER or loads[-1].workers != counts[role]:
            return None
    for role, giver in OTHER.items():
        most, least = getattr(settings, f"max_{role}"), getattr(settings, f"min_{giver}") or 1
        if counts[giver] <= least or (most and counts[role] >= most):
            continue
        need = [pressure(role, load, counts[role], settings) for load in recent[role]]
        without = [pressure(giver, load, counts[giver] - 1, settings) for load in recent[giver]]
        if statistics.median_low(need) > 1 and max(without) < GIVE_BELOW:
            return role
    return None


def worker_to_flip(
    members: Sequence[PoolMember],
    sizes: Mapping[RoleName, int],
    wanted: Mapping[RoleName, int],
    first: str,
    requests: Mapping[str, int],
) -> PoolMember | None:
    """One that brings the roles nearer to `wanted`: `first`, or one that left its pool's role."""
    staying = [each for each in members if each.state != "leaving"]
    if Counter(each.pool for each in staying) != Counter(sizes):  # Scaling comes first.
        return None
    roles = Counter(each.role for each in staying)
    able = [
        each for each in staying if each.state == "serving" and roles[each.role] > wanted[each.role]
    ]
    if not able or (len(able) == 1 and wanted[able[0].role]):  # It is its role's last in service.
        return None
    return min(able, key=lambda w: (w.id != first, w.role == w.pool, requests.get(w.id, 0)))
