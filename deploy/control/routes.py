"""The routes under /admin that manage the service. docs/cluster.md describes them."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray.exceptions import RayError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from deploy.control import report
from deploy.control.manager import Manager
from deploy.ray_compat.session import file_loss

MOST_WORKERS = 1024
BODY_BYTES = 4096


class AdminBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Scale(AdminBody):
    prefill: int | None = Field(None, ge=0, le=MOST_WORKERS)
    decode: int | None = Field(None, ge=1, le=MOST_WORKERS)
    auto: bool = False


class Drain(AdminBody):
    worker: str = Field(max_length=100)


def control_routes(manager: Manager) -> list[Route]:
    def route(path: str, handler: Callable[..., Any], kind: type[AdminBody] | None = None) -> Route:
        """A GET that reports on a snapshot, or a POST with a body of this `kind`."""

        async def endpoint(request: Request) -> Response:
            try:
                if kind is None:
                    return JSONResponse(handler(manager, await manager.snapshot()))
                return JSONResponse(await handler(manager, await _read(request, kind)))
            except (RayError, TimeoutError):
                raise HTTPException(503, "Ray Serve's controller doesn't answer") from None

        return Route(path, endpoint, methods=["POST" if kind else "GET"])

    return [
        route("/status", report.status),
        route("/targets", report.targets),
        route("/scale", _scale, Scale),
        route("/drain", _drain, Drain),
        route("/restart", _restart, AdminBody),
        route("/stop", _stop, AdminBody),
    ]


async def _scale(manager: Manager, body: Scale) -> dict[str, Any]:
    if body.prefill is None and body.decode is None and not body.auto:
        raise HTTPException(400, "give a count for prefill or decode, or auto")
    snapshot = await manager.snapshot()
    if body.prefill and "prefill" not in snapshot.roles:
        raise HTTPException(409, "a service that started with --prefill 0 has no such role")
    await _require_scaler(manager)
    for role, wanted in snapshot.wanted.items():
        if (count := getattr(body, role)) is not None:
            await manager.pin(role, count)
        elif body.auto:
            await manager.release(role, wanted)
    return {}


async def _drain(manager: Manager, body: Drain) -> dict[str, Any]:
    worker = body.worker
    if worker not in await _workers(manager):
        raise HTTPException(404, f"no worker {worker!r} is running; `baton status` lists them")
    return await _replace(manager, [worker])


async def _restart(manager: Manager, _: AdminBody) -> dict[str, Any]:
    return await _replace(manager, await _workers(manager))


async def _stop(manager: Manager, _: AdminBody) -> dict[str, Any]:
    await manager.remove_service()
    return {}


async def _workers(manager: Manager) -> list[str]:
    roles = (await manager.snapshot()).roles.values()
    return [worker for role in roles for worker in role.ids("running")]


async def _replace(manager: Manager, workers: list[str]) -> dict[str, Any]:
    await _require_scaler(manager)
    if lost := file_loss():
        raise HTTPException(409, lost)
    for worker in workers:
        await manager.store.put(f"replace/{worker}", "soon", overwrite=False)
    return {"workers": workers}


async def _require_scaler(manager: Manager) -> None:
    if not await manager.controller.can_scale():
        raise HTTPException(409, "this needs `external_scaler_enabled: true` in the Serve config")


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
