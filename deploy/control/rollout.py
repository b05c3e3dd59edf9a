"""Replacing a pool's workers one at a time. A pure function, asked again every second."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set

from baton.settings import RoleName
from deploy.control.snapshot import PoolMember


def next_step(
    wanted: int,
    running: Set[str],
    serving: Set[str],
    replace: Mapping[str, str],
    spare: bool,
    held: Set[str] = frozenset(),
) -> tuple[int, str | None]:
    """The count to ask of Serve, and a worker to retire now.

    Serve replaces a worker once it has gone. With `spare`, one more is started beforehand.
    The `held` ones must wait their turn.
    """
    old = running & replace.keys()
    if not old:
        return wanted, None
    count = wanted + 1 if spare else wanted
    # A replacement that can't start holds up the rest, so a bad restart costs one worker at most.
    settled = len(running & (serving | old)) >= count
    retiring = any(replace[worker] == "now" for worker in old)
    return count, min(old - held, default=None) if settled and not retiring else None


def of_short_roles(
    members: Sequence[PoolMember], wanted: Mapping[RoleName, int], replace: Mapping[str, str]
) -> set[str]:
    """The workers whose role lacks one. After a flip, it may have gone from the other pool."""
    present = Counter(
        each.role
        for each in members
        if each.state == "serving" or (each.state == "starting" and each.id in replace)
    )
    return {each.id for each in members if present[each.role] < wanted[each.role]}
