"""The routes under /admin."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from baton.worker.wire import worker_of
from router.dispatch.fleet import Fleet


def worker_routes(fleet: Fleet) -> list[Route]:
    async def workers(_: Request) -> Response:
        rows = [
            {
                "id": link.worker.id,
                "role": link.worker.role,
                "state": "ready" if link.in_service else "draining",
                "node": link.worker.node,
                "pid": link.worker.pid,
                "identity": link.worker.identity,
                "tokenizer": link.worker.tokenizer,
                "max_model_len": link.worker.max_model_len,
            }
            for link in fleet.links.values()
            if link.worker.id == worker_of(link.worker.id)  # Its first attention group.
        ]
        return JSONResponse(sorted(rows, key=lambda row: (row["role"] != "prefill", row["id"])))

    return [Route("/workers", workers)]
