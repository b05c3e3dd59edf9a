"""One service as Serve's controller has it.

Serve's public routes for this go through the dashboard, which a local start leaves out.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

import ray
from ray._private.state import available_resources_per_node
from ray.serve._private.common import DeploymentID, DeploymentStatus
from ray.serve._private.long_poll import LongPollNamespace, LongPollState
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatus

from baton.settings import RoleName
from deploy.ray_compat.replica import replica_name
from deploy.ray_compat.session import file_loss
from deploy.ray_compat.store import Store
from deploy.resources import ROLE_LABEL

TIMEOUT_SECONDS = 10

State = Literal["pending", "starting", "running", "stopping"]


@dataclass(frozen=True, slots=True)
class ReplicaInfo:
    id: str
    state: State
    """A pending one has no node yet."""
    node: str | None = None
    pid: int | None = None


@dataclass(frozen=True, slots=True)
class Deployment:
    """A gang counts as one replica here: its first."""

    target: int
    replicas: list[ReplicaInfo]
    """In the order of their ids."""
    gpus: float
    """For each rank."""
    ranks: int
    failure: str | None
    """Why a replica couldn't start."""

    def ids(self, state: State) -> list[str]:
        return [replica.id for replica in self.replicas if replica.state == state]


@dataclass(frozen=True, slots=True)
class ServiceStatus:
    state: ApplicationStatus
    deployments: dict[str, DeploymentStatus]
    failure: str | None

    @property
    def ended(self) -> bool:
        return self.state in ("NOT_STARTED", "DELETING")


class Controller:
    def __init__(self, service: str, roles: Iterable[str]) -> None:
        self._service = service
        self._client: Any = _get_global_client()
        topic = LongPollNamespace.DEPLOYMENT_TARGETS
        self._seen = {(topic, DeploymentID(name, service)): -1 for name in ("router", *roles)}
        self._poll: Future[Any] | None = None

    def replicas_changed(self) -> bool:
        """Whether they may have, since the last call. A long poll: true once a minute too."""
        if self._poll:
            if not self._poll.done():
                return False
            if not self._poll.exception() and self._poll.result() != LongPollState.TIME_OUT:
                self._seen |= {key: new.snapshot_id for key, new in self._poll.result().items()}
        self._poll = self._client._controller.listen_for_change.remote(self._seen).future()
        return True

    def status(self) -> ServiceStatus:
        """`serve.status()` fetches every detail of every service, for 50 ms of CPU or more."""
        overview = self._client.get_serve_status(self._service)
        app, deployments = overview.app_status, overview.deployment_statuses
        failures = [_start_failure(each.name, each.message) for each in deployments]
        if app.status == "DEPLOY_FAILED":
            failures.append(" ".join(app.message.split()))
        states = {each.name: each.status for each in deployments}
        return ServiceStatus(app.status, states, next(filter(None, failures), None))

    async def deployment(self, name: str) -> Deployment:
        details = await self._call("get_deployment_details", self._service, name)
        replicas = [
            ReplicaInfo(replica_name(name, each.replica_id), _state(each), each.node_ip, each.pid)
            for each in details.replicas
        ]
        replicas.sort(key=lambda replica: replica.id)
        gpus = details.required_resources.get("GPU", 0)
        # Serve's message outlasts the need for the replica that it is about.
        is_short = sum(each.state == "running" for each in replicas) < details.target_num_replicas
        failure = _start_failure(name, details.message) if is_short else None
        if name == "router":  # `baton status` comes to a router, which can see only its own node.
            failure = file_loss() or failure
        gang = details.deployment_config.gang_scheduling_config
        ranks = gang["gang_size"] if isinstance(gang, dict) else 1
        if ranks > 1:
            replicas = await self._first_ranks(replicas, ranks)
        return Deployment(details.target_num_replicas // ranks, replicas, gpus, ranks, failure)

    async def can_scale(self) -> bool:
        return await self._call("get_external_scaler_enabled", self._service)

    async def scale(self, name: str, count: int) -> None:
        await self._call("update_deployment_replicas", DeploymentID(name, self._service), count)

    async def delete(self) -> None:
        """Returns at once. The replicas then drain."""
        await self._call("delete_apps", [self._service])

    async def _call(self, method: str, *arguments: object) -> Any:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await getattr(self._client._controller, method).remote(*arguments)

    async def _first_ranks(self, replicas: list[ReplicaInfo], ranks: int) -> list[ReplicaInfo]:
        """Serve doesn't say who is in a gang. Until the gang does, any replica stands for it."""
        gangs = await Store(self._service).under("gang/")
        known = {member for members in gangs.values() for member in members.split()}
        stand_ins = [each for each in replicas if each.id not in known][::ranks]
        return [each for each in replicas if each.id in gangs or each in stand_ins]


def spare_workers(
    pools: Mapping[RoleName, Deployment], most: Mapping[RoleName, int], cpu_room: int | None = None
) -> dict[RoleName, int]:
    """How many more workers of each pool Ray could place now, up to `most`. Blocks.

    Workers on CPUs share their cores, so they get one spare a pool, and `cpu_room` in all.
    """
    labels = {
        node["NodeID"]: node["Labels"].get(ROLE_LABEL) for node in ray.nodes() if node["Alive"]
    }
    gpus = max(pool.gpus for pool in pools.values())
    free = Counter[str | None]()
    for node, available in available_resources_per_node().items():
        free[labels.get(node, "gone")] += int(available.get("GPU", 0) / gpus + 1e-6) if gpus else 0
    spares = dict.fromkeys(most, 0)
    for turn in range(max(most.values()) if gpus else 1):
        for name in sorted(name for name in most if most[name] > turn):  # Decode comes first.
            label = name if name in labels.values() else None
            if gpus and free[label] >= pools[name].ranks:
                free[label] -= pools[name].ranks
                spares[name] += 1
            elif not gpus and (cpu_room is None or cpu_room > sum(spares.values())):
                spares[name] += 1
    return spares


def _start_failure(deployment: str, message: str) -> str | None:
    """The cause, if Serve's message about a deployment reports a failure to start."""
    if lines := re.findall(r"^baton\.errors\.SetupError: (.*)", message, re.MULTILINE):
        return lines[-1]
    if "failed to start" not in message:
        return None
    if "ActorDiedError" in message:
        return f"A {deployment} process died while starting: it crashed, or ran out of memory."
    return f"A {deployment} process failed to start: {message.strip().splitlines()[-1]}"


def _state(details: Any) -> State:
    """A restarted controller calls its replicas RECOVERING for a while, though they serve."""
    match details.state:
        case "STARTING":
            return "starting" if details.node_ip else "pending"
        case "STOPPING":
            return "stopping"
    return "running"
