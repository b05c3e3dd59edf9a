"""The routes under /admin that manage the service. docs/cluster.md describes them."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ray.exceptions import RayError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from deploy.control import report
from deploy.control.manager import Manager

MOST_WORKERS = 1024
BODY_BYTES = 4096

Handler = Callable[[Manager, Request], Awaitable[Any]]


class AdminBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Scale(AdminBody):
    prefill: int | None = Field(None, ge=0, le=MOST_WORKERS)
    decode: int | None = Field(None, ge=1, le=MOST_WORKERS)
    auto: bool = False


class Drain(AdminBody):
    worker: str = Field(max_length=100)


B = TypeVar("B", bound=AdminBody)


def control_routes(manager: Manager) -> list[Route]:
    def route(path: str, method: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                return JSONResponse(await handler(manager, request))
            except (RayError, TimeoutError):
                raise HTTPException(503, "Ray Serve's controller doesn't answer") from None

        return Route(path, endpoint, methods=[method])

    return [
        route("/status", "GET", _status),
        route("/targets", "GET", _targets),
        route("/scale", "POST", _scale),
        route("/drain", "POST", _drain),
        route("/restart", "POST", _restart),
        route("/stop", "POST", _stop),
    ]


async def _status(manager: Manager, _: Request) -> dict[str, Any]:
    return report.status(manager, await manager.snapshot())


async def _targets(manager: Manager, _: Request) -> list[dict[str, Any]]:
    return report.targets(manager, await manager.snapshot())


async def _scale(manager: Manager, request: Request) -> dict[str, Any]:
    body = await _read(request, Scale)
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


async def _drain(manager: Manager, request: Request) -> dict[str, Any]:
    worker = (await _read(request, Drain)).worker
    if worker not in await _workers(manager):
        raise HTTPException(404, f"no worker {worker!r} is running; `baton status` lists them")
    return await _replace(manager, [worker])


async def _restart(manager: Manager, request: Request) -> dict[str, Any]:
    await _read(request, AdminBody)
    return await _replace(manager, await _workers(manager))


async def _stop(manager: Manager, request: Request) -> dict[str, Any]:
    await _read(request, AdminBody)
    await manager.controller.delete()
    return {}


async def _workers(manager: Manager) -> list[str]:
    roles = (await manager.snapshot()).roles.values()
    return [worker for role in roles for worker in role.ids("running")]


async def _replace(manager: Manager, workers: list[str]) -> dict[str, Any]:
    await _require_scaler(manager)
    for worker in workers:
        await manager.store.put(f"replace/{worker}", "soon", overwrite=False)
    return {"workers": workers}


async def _require_scaler(manager: Manager) -> None:
    if not await manager.controller.can_scale():
        raise HTTPException(409, "this needs `external_scaler_enabled: true` in the Serve config")


async def _read(request: Request, kind: type[B]) -> B:
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > BODY_BYTES:
            raise HTTPException(413, f"the body is over {BODY_BYTES} bytes")
    try:
        return kind.model_validate_json(data or b"{}")
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "the body"
        raise HTTPException(400, f"{field}: {problem['msg']}") from None
