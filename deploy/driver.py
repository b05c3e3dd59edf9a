"""The Ray driver of a local service. It runs under the keeper, in the keeper's folder.

It reads the settings from the first line of stdin, and stops when stdin closes.
"""

import importlib
import logging
import multiprocessing
import os
import shlex
import shutil
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NoReturn

from baton.errors import SetupError
from baton.settings import Settings
from deploy import private_ray
from deploy.check import check
from deploy.failures import describe, explain_status
from deploy.remote import Remote
from deploy.seats import Share, usable_cores

APP = "default"
# For Serve's own logs. Its reports of failed replicas are tracebacks; we print one line for those.
QUIET = {"log_level": "CRITICAL", "enable_access_log": False}


def main() -> NoReturn:
    line = sys.stdin.readline()
    if not line:
        _exit()
    serving, stopping = threading.Event(), threading.Event()
    try:
        settings = Settings.model_validate_json(line)
        private_ray.prepare_environment()
        print(f"Checking {settings.served_model_name} ...", flush=True)
        # In a process that ends, so that torch and its CUDA context don't stay in this one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            checking = pool.submit(check, settings)
            threading.Thread(target=_watch_stdin, args=(serving, stopping), daemon=True).start()
            importlib.import_module("deploy.app")  # Slow, so do it while waiting.
            gpus, share = checking.result()
        print(f"Starting {_workers(settings, share)} ...", flush=True)
        _deploy(settings, gpus)
        _await_health(settings, stopping)
        serving.set()
        print(_welcome(settings), flush=True)
        _serve_until(stopping)
    except SetupError as error:
        _exit(str(error))
    except Exception as error:
        _exit(describe(error))
    _exit()


def _exit(error: str | None = None) -> NoReturn:
    """Leave at once: the keeper cleans up, and faster than Ray's exit handlers."""
    if error:
        print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(1 if error else 0)


def _watch_stdin(serving: threading.Event, stopping: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    if not serving.is_set():
        _exit()
    stopping.set()


def _deploy(settings: Settings, gpus: int) -> None:
    from ray import serve

    from deploy.app import build

    private_ray.start(Path.cwd(), usable_cores(), gpus)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    target = serve.RunTarget(build(settings), APP, route_prefix=None, logging_config=QUIET)
    serve.run_many(
        [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
    )


def _failure() -> str | None:
    """What is wrong with a replica, if anything."""
    from ray import serve

    app = serve.status().applications[APP]
    for name, deployment in app.deployments.items():
        if failure := explain_status(name, deployment.message):
            return failure
    return " ".join(app.message.split()) if app.status == "DEPLOY_FAILED" else None


def _await_health(settings: Settings, stopping: threading.Event) -> None:
    service = Remote.of(settings)
    while not service.healthy():
        if failure := _failure():
            raise SetupError(failure)
        stopping.wait(0.5)


def _serve_until(stopping: threading.Event) -> None:
    from ray import serve

    reported = None
    while not stopping.wait(2):
        failure = _failure()
        if failure and failure != reported:
            print(f"warning: {failure} Starting another.", file=sys.stderr, flush=True)
        reported = failure
    serve.shutdown()  # The router first, then the workers that it calls.


def _workers(settings: Settings, share: Share) -> str:
    counts = " and ".join(f"{count} {role}" for role, count in settings.worker_counts().items())
    plural = "s" * (settings.decode > 1)
    threads = f"{share.threads} CPU thread{'s' * (share.threads > 1)}"
    gpu = "a GPU" if share.sharers == 1 else f"1/{share.sharers} of a GPU"
    return f"{counts} worker{plural}, with {gpu if share.gpus else threads} each"


def _welcome(settings: Settings) -> str:
    url = Remote.of(settings).url
    host = url.partition("://")[2].rpartition(":")[0]
    beside_python = Path(sys.executable).with_name("baton")
    on_path = shutil.which("baton") == str(beside_python) or not beside_python.exists()
    command = "baton" if on_path else shlex.quote(str(beside_python))
    option = "" if url == "http://127.0.0.1:8000" else f" --url {shlex.quote(url)}"
    return (
        f"\nBaton is serving {settings.served_model_name}. Ctrl-C stops it.\n"
        f"  OpenAI API  {url}/v1\n"
        f"  gRPC        {host}:{settings.grpc_port}\n"
        f"  Metrics     {url}/metrics\n"
        f"  Logs        {Path.cwd()}/session_latest/logs/baton\n"
        f"\nTry it from another terminal:\n  {command} chat{option}"
    )


if __name__ == "__main__":
    main()
