"""What can be refused on this machine before Ray starts. Calling these imports torch."""

from pathlib import Path

from baton.engine_config import Resources
from baton.settings import Settings
from baton.worker.spec import engine_config
from deploy.resources import divide, usable_cores


def count_gpus(settings: Settings) -> int:
    import torch

    return 0 if settings.device == "cpu" else torch.cuda.device_count()


def check(settings: Settings) -> tuple[int, Resources]:
    """Raise what a worker or the router would. Returns the GPU count and a rank's resources."""
    from router import server

    gpus = count_gpus(settings)
    resources = divide(settings, usable_cores(), gpus)
    check_workers(Path(settings.model), settings, resources)
    server.check(Path(settings.model), settings)
    return gpus, resources


def check_workers(folder: Path, settings: Settings, resources: Resources) -> None:
    """Raise the SetupError that a worker would, without loading any weights."""
    from baton.engine import sizing
    from baton.engine.load_plan import LoadPlan

    plans: dict[int, LoadPlan] = {}  # By the number of ranks: reading one is slow.
    for role in settings.worker_counts():
        config = engine_config(settings, role, resources)
        if config.ranks not in plans:
            plans[config.ranks] = LoadPlan.read(folder, config)
        plan = plans[config.ranks]
        spare = sizing.spare_memory(config, plan.weight_bytes)
        sizing.size_pools(config, plan.share.layout, plan.spec.max_model_len, spare)
