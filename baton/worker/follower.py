"""A rank of a worker other than its first. It has no scheduler, and no router calls it."""

from pathlib import Path

from baton.engine import executor
from baton.engine.rank import Rank
from baton.settings import RoleName, Settings
from baton.worker.spec import WorkerSpec, engine_config


def follow(
    role: RoleName,
    folder: Path,
    settings: Settings,
    spec: WorkerSpec,
    rank: int,
    first: tuple[str, int],
) -> None:
    """Blocks until the worker has ended. `first` is the address of rank 0's `Rendezvous`."""
    config = engine_config(settings, role, spec.resources)
    executor.follow(Rank(folder, config, rank, spec.ip), first, spec.secret)
