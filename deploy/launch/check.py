"""What can be refused on this machine before Ray starts. A call imports torch; no weights load."""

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
    from baton.engine import sizing
    from baton.engine.load_plan import LoadPlan
    from router import server

    folder = Path(settings.model)
    gpus = count_gpus(settings)
    resources = divide(settings, usable_cores(), gpus)
    plans: dict[tuple[int, int], LoadPlan] = {}  # By layout: reading one is slow.
    for role in settings.worker_counts():
        config = engine_config(settings, role, resources)
        if (layout := (config.ranks, config.groups)) not in plans:
            plans[layout] = LoadPlan.read(folder, config)
        plan = plans[layout]
        spare = sizing.spare_memory(config, plan.weight_bytes)
        sizing.size_pools(config, plan.shard.layout, plan.spec.max_model_len, spare)
    server.check(folder, settings)
    return gpus, resources
