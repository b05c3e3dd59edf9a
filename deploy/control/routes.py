"""The routes under /admin that manage the service. docs/cluster.md describes them."""

import secrets
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray.exceptions import RayError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.errors import SetupError
from baton.settings import KEYS
from deploy.control import next_settings, report
from deploy.control.flips import OTHER
from deploy.control.manager import Manager
from deploy.control.snapshot import Snapshot
from deploy.control.update_state import UpdateRequest
from deploy.ray_compat.session import file_loss

MOST_WORKERS = 1024
BODY_BYTES = 2**16
CALLED_OFF = "It was called off by `baton update --rollback`."
_NO_PREFILL = "a service that started with --prefill 0 has no such role"
_UPDATING = "an update is under way; wait for it, or end it with `baton update --rollback`"


class AdminBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Scale(AdminBody):
    prefill: int | None = Field(None, ge=0, le=MOST_WORKERS)
    decode: int | None = Field(None, ge=1, le=MOST_WORKERS)
    auto: bool = False


class OneWorker(AdminBody):
    worker: str = Field(max_length=100)


class Change(AdminBody):
    settings: dict[str, Any] = {}
    reset: list[str] = []
    directory: str | None = None
    rollback: bool = False
    dry_run: bool = False
    spares: bool = True


def control_routes(manager: Manager) -> list[Route]:
    def route(path: str, handler: Callable[..., Any], kind: type[AdminBody] | None = None) -> Route:
        """A GET that reports on a snapshot, or a POST with a body of this `kind`."""

        async def endpoint(request: Request) -> Response:
            try:
                if kind is None:
                    return JSONResponse(handler(manager, await manager.snapshot()))
                return JSONResponse(await handler(manager, await _read(request, kind)))
            except SetupError as error:
                raise HTTPException(400, str(error)) from None
            except (RayError, TimeoutError):
                raise HTTPException(503, "Ray Serve's controller doesn't answer") from None

        return Route(path, endpoint, methods=["POST" if kind else "GET"])

    return [
        route("/status", report.status),
        route("/targets", report.targets),
        route("/scale", _scale, Scale),
        route("/drain", _drain, OneWorker),
        route("/restart", _restart, AdminBody),
        route("/flip", _flip, OneWorker),
        route("/update", _update, Change),
        route("/stop", _stop, AdminBody),
    ]


async def _scale(manager: Manager, body: Scale) -> dict[str, Any]:
    if body.prefill is None and body.decode is None and not body.auto:
        raise HTTPException(400, "give a count for prefill or decode, or auto")
    snapshot = await _changeable(manager)
    if body.prefill and "prefill" not in snapshot.pools:
        raise HTTPException(409, _NO_PREFILL)
    counts = {role: getattr(body, role) for role in snapshot.pools}
    pins = {role: count for role, count in counts.items() if count is not None}
    await manager.scale(snapshot, pins, release=body.auto)
    return {}


async def _drain(manager: Manager, body: OneWorker) -> dict[str, Any]:
    _require_worker(manager, await _changeable(manager), body.worker)
    return await _replace(manager, [body.worker])


async def _restart(manager: Manager, _: AdminBody) -> dict[str, Any]:
    return await _replace(manager, _workers(manager, await _changeable(manager)))


async def _flip(manager: Manager, body: OneWorker) -> dict[str, Any]:
    snapshot = await _changeable(manager)
    _require_worker(manager, snapshot, body.worker)
    if "prefill" not in snapshot.pools:
        raise HTTPException(409, _NO_PREFILL)
    if not snapshot.is_met_by(manager.fleet):
        raise HTTPException(409, "workers are starting, draining or flipping; try again after that")
    (role,) = (each.role for each in snapshot.members(manager.fleet) if each.id == body.worker)
    if snapshot.wanted[role] == 1:
        raise HTTPException(409, f"{body.worker} is the only {role} worker")
    await manager.flip(snapshot, OTHER[role], body.worker)
    return {"role": OTHER[role]}


async def _update(manager: Manager, body: Change) -> dict[str, Any]:
    updates, now = manager.updates, manager.settings
    update = await updates.latest()
    if body.rollback and (body.settings or body.reset):
        raise HTTPException(400, "a rollback takes no settings")
    if body.rollback and update.stage != "over" and not body.dry_run:
        await updates.set_once(f"cancel/{update.number}", CALLED_OFF)
        return {"number": update.number, "calls_off": True}
    update = (await _changeable(manager)).update
    if lost := file_loss():
        raise HTTPException(409, lost)
    now = (await updates.settings(update.version)).model_copy(update=now.secrets())
    if not body.rollback:
        settings = next_settings.changed(now, body.settings, body.reset, body.directory)
    elif update.previous is None:
        raise HTTPException(409, "this service has had no other settings")
    else:
        settings = next_settings.with_names_of(now, await updates.settings(update.previous))
    request = UpdateRequest(
        id=secrets.token_hex(8),
        settings=settings.model_copy(update=dict.fromkeys(KEYS)),
        summary=next_settings.summary(now, settings),
        **body.model_dump(include={"directory", "dry_run", "spares"}),
    ).model_dump_json()
    if await updates.set_once(f"request/{update.number + 1}", request) != request:
        raise HTTPException(409, _UPDATING)
    manager.wake.set()
    return {"number": update.number + 1}


async def _stop(manager: Manager, _: AdminBody) -> dict[str, Any]:
    await manager.remove_service()
    return {}


def _workers(manager: Manager, snapshot: Snapshot) -> list[str]:
    """A worker serves a moment before Serve calls it running."""
    return [
        replica.id
        for pool in snapshot.pools.values()
        for replica in pool.replicas
        if replica.state == "running"
        or (replica.state == "starting" and manager.fleet.groups_of(replica.id))
    ]


def _require_worker(manager: Manager, snapshot: Snapshot, worker: str) -> None:
    if worker not in _workers(manager, snapshot):
        raise HTTPException(404, f"no worker {worker!r} is running; `baton status` lists them")


async def _replace(manager: Manager, workers: list[str]) -> dict[str, Any]:
    if lost := file_loss():
        raise HTTPException(409, lost)
    for worker in workers:
        await manager.store.put(f"replace/{worker}", "soon", overwrite=False)
    return {"workers": workers}


async def _changeable(manager: Manager) -> Snapshot:
    if not await manager.controller.can_scale():
        raise HTTPException(409, "this needs `external_scaler_enabled: true` in the Serve config")
    snapshot = await manager.snapshot()
    if snapshot.update.stage != "over":
        raise HTTPException(409, _UPDATING)
    return snapshot


async def _read(request: Request, kind: type[AdminBody]) -> AdminBody:
    data = b""
    async for chunk in request.stream():
        data += chunk
        if len(data) > BODY_BYTES:
            raise HTTPException(413, f"the body is over {BODY_BYTES} bytes")
    try:
        return kind.model_validate_json(data or b"{}")
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "the body"
        raise HTTPException(400, f"{field}: {problem['msg']}") from None
