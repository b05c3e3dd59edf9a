"""A service at one moment: what Serve runs, what is wanted, and what the router is linked to.

A *pool* is a Serve deployment. Its workers start in the role that it is named for, and may flip.
"""

from dataclasses import dataclass
from typing import Literal, cast

from baton.settings import RoleName
from deploy.control.update_state import Update
from deploy.ray_compat.controller import Deployment, ReplicaInfo
from router.dispatch.fleet import Fleet

MemberState = Literal["launching", "waiting", "starting", "serving", "leaving"]


@dataclass(frozen=True, slots=True)
class PoolMember:
    id: str
    pool: RoleName
    role: RoleName
    """Once any flip is over."""
    version: int | None
    """None while it is launching, or waiting to be told."""
    state: MemberState
    """One that is flipping or can't be reached counts as starting."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    routers: Deployment
    pools: dict[RoleName, Deployment]
    sizes: dict[RoleName, int]
    """The workers that each pool should have."""
    flipped: int
    """How many more decode workers there should be than that pool has. It may be negative."""
    flip_first: str
    """The worker that the latest flip named."""
    pinned: set[RoleName]
    update: Update
    stored: dict[str, str]

    @property
    def leader(self) -> str | None:
        return min(self.routers.ids("running"), default=None)

    @property
    def wanted(self) -> dict[RoleName, int]:
        return {role: size + self.gained(role) for role, size in self.sizes.items()}

    @property
    def replace(self) -> dict[str, str]:
        marks = (key.partition("/") for key in self.stored)
        return {w: self.stored[f"replace/{w}"] for folder, _, w in marks if folder == "replace"}

    def gained(self, role: RoleName) -> int:
        """By flips."""
        return self.flipped if role == "decode" else -self.flipped

    def members(self, fleet: Fleet) -> list[PoolMember]:
        roles = {link.worker.id: cast(RoleName, link.next_role) for link in fleet.links.values()}
        serving = {role: fleet.serving(role) for role in self.pools}
        members = []
        for pool, deployment in self.pools.items():
            for replica in deployment.replicas:
                role = roles.get(replica.id, pool)
                stored = self.stored.get(f"version/{replica.id}")
                state = self._state(replica, stored, replica.id in serving[role])
                members.append(
                    PoolMember(replica.id, pool, role, int(stored) if stored else None, state)
                )
        return members

    def is_met_by(self, fleet: Fleet) -> bool:
        """Whether the wanted workers all serve, and none is to come, to go or to flip."""
        if self.replace or self.update.stage != "over":
            return False
        return all(each.state == "serving" for each in self.members(fleet)) and all(
            self.sizes[pool] == deployment.target == len(deployment.replicas)
            and len(deployment.ids("running")) == deployment.target
            and len(fleet.serving(pool)) == self.wanted[pool]
            for pool, deployment in self.pools.items()
        )

    def _state(self, replica: ReplicaInfo, version: str | None, serving: bool) -> MemberState:
        if replica.state == "stopping" or self.stored.get(f"replace/{replica.id}") == "now":
            return "leaving"
        if version is None:
            return "waiting" if f"waiting/{replica.id}" in self.stored else "launching"
        return "serving" if serving and replica.state == "running" else "starting"
