"""The Ray driver of `baton serve`. It runs under the supervisor, in its folder.

It reads the settings from the first line of stdin, and stops the service when stdin closes.
"""

import asyncio
import importlib
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NoReturn

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings
from deploy.failures import describe
from deploy.launch.check import check
from deploy.ray_compat import cluster
from deploy.resources import divide_cluster, has_gangs, plural, usable_cores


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
        connect = _join_ray if settings.address else _start_ray
        resources = connect(settings, interrupt)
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
        gpus, resources, _ = checking.result()
    gpu = "a GPU" if resources.sharers == 1 else f"1/{resources.sharers} of a GPU"
    each = plural(resources.threads, "CPU thread") if resources.gpu is None else gpu
    whose = "for each rank" if has_gangs(settings) else "each"
    print(f"Starting {_workers(settings)}, with {each} {whose} ...", flush=True)
    cluster.start_private(Path.cwd(), usable_cores(), gpus)
    return resources


def _join_ray(settings: Settings, interrupt: Interrupt) -> Resources:
    assert settings.address
    interrupt.watch()
    print(f"Joining the Ray cluster at {settings.address} ...", flush=True)
    resources = divide_cluster(settings, cluster.join(settings.address))
    devices = "CPUs" if resources.gpu is None else "GPUs"
    print(f"Starting {_workers(settings)}, on {devices} ...", flush=True)
    return resources


async def _serve(settings: Settings, resources: Resources, interrupt: Interrupt) -> None:
    from deploy.launch.service import Service

    service = Service(settings)
    await service.claim_name()
    interrupt.orderly = bool(settings.address)  # A private Ray simply goes with us.
    try:
        await service.deploy(resources)
        if await service.await_ready(interrupt):
            interrupt.orderly = True
            print(await service.banner(), flush=True)
            if settings.detach:
                _exit()
            await service.watch(interrupt)
    finally:
        if interrupt.orderly:
            await service.remove()


def _workers(settings: Settings) -> str:
    counts = settings.worker_counts()
    decode = plural(counts["decode"], "decode worker")
    return f"{counts['prefill']} prefill and {decode}" if "prefill" in counts else decode


if __name__ == "__main__":
    main()
