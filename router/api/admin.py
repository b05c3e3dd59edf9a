"""The routes under /admin."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from router.dispatch.fleet import Fleet


def worker_routes(fleet: Fleet) -> list[Route]:
    async def workers(_: Request) -> Response:
        rows = [
            {
                "id": member.link.worker.id,
                "role": member.link.worker.role,
                "state": "ready" if member.in_service else "draining",
                "node": member.link.worker.node,
                "pid": member.link.worker.pid,
            }
            for member in fleet.members
        ]
        return JSONResponse(sorted(rows, key=lambda row: (row["role"] != "prefill", row["id"])))

    return [Route("/workers", workers)]
