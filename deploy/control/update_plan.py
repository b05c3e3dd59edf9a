"""Replacing one version's workers by another's. A pure function, asked again every second.

A request stays on the version that began it. So the old version keeps a decode worker for as long
as it has requests, and takes new ones until only its last workers are left.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton.settings import RoleName
from deploy.control.snapshot import PoolMember
from deploy.control.update_state import Update


@dataclass(frozen=True, slots=True)
class OldVersion:
    """What the routers say of it."""

    is_open: bool
    has_requests: bool


@dataclass(frozen=True, slots=True)
class UpdateStep:
    assign: dict[str, int] = field(default_factory=dict)
    """Versions, for workers that wait to be told."""
    flip_to_decode: str | None = None
    prove: Sequence[str] = ()
    retire: Sequence[str] = ()
    close: bool = False
    """The old version takes no more requests."""
    finish: bool = False


def next_update_step(
    update: Update, members: Sequence[PoolMember], sizes: Mapping[RoleName, int], use: OldVersion
) -> UpdateStep:
    """`sizes` has each pool's workers, without its spares."""
    assert update.leaving is not None
    staying = [each for each in members if each.state != "leaving"]
    new = [each for each in staying if each.version == update.version]
    old = [each for each in staying if each.version not in (None, update.version)]
    waiting = [each for each in staying if each.state == "waiting"]

    if use.has_requests and not _has_decoder(old):  # It died, and its streams wait.
        if serving := [each for each in old if each.state == "serving"]:
            return UpdateStep(flip_to_decode=serving[0].id)
        if waiting and not old:
            return UpdateStep(assign={waiting[0].id: update.leaving})
        return UpdateStep()
    if old and not (use.is_open or use.has_requests):
        return UpdateStep(retire=[each.id for each in old])
    # Requests wait for a decode worker only while the update lasts.
    is_back = update.stranded or _has_decoder([each for each in new if each.state == "serving"])
    if update.failure and is_back and all(each.version != update.leaving for each in members):
        return UpdateStep(finish=True)

    assign: dict[str, int] = {}
    for pool, size in sizes.items():
        missing = max(0, size - len(_in(pool, new)))
        assign |= {each.id: update.version for each in _in(pool, waiting)[:missing]}
    if assign or not _is_settled(update, members, new, old, sizes):
        return UpdateStep(assign=assign)

    if new and not _has_decoder(new):  # The old version's only one has no spare.
        return UpdateStep(flip_to_decode=new[0].id)
    unproven = [each.id for each in new if each.id not in update.proven]
    if unproven and not update.failure:
        return UpdateStep(prove=unproven)
    if not old:
        return UpdateStep(finish=True)
    retire = _next_to_go(new, old, sizes)
    return UpdateStep(retire=retire, close=not retire)


def _is_settled(
    update: Update,
    members: Sequence[PoolMember],
    new: Sequence[PoolMember],
    old: Sequence[PoolMember],
    sizes: Mapping[RoleName, int],
) -> bool:
    """Whether every worker that there is room for serves."""
    if any(each.state == "leaving" and each.version is not None for each in members):
        return False
    return all(each.state == "serving" for each in new) and all(
        len(_in(pool, new)) >= size
        or len(_in(pool, [*new, *old])) >= size + update.spares.get(pool, 0)
        for pool, size in sizes.items()
    )


def _next_to_go(
    new: Sequence[PoolMember], old: Sequence[PoolMember], sizes: Mapping[RoleName, int]
) -> list[str]:
    """Nobody, once the old version must close before any more can go."""
    last = {each.role: each for each in sorted(old, key=lambda each: each.state == "serving")}
    others = [each for each in old if each not in last.values()]
    excess = {pool: len(_in(pool, [*new, *old])) - size for pool, size in sizes.items()}
    if replaced := [each for pool in sizes for each in _in(pool, others)[: max(0, excess[pool])]]:
        return [each.id for each in replaced]
    if others:  # With no spare: one, from the pool that is furthest behind.
        return [min(others, key=lambda each: (len(_in(each.pool, new)), each.role)).id]
    if "prefill" in last and excess[last["prefill"].pool] <= 0:
        return [last["prefill"].id]
    return []


def _in(pool: RoleName, members: Sequence[PoolMember]) -> list[PoolMember]:
    return [each for each in members if each.pool == pool]


def _has_decoder(members: Sequence[PoolMember]) -> bool:
    return any(each.role == "decode" for each in members)


def describe_cost(sizes: Mapping[RoleName, int], spares: Mapping[RoleName, int]) -> str:
    if not (cramped := [pool for pool, size in sizes.items() if size and not spares.get(pool)]):
        return "There is room for spare workers, so the new ones start before the old ones go."
    costs = []
    for pool in cramped:
        if sizes[pool] > 1:
            costs.append(f"{pool} runs on {sizes[pool] - 1} of its {sizes[pool]} workers")
        elif pool == "prefill":
            costs.append("decode workers compute the prompts, which delays their streams")
        elif sizes.get("prefill"):
            costs.append("a prefill worker stands in for the decode worker")
        else:
            costs.append(
                "new requests wait, for up to --recovery-seconds, until the worker is back"
            )
    return (
        f"With no spare {' or '.join(cramped)} worker, they are replaced one at a time. "
        f"Meanwhile {', and '.join(costs)}."
    )
