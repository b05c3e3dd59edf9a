"""The Ray driver of `baton serve`. It runs under the supervisor, in its folder.

It reads the settings from the first line of stdin, and stops the service when stdin closes.
"""

import asyncio
import importlib
import multiprocessing
import os
import shlex
import shutil
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings
from deploy.failures import describe
from deploy.launch.check import check
from deploy.ray_compat import cluster
from deploy.remote import DEFAULT_URL, WILDCARDS, endpoint
from deploy.resources import has_gangs, usable_cores

if TYPE_CHECKING:
    from deploy.launch.service import Service


class Interrupt(threading.Event):
    """Set when stdin closes. Until there is something to stop in good order, that ends us."""

    orderly = False

    def watch(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        if not self.orderly:
            _exit()
        self.set()


def main() -> NoReturn:
    line = sys.stdin.readline()
    if not line:
        _exit()
    interrupt = Interrupt()
    try:
        settings = Settings.model_validate_json(line)
        resources = (_join_ray if settings.address else _start_ray)(settings, interrupt)
        asyncio.run(_serve(settings, resources, interrupt))
    except SetupError as error:
        _exit(str(error))
    except Exception as error:
        _exit(describe(error))
    _exit()


def _exit(error: str | None = None) -> NoReturn:
    """Leave at once: the supervisor cleans up, and faster than Ray's exit handlers."""
    if error:
        print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1 if error else 0)


def _start_ray(settings: Settings, interrupt: Interrupt) -> Resources:
    cluster.prepare_environment()
    print(f"Checking {settings.served_model_name} ...", flush=True)
    # In a process that ends, so that torch and its CUDA context don't stay in this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        checking = pool.submit(check, settings)
        interrupt.watch()
        importlib.import_module("deploy.launch.service")  # Slow, so do it while waiting.
        gpus, resources = checking.result()
    threads = f"{resources.threads} CPU thread{'s' * (resources.threads > 1)}"
    gpu = "a GPU" if resources.sharers == 1 else f"1/{resources.sharers} of a GPU"
    each = threads if resources.gpu is None else gpu
    whose = "for each rank" if has_gangs(settings) else "each"
    print(f"Starting {_workers(settings)}, with {each} {whose} ...", flush=True)
    cluster.start_private(Path.cwd(), usable_cores(), gpus)
    return resources


def _join_ray(settings: Settings, interrupt: Interrupt) -> Resources:
    assert settings.address
    interrupt.watch()
    print(f"Joining the Ray cluster at {settings.address} ...", flush=True)
    cluster.join(settings.address)
    from deploy.app import rank_resources

    resources = rank_resources(settings)
    print(
        f"Starting {_workers(settings)}, on {'CPUs' if resources.gpu is None else 'GPUs'} ...",
        flush=True,
    )
    return resources


async def _serve(settings: Settings, resources: Resources, interrupt: Interrupt) -> None:
    from deploy.launch.service import Service

    service = Service(settings)
    await service.claim_name()
    interrupt.orderly = bool(settings.address)  # A private Ray simply goes with us.
    try:
        service.deploy(resources)
        if await service.await_ready(interrupt):
            interrupt.orderly = True
            print(await _banner(settings, service), flush=True)
            if settings.detach:
                _exit()
            await service.watch(interrupt)
    finally:
        if interrupt.orderly:
            await service.remove()


def _workers(settings: Settings) -> str:
    counts = settings.worker_counts()
    listed = " and ".join(f"{count} {role}" for role, count in counts.items())
    return f"{listed} worker{'s' * (counts['decode'] > 1)}"


async def _banner(settings: Settings, service: "Service") -> str:
    host = WILDCARDS.get(settings.host, settings.host)
    if settings.address and settings.host in WILDCARDS:
        host = await service.router_node()
    url = f"{'https' if settings.ssl_certfile else 'http'}://{endpoint(host, settings.port)}"
    beside_python = Path(sys.executable).with_name("baton")
    on_path = shutil.which("baton") == str(beside_python) or not beside_python.exists()
    command = "baton" if on_path else shlex.quote(str(beside_python))
    option = "" if url == DEFAULT_URL else f" --url {shlex.quote(url)}"
    stop = f"`{command} stop{option}`" if settings.detach else "Ctrl-C"
    return (
        f"\nBaton is serving {settings.served_model_name}. {stop} stops it.\n"
        f"  OpenAI API  {url}/v1\n"
        f"  gRPC        {endpoint(host, settings.grpc_port)}\n"
        f"  Metrics     {url}/metrics\n"
        f"  Logs        {service.logs}\n"
        f"\nTry it{'' if settings.detach else ' from another terminal'}:\n  {command} chat{option}"
    )


if __name__ == "__main__":
    main()
