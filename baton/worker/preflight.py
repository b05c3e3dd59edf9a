"""From the service's settings to one worker's engine, and whether that engine could start."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from baton.engine import sizing
from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.settings import RoleName, Settings


@dataclass(frozen=True, slots=True)
class WorkerSpec:
    """A worker's name, and its part of a machine."""

    worker_id: str
    ip: str
    threads: int
    sharers: int
    """How many workers, this one included, divide its device's memory."""
    gpu: int | None
    secret: str = field(default="", repr=False)
    """What callers of this worker must know. A worker without one refuses to start."""
    cores: int | None = None
    """The machine's, if this worker may borrow those that others leave idle."""


def engine_config(settings: Settings, role: RoleName, spec: WorkerSpec) -> EngineConfig:
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig(
        gpu=spec.gpu,
        threads=spec.threads,
        cores=spec.cores,
        sharers=spec.sharers,
        prefill_only=role == "prefill",
        ranks=settings.ranks(role),
        **settings.for_role(role).model_dump(include=names),
    )


def preflight(folder: Path, settings: Settings, spec: WorkerSpec) -> None:
    """Raise the SetupError that a worker would, without loading any weights."""
    load_plans: dict[int, LoadPlan] = {}
    for role in settings.worker_counts():
        config = engine_config(settings, role, spec)
        load_plan = load_plans[config.ranks] = load_plans.get(config.ranks) or LoadPlan.read(
            folder, config
        )
        spare = sizing.spare_memory(config, load_plan.weight_bytes)
        sizing.size_pools(config, load_plan.share.layout, load_plan.spec.max_model_len, spare)
