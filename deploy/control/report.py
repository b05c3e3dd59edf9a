"""The service as JSON, for `baton status` and for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from baton.network import endpoint
from baton.settings import RoleName
from baton.worker.wire import worker_of
from deploy.control.autoscale import bounds
from deploy.control.manager import Manager
from deploy.control.meter import Meter
from deploy.control.snapshot import PoolMember, Snapshot
from deploy.ray_compat.controller import ReplicaInfo
from deploy.remote import WILDCARDS
from router.dispatch.fleet import Fleet

_UPDATE_FIELDS = {"number", "stage", "version", "progress", "failure"}


def status(manager: Manager, snapshot: Snapshot) -> dict[str, Any]:
    settings = manager.settings
    roles, workers = {}, []
    described = {link.worker.id: link.worker for link in manager.fleet.links.values()}
    members = {member.id: member for member in snapshot.members(manager.fleet)}
    for pool, deployment in snapshot.pools.items():
        least, most = bounds(pool, settings, snapshot.gained(pool))
        pinned = pool in snapshot.pinned
        roles[pool] = {"wanted": snapshot.wanted[pool], "pinned": pinned, "min": least, "max": most}
        for replica in deployment.replicas:
            member = members[replica.id]
            meters = manager.meters_of(replica.id)
            worker = described.get(replica.id)
            row = {
                "id": replica.id,
                "role": worker.role if worker else pool,
                "state": _state(replica, member, worker.role if worker else None),
                "version": member.version,
                "node": replica.node,
                "pid": replica.pid,
                "identity": worker and worker.identity,
                "tokenizer": worker and worker.tokenizer,
                "max_model_len": worker and worker.max_model_len,
                "load": _load(meters) if meters else None,
                "links": _links(meters),
            }
            workers.append(row)
    deployments = [snapshot.routers, *snapshot.pools.values()]
    return {
        "name": manager.service,
        "model": settings.model_name,
        "roles": roles,
        "routers": list(_routers(manager, snapshot).values()),
        "workers": workers,
        "failures": [each.failure for each in deployments if each.failure],
        "warnings": manager.fleet.mismatches(),
        "update": snapshot.update.model_dump(include=_UPDATE_FIELDS),
    }


def service_metrics(
    snapshot: Snapshot | None, fleet: Fleet, flips: Counter[RoleName]
) -> Iterator[Metric]:
    if snapshot is None:
        return
    update, links = snapshot.update, fleet.links.values()
    ranges = {role: bounds(role, fleet.settings, snapshot.gained(role)) for role in snapshot.sizes}
    maxima = {role: most for role, (least, most) in ranges.items() if least < most}
    firsts = [link.worker for link in links if link.in_service and link is link.groups[0]]
    versions = Counter(str(worker.version) for worker in firsts)
    flipped = {role: flips[role] for role in get_args(RoleName)}
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    series: list[tuple[Any, str, str, str, Mapping[Any, int]]] = [
        (gauge, "workers_wanted", "Workers that a role should have.", "pool", snapshot.wanted),
        (gauge, "workers_max", "The autoscaler's upper bound.", "pool", maxima),
        (gauge, "workers_by_version", "Workers in service, by settings.", "version", versions),
        (counter, "updates", "Updates that have ended.", "outcome", update.outcomes),
        (counter, "role_flips", "Flips that this router ordered.", "to", flipped),
    ]
    for kind, name, meaning, label, values in series:
        family = kind(f"baton_{name}", meaning, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        yield family
    yield gauge("baton_update_in_progress", "1 during an update.", int(update.stage != "over"))


def targets(manager: Manager, snapshot: Snapshot) -> list[dict[str, Any]]:
    """Prometheus' HTTP service discovery. Every router reports the workers: keep the leader's."""
    scheme = "https" if manager.settings.ssl_certfile else "http"
    labels = {"__scheme__": scheme, "service": manager.service}
    groups = []
    for router, address in _routers(manager, snapshot).items():
        leader = "true" if router == snapshot.leader else "false"
        groups.append({"targets": [address], "labels": labels | {"leader": leader}})
    return groups


def _routers(manager: Manager, snapshot: Snapshot) -> dict[str, str]:
    host, port = manager.settings.host, manager.settings.port
    return {
        router.id: endpoint(router.node if host in WILDCARDS else host, port)
        for router in snapshot.routers.replicas
        if router.state == "running" and router.node
    }


def _state(replica: ReplicaInfo, member: PoolMember, role: str | None) -> str:
    if member.state == "leaving":
        return "draining"
    if member.state == "waiting":
        return "standby"
    if role not in (None, member.role):
        return "flipping"
    if replica.state == "running":
        return "ready" if member.state == "serving" else "unreachable"
    return replica.state


def _load(groups: list[Meter]) -> dict[str, float]:
    return {
        "waiting": sum(meter.status.waiting for meter in groups),
        "running": sum(meter.status.running for meter in groups),
        "cache_usage": max(meter.status.cache_usage for meter in groups),
        "prompt_tokens_per_second": sum(meter.rate("prompt_tokens") for meter in groups),
        "generated_tokens_per_second": sum(meter.rate("generated_tokens") for meter in groups),
        "step_seconds": max(meter.step_seconds for meter in groups),
    }


def _links(groups: list[Meter]) -> list[dict[str, Any]]:
    """One for each source and transport, whichever attention groups were at its ends."""
    totals: dict[tuple[str, str], tuple[int, float]] = {}
    for peer in (peer for meter in groups for peer in meter.status.peers):
        count, seconds = totals.get(key := (worker_of(peer.source_id), peer.transport), (0, 0))
        totals[key] = count + peer.bytes, seconds + peer.seconds
    return [
        {
            "source": source,
            "transport": transport or None,
            "bytes": count,
            "bytes_per_second": count / seconds if seconds else 0,
        }
        for (source, transport), (count, seconds) in sorted(totals.items())
    ]
