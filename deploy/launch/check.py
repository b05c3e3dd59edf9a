"""What can be refused on this machine before Ray starts. A call imports torch; no weights load."""

import sys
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
    from baton.v1.worker_pb2 import Description
    from router import server
    from router.dispatch.selection import mismatches

    folder = Path(settings.model)
    gpus = count_gpus(settings)
    resources = divide(settings, usable_cores(), gpus)
    plans: dict[int, LoadPlan] = {}  # By the number of ranks: reading one is slow.
    workers = []
    for role in settings.worker_counts():
        config = engine_config(settings, role, resources)
        if config.ranks not in plans:
            plans[config.ranks] = LoadPlan.read(folder, config)
        plan = plans[config.ranks]
        spare = sizing.spare_memory(config, plan.weight_bytes)
        sizes = sizing.size_pools(config, plan.shard.layout, plan.spec.max_model_len, spare)
        workers.append(Description(role=role, max_model_len=sizes.max_model_len))
    server.check(folder, settings)
    for warning in mismatches(workers):
        print(f"warning: {warning}", file=sys.stderr, flush=True)
    return gpus, resources
