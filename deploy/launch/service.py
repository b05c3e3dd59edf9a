"""A named service on the Ray cluster that the driver is connected to, from start to removal."""

import asyncio
import logging
import secrets
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from ray import serve

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.network import endpoint
from baton.settings import KEYS, KeyName, Settings
from deploy import saved_keys
from deploy.app import assemble
from deploy.config import variable
from deploy.ray_compat.controller import Controller
from deploy.ray_compat.replica import log_folder
from deploy.ray_compat.session import file_loss
from deploy.ray_compat.store import Store, key_prefix
from deploy.remote import DEFAULT_URL, WILDCARDS
from deploy.resources import ROLE_LABEL

# For Serve's own logs. Its reports of failed replicas are tracebacks; we print one line for those.
QUIET = {"log_level": "CRITICAL", "enable_access_log": False}
KEY_LABELS = {"api_key": "API key", "admin_key": "Admin key"}
POLL_SECONDS = 0.25
PLACEMENT_SECONDS = 20
IDLE_POLL_SECONDS = 5


class Service:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = settings.name
        self._generation = secrets.token_hex(8)
        self._keys = key_prefix(self._generation)
        logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
        # A shared cluster's controller keeps its logs. If Serve is running, this changes nothing.
        serve.start(proxy_location="Disabled", logging_config=None if settings.address else QUIET)
        self._controller = Controller(self._name, settings.worker_counts())
        self._store = Store(self._name)

    async def claim_name(self) -> None:
        """Serve would replace an application of the same name without a word."""
        await self._await_deletion()
        if not self._controller.status().ended:
            raise SetupError(
                f"This cluster already runs {self._name!r}: choose another --name, "
                "or end that one with `baton stop`."
            )

    async def deploy(self, resources: Resources) -> None:
        for name in KEYS:
            spare = saved_keys.earlier_or_new(self._settings.port, name)
            await self._store.put(f"{self._keys}spare/{name}", spare)
            if key := getattr(self._settings, name):
                await self._store.put(f"{self._keys}given/{name}", key)
        app = assemble(self._settings, resources, self._generation)
        target = serve.RunTarget(
            app, self._name, route_prefix=None, logging_config=QUIET, external_scaler_enabled=True
        )
        serve.run_many(
            [target],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )

    async def await_ready(self, interrupt: threading.Event) -> bool:
        """False if it was interrupted or removed first. Raises SetupError."""
        explain_at = time.monotonic() + PLACEMENT_SECONDS
        while not interrupt.is_set() and not (status := self._controller.status()).ended:
            if status.failure:
                raise SetupError(status.failure)
            if status.state == "RUNNING" and await self._store.get(f"{self._generation}/up"):
                return True
            if self._settings.address and time.monotonic() > explain_at:
                explain_at = float("inf")
                await self._explain_wait(status.deployments)
            await asyncio.sleep(POLL_SECONDS)
        return False

    async def banner(self) -> str:
        settings = self._settings
        host = WILDCARDS.get(settings.host, settings.host)
        if settings.address and settings.host in WILDCARDS:
            routers = await self._controller.deployment("router")
            host = min(router.node for router in routers.replicas if router.node)
        url = f"{'https' if settings.ssl_certfile else 'http'}://{endpoint(host, settings.port)}"
        beside_python = Path(sys.executable).with_name("baton")
        on_path = shutil.which("baton") == str(beside_python) or not beside_python.exists()
        command = "baton" if on_path else shlex.quote(str(beside_python))
        option = "" if url == DEFAULT_URL else f" --url {shlex.quote(url)}"
        files = await self._save_made_keys()
        keys = "".join(f"  {KEY_LABELS[name]:<12}in {file}\n" for name, file in files.items())

        def with_key(name: KeyName) -> str:
            if name not in files or saved_keys.find(url, name):
                return command
            return f"{variable(name)}=$(cat {shlex.quote(str(files[name]))}) {command}"

        stop = f"`{with_key('admin_key')} stop{option}`" if settings.detach else "Ctrl-C"
        where = "" if settings.detach else " from another terminal"
        return (
            f"\nBaton is serving {settings.served_model_name}. {stop} stops it.\n"
            f"  OpenAI API  {url}/v1\n"
            f"  gRPC        {endpoint(host, settings.grpc_port)}\n"
            f"  Metrics     {url}/metrics\n"
            f"  Logs        {log_folder()}\n"
            f"{keys}\nTry it{where}:\n  {with_key('api_key')} chat{option}"
        )

    async def watch(self, interrupt: threading.Event) -> None:
        """Report failures, until interrupted or until `baton stop`."""
        reported, lost, idle_until = None, None, 0.0
        while not interrupt.wait(1):
            if not lost and (lost := file_loss()):
                print(f"warning: {lost}", file=sys.stderr, flush=True)
            if not self._controller.replicas_changed() and time.monotonic() < idle_until:
                continue
            status = self._controller.status()
            if status.ended:
                return
            healthy = all(state == "HEALTHY" for state in status.deployments.values())
            idle_until = time.monotonic() + IDLE_POLL_SECONDS if healthy else 0
            failure = status.failure
            if status.deployments.get("router") == "UNHEALTHY":  # The router reports lost workers.
                failure = failure or "A router died."
            if failure and failure != reported:
                print(f"warning: {failure} Starting another.", file=sys.stderr, flush=True)
            reported = failure

    async def remove(self) -> None:
        """Returns once the replicas have drained."""
        await self._controller.delete()
        await self._await_deletion()
        await self._store.delete(self._keys)

    async def _save_made_keys(self) -> dict[KeyName, Path]:
        """The routers may have saved them on other machines."""
        made = await self._store.under(f"{self._keys}made/")
        port = self._settings.port
        return {name: saved_keys.save(port, name, made[name]) for name in KEYS if name in made}

    async def _await_deletion(self) -> None:
        while self._controller.status().state == "DELETING":
            await asyncio.sleep(POLL_SECONDS)

    async def _explain_wait(self, deployments: Iterable[str]) -> None:
        for name in deployments:
            deployment = await self._controller.deployment(name)
            if deployment.ids("pending"):
                gpus = "a free GPU" if deployment.ranks == 1 else f"{deployment.ranks} free GPUs"
                needs = f" and {gpus}" if deployment.gpus else ""
                print(f"Waiting for a node with {ROLE_LABEL}={name}{needs} ...", flush=True)
