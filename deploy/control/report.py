"""The service as JSON, for `baton status` and for Prometheus."""

from typing import Any

from baton.network import endpoint
from baton.worker.wire import worker_of
from deploy.control.manager import Manager, Snapshot
from deploy.control.meter import Meter
from deploy.ray_compat.controller import ReplicaInfo
from deploy.remote import WILDCARDS


def status(manager: Manager, snapshot: Snapshot) -> dict[str, Any]:
    settings = manager.settings
    roles, workers = {}, []
    described = {link.worker.id: link.worker for link in manager.fleet.links.values()}
    for role, deployment in snapshot.roles.items():
        least, most = settings.worker_bounds(role)
        pinned = role in snapshot.pinned
        roles[role] = {"wanted": snapshot.wanted[role], "pinned": pinned, "min": least, "max": most}
        serving = manager.fleet.serving(role)
        for replica in deployment.replicas:
            meters = manager.meters_of(replica.id)
            worker = described.get(replica.id)
            row = {
                "id": replica.id,
                "role": role,
                "state": _state(replica, replica.id in serving, snapshot.replace.get(replica.id)),
                "node": replica.node,
                "pid": replica.pid,
                "identity": worker and worker.identity,
                "tokenizer": worker and worker.tokenizer,
                "max_model_len": worker and worker.max_model_len,
                "load": _load(meters) if meters else None,
                "links": _links(meters),
            }
            workers.append(row)
    deployments = [snapshot.routers, *snapshot.roles.values()]
    return {
        "name": manager.service,
        "model": settings.served_model_name or settings.model,
        "roles": roles,
        "routers": list(_routers(manager, snapshot).values()),
        "workers": workers,
        "failures": [each.failure for each in deployments if each.failure],
        "warnings": manager.fleet.mismatches(),
    }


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


def _state(replica: ReplicaInfo, serving: bool, replace: str | None) -> str:
    if replica.state == "stopping" or replace == "now":
        return "draining"
    if replica.state == "running":
        return "ready" if serving else "unreachable"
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
