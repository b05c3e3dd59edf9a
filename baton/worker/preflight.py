"""From the service's settings to one worker's engine, and whether that engine could start."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from baton.engine import sizing
from baton.engine.load_plan import Recipe
from baton.engine_config import EngineConfig
from baton.settings import RoleName, Settings


@dataclass(frozen=True, slots=True)
class Seat:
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


def engine_config(settings: Settings, role: RoleName, seat: Seat) -> EngineConfig:
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig(
        gpu=seat.gpu,
        threads=seat.threads,
        cores=seat.cores,
        sharers=seat.sharers,
        prefill_only=role == "prefill",
        ranks=settings.ranks(role),
        **settings.for_role(role).model_dump(include=names),
    )


def preflight(folder: Path, settings: Settings, seat: Seat) -> None:
    """Raise the SetupError that a worker would, without loading any weights."""
    recipes: dict[int, Recipe] = {}
    for role in settings.worker_counts():
        config = engine_config(settings, role, seat)
        recipe = recipes[config.ranks] = recipes.get(config.ranks) or Recipe.read(folder, config)
        spare = sizing.spare_memory(config, recipe.weight_bytes)
        sizing.size_pools(config, recipe.share.layout, recipe.blueprint.max_model_len, spare)
