"""A replica's process: its environment, its actor, Serve's port in it, and its logs."""

import logging
from collections.abc import Callable
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import ray
from ray._private.worker import global_worker
from ray.serve._private import replica as serve_replica

from baton.network import endpoint

ENVIRONMENT = {
    # Serve runs a grpc.aio server on each replica's main loop, and grpc.aio doesn't work from two
    # loops in one process. So our servers run on that loop too.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Each replica would report on Serve's requests ten times a second, though it gets none.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "0",
    # With the other GPUs hidden, UCX can't copy from them directly.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
}
ON_THE_HEAD = {"resources": {"node:__internal_head__": 0.001}}
PACKAGES = ("baton", "decode_worker", "deploy", "kv_transfer", "prefill_worker", "router")
PROGRESS = ("baton.models.loader", "baton.kernels", "deploy.control")
FILE_BYTES = 64 * 2**20


def replica_name(deployment: str, tag: str) -> str:
    """One name for Serve's replica and for the worker or router in it."""
    return f"{deployment}-{tag}"


def replica_killer(service: str, deployment: str, name: str) -> Callable[[], None]:
    tag = name.removeprefix(f"{deployment}-")
    actor = ray.get_actor(f"SERVE_REPLICA::{service}#{deployment}#{tag}", "serve")
    return lambda: ray.kill(actor)


def confine_serve_port() -> None:
    """Serve opens a port in each replica on all interfaces, and has no setting to stop it."""
    add_port = serve_replica.add_port_to_grpc_server

    def add_port_on_node(server: Any, address: str) -> int:
        _, _, port = address.rpartition(":")
        return add_port(server, endpoint(ray.util.get_node_ip_address(), int(port)))

    serve_replica.add_port_to_grpc_server = add_port_on_node


def log_folder() -> Path:
    """Among Ray's own logs on this node."""
    return Path(global_worker.node.get_logs_dir_path(), "baton")


def configure_logs(name: str) -> None:
    """All lines go to a file. Stderr, which Ray copies to the terminal, gets no request's."""
    terminal = logging.StreamHandler()
    terminal.setFormatter(logging.Formatter(f"{name}: %(message)s"))
    terminal.addFilter(
        lambda record: record.levelno >= logging.WARNING or record.name.startswith(PROGRESS)
    )
    log_folder().mkdir(exist_ok=True)
    file = RotatingFileHandler(log_folder() / f"{name}.log", maxBytes=FILE_BYTES, backupCount=1)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[terminal, file], force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
