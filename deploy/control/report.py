"""The service as JSON, for `baton status` and for Prometheus."""

from typing import Any

from baton.network import endpoint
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
            meter = manager.meters.get(replica.id)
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
                "load": meter and _load(meter),
                "links": _links(meter) if meter else [],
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


def _load(meter: Meter) -> dict[str, float]:
    return {
        "waiting": meter.status.waiting,
        "running": meter.status.running,
        "cache_usage": meter.status.cache_usage,
        "prompt_tokens_per_second": meter.rate("prompt_tokens"),
        "generated_tokens_per_second": meter.rate("generated_tokens"),
        "step_seconds": meter.step_seconds,
    }


def _links(meter: Meter) -> list[dict[str, Any]]:
    return [
        {
            "source": peer.source_id,
            "transport": peer.transport or None,
            "bytes": peer.bytes,
            "bytes_per_second": peer.bytes / peer.seconds if peer.seconds else 0,
        }
        for peer in meter.status.peers
    ]
