"""What can be refused on this machine before Ray starts. Calling these imports torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from baton.settings import Settings
from deploy.resources import Share, divide, usable_cores

if TYPE_CHECKING:
    from baton.worker.preflight import WorkerSpec


def local_spec(settings: Settings, gpus: int | None = None) -> tuple[int, Share, "WorkerSpec"]:
    """This machine's GPU count, unless one is supposed, and what a rank would get of it."""
    import torch

    from baton.worker.preflight import WorkerSpec

    if gpus is None:
        gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    share = divide(settings, usable_cores(), gpus)
    gpu = 0 if share.gpus else None
    return gpus, share, WorkerSpec("preflight", "127.0.0.1", share.threads, share.sharers, gpu)


def check(settings: Settings) -> tuple[int, Share]:
    """Raise what a worker or the router would. Returns the GPU count and a worker's share."""
    from baton.worker.preflight import preflight
    from router import server

    gpus, share, spec = local_spec(settings)
    preflight(Path(settings.model), settings, spec)
    server.check(Path(settings.model), settings)
    return gpus, share
