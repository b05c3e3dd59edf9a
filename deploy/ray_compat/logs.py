"""Where a replica's log lines go."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from ray._private.worker import global_worker

PACKAGES = ("baton", "decode_worker", "deploy", "kv_transfer", "prefill_worker", "router")
PROGRESS = ("baton.models.loader", "baton.kernels", "deploy.control")
FILE_BYTES = 64 * 2**20


def folder() -> Path:
    """Among Ray's own logs on this node."""
    return Path(global_worker.node.get_logs_dir_path(), "baton")


def configure(name: str) -> None:
    """All lines go to a file. Stderr, which Ray copies to the terminal, gets no request's."""
    terminal = logging.StreamHandler()
    terminal.setFormatter(logging.Formatter(f"{name}: %(message)s"))
    terminal.addFilter(
        lambda record: record.levelno >= logging.WARNING or record.name.startswith(PROGRESS)
    )
    folder().mkdir(exist_ok=True)
    file = RotatingFileHandler(folder() / f"{name}.log", maxBytes=FILE_BYTES, backupCount=1)
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[terminal, file], force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
