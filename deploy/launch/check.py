"""What can be refused on this machine before Ray starts. A call imports torch; no weights load."""

from pathlib import Path

from baton.engine_config import Resources
from baton.settings import Settings
from deploy.preflight import check_router, check_without_weights, load_plans
from deploy.resources import divide, usable_cores

__all__ = ["check", "check_without_weights", "count_gpus"]


def count_gpus(settings: Settings) -> int:
    import torch

    return 0 if settings.device == "cpu" else torch.cuda.device_count()


def check(settings: Settings) -> tuple[int, Resources]:
    """Raise what a worker or the router would. Returns the GPU count and a rank's resources."""
    from baton.engine import sizing

    folder = Path(settings.model)
    gpus = count_gpus(settings)
    resources = divide(settings, usable_cores(), gpus)
    for _, config, plan in load_plans(folder, settings, resources, weights=True):
        spare = sizing.spare_memory(config, plan.weight_bytes)
        sizing.size_pools(config, plan.shard.layout, plan.spec.max_model_len, spare)
    check_router(folder, settings)
    return gpus, resources
