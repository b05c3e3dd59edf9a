"""What runs in each replica's process: a worker's server or the router, and how they meet."""

import asyncio
import contextlib
import os
import pkgutil
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.serve._private import replica as serve_replica
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from baton.errors import SetupError
from baton.hub import fetch_model
from baton.settings import RoleName, Settings
from deploy import logs
from deploy.failures import describe
from deploy.seats import Share, gpu_ordinal

ROLES = {"prefill": "prefill_worker.role:PrefillRole", "decode": "decode_worker.role:DecodeRole"}
DISCOVERY_SECONDS = 1.0
DISCOVERY_SECONDS_UNTIL_READY = 0.2


class WorkerReplica:
    async def __init__(self, role: RoleName, settings: Settings, share: Share, secret: str) -> None:  # type: ignore[misc]
        worker_id = f"{role}-{secrets.token_hex(3)}"
        with _starting(worker_id):
            # Imported here, so that the driver, the controller and the router load no model code.
            from baton.worker.server import Seat, WorkerServer

            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = gpu_ordinal(ray.get_gpu_ids()[0], visible) if share.gpus else None
            ip = ray.util.get_node_ip_address()
            seat = Seat(worker_id, ip, share.threads, share.sharers, gpu, secret)
            folder = fetch_model(settings)
            self._server = await WorkerServer.start(
                pkgutil.resolve_name(ROLES[role]), folder, settings, seat
            )

    async def address(self) -> str:
        return self._server.address

    async def check_health(self) -> None:
        self._server.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_server"):
            await self._server.stop()


class RouterReplica:
    async def __init__(self, settings: Settings, secret: str, *roles: DeploymentHandle) -> None:  # type: ignore[misc]
        with _starting("router"):
            from router.server import Router

            folder = fetch_model(settings)
            self._router = Router(folder, settings, secret)
            await self._router.start()
        self._discovery = asyncio.create_task(self._discover(roles))

    async def _discover(self, roles: tuple[DeploymentHandle, ...]) -> None:
        known: list[set[str]] = [set() for _ in roles]
        while True:
            known = await asyncio.gather(*map(find_workers, roles, known))
            await self._router.set_workers(sorted(set().union(*known)))
            ready = self._router.ready
            await asyncio.sleep(DISCOVERY_SECONDS if ready else DISCOVERY_SECONDS_UNTIL_READY)

    async def check_health(self) -> None:
        if self._discovery.done():
            self._discovery.result()  # Raises what ended it.

    async def __del__(self) -> None:
        if hasattr(self, "_discovery"):
            self._discovery.cancel()
            await self._router.stop()


async def find_workers(role: DeploymentHandle, known: set[str]) -> set[str]:
    """The addresses of a role's replicas."""
    try:
        answers = await role.broadcast("address").results_async(
            timeout_s=DISCOVERY_SECONDS, return_exceptions=True
        )
    except DeploymentUnavailableError:
        return set()
    except TimeoutError:
        return known
    found = {answer for answer in answers if isinstance(answer, str)}
    # A replica that didn't answer may only be busy. Serve stops listing one that is dead.
    return found if len(found) == len(answers) else found | known


@contextlib.contextmanager
def _starting(name: str) -> Iterator[None]:
    """Prepare this process, and turn any failure to start into one line for the driver to find."""
    logs.configure(name, Path(ray._private.worker.global_worker.node.get_logs_dir_path(), "baton"))
    _confine_serve_port()
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"{name} failed to start: {describe(error)}") from error


def _confine_serve_port() -> None:
    """Serve opens a port in each replica on all interfaces, and has no setting to stop it."""
    add_port = serve_replica.add_port_to_grpc_server

    def add_port_on_node(server: Any, address: str) -> int:
        return add_port(server, address.replace("[::]", ray.util.get_node_ip_address()))

    serve_replica.add_port_to_grpc_server = add_port_on_node
