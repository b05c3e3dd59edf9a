"""Replacing a role's workers one at a time. A pure function, asked again every second."""

from collections.abc import Mapping, Set


def next_step(
    wanted: int, running: Set[str], serving: Set[str], replace: Mapping[str, str], spare: bool
) -> tuple[int, str | None]:
    """The count to ask of Serve, and a worker to retire now.

    Serve replaces a worker once it has gone. With `spare`, one more is started beforehand.
    """
    old = running & replace.keys()
    if not old:
        return wanted, None
    count = wanted + 1 if spare else wanted
    # A replacement that can't start holds up the rest, so a bad restart costs one worker at most.
    settled = len(running & (serving | old)) >= count
    retiring = any(replace[worker] == "now" for worker in old)
    return count, min(old) if settled and not retiring else None
