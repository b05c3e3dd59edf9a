"""What can be refused on this machine before Ray starts. A call imports torch; no weights load."""

from pathlib import Path
from typing import NamedTuple

from baton.engine_config import Resources
from baton.settings import Settings
from deploy.preflight import check_router, load_plans
from deploy.resources import divide, usable_cores


def count_gpus(settings: Settings) -> int:
    import torch

    return 0 if settings.device == "cpu" else torch.cuda.device_count()


class Checked(NamedTuple):
    gpus: int
    resources: Resources
    """A rank's."""
    worker_bytes: int
    """The weights and pools of the largest worker."""


def check(settings: Settings) -> Checked:
    """Raise what a worker or the router would."""
    from baton.engine import sizing

    folder = Path(settings.model)
    gpus = count_gpus(settings)
    resources = divide(settings, usable_cores(), gpus)
    worker_bytes = 0
    for role, config, plan in load_plans(folder, settings, resources, weights=True):
        spare = sizing.spare_memory(config, plan.weight_bytes)
        layout = plan.shard.layout
        sizes = sizing.size_pools(config, layout, plan.spec.max_model_len, spare)
        pools = layout.total_bytes(sizes.on_device) + layout.total_bytes(sizes.on_host)
        worker_bytes = max(worker_bytes, settings.ranks(role) * (plan.weight_bytes + pools))
    check_router(folder, settings)
    return Checked(gpus, resources, worker_bytes)
