"""The router as its host sees it: start it, tell it where the workers are, stop it."""

import contextlib
import gc
import ipaddress
import os
import socket
from collections.abc import Iterable
from pathlib import Path

from baton.errors import SetupError
from baton.network import endpoint, family
from baton.settings import Settings
from router.api.access import HttpAccess, load_certificate
from router.api.admin import worker_routes
from router.api.grpc_server import GrpcServer
from router.api.http_server import HttpServer
from router.assets import ModelAssets
from router.dispatch.fleet import Fleet
from router.pipeline import Pipeline
from router.versions import Versions

GRACE_SECONDS = 2
"""At a stop, how long clients have to take their last message."""


def check(folder: Path, settings: Settings) -> None:
    """Raise the SetupError that a router would, without a port or a worker. Blocks."""
    load_certificate(settings)
    ModelAssets.load(folder, settings)


def tune_gc() -> None:
    """Each step makes a few objects for each stream, which live until the next.

    At its default threshold, Python would walk them several times a step and promote them, and
    then stop every stream to walk all that was ever imported.
    """
    gc.freeze()
    gc.set_threshold(50_000)


class Router:
    """Runs on the caller's event loop, and installs no signal handlers."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        secret: str,
        version: int = 0,
        update_key: str | None = None,
    ) -> None:
        """`secret` is what this service's workers ask of their callers.

        `update_key` stands in for an admin key that the settings lack, where only updates need one.
        """
        self._folder, self._version, self._update_key = folder, version, update_key
        self.fleet = Fleet(settings, secret)
        self.versions = Versions(self.fleet)
        self.pipeline = Pipeline(self.versions, self.fleet)
        self.admin_routes = worker_routes(self.fleet)
        """Those under /admin. The host may add its own before `start`."""
        self._running = contextlib.AsyncExitStack()

    async def start(self) -> None:
        """Start both servers. Raises SetupError, and then holds no port."""
        settings = self.fleet.settings
        certificate = load_certificate(settings)
        pipeline = self.pipeline
        pipeline.metrics.certificate_expiry = certificate.expires_at if certificate else None
        await self.versions.load(self._version, self._folder, settings)
        self.versions.serve(self._version, [self._version], updating=False)
        tune_gc()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(pipeline.log.close)
            stack.callback(self.versions.close)
            listener = stack.enter_context(_listen(settings.host, settings.port, "--port"))
            ip, *_ = listener.getsockname()
            # gRPC can't say why it fails to bind, so try its port with a plain socket first.
            _listen(ip, settings.grpc_port, "--grpc-port").close()
            on_loopback = ipaddress.ip_address(ip).is_loopback
            if not (on_loopback or settings.api_key or settings.no_api_key):
                raise SetupError(
                    f"anyone who can reach {settings.host} would be served: set BATON_API_KEY on "
                    "the routers' nodes, or no-api-key if a proxy checks the callers"
                )
            grpc_server = GrpcServer(pipeline)
            await grpc_server.start(endpoint(ip, settings.grpc_port), certificate)
            stack.push_async_callback(grpc_server.stop, GRACE_SECONDS)
            access = HttpAccess(settings, on_loopback, self._update_key)
            http_server = HttpServer(pipeline, access, self.admin_routes)
            http_server.start(listener, certificate)
            stack.push_async_callback(http_server.stop, GRACE_SECONDS)
            self._running = stack.pop_all()

    async def set_workers(self, addresses: Iterable[str]) -> None:
        """Give the gRPC addresses of all live workers. One that doesn't answer is skipped."""
        await self.fleet.set_workers(addresses)

    async def stop(self) -> None:
        """Requests in flight end with an error."""
        await self.fleet.close()
        await self._running.aclose()


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        *_, address = socket.getaddrinfo(host, port, family(host))[0]
        ip, *_ = address
    except (OSError, UnicodeError):
        raise SetupError(f"can't listen on {host}: no such host; choose another --host") from None
    try:
        listener = socket.create_server((ip, port), family=family(host))
    except OSError as error:
        reason = os.strerror(error.errno).lower() if error.errno else error
        raise SetupError(f"can't listen on {host}:{port} ({flag}): {reason}") from None
    # Connections inherit this. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
