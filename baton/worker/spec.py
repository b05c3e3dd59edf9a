"""From the service's settings to one worker's engine. Importing this loads no torch."""

from dataclasses import asdict, dataclass, field, fields

from baton.engine_config import EngineConfig, Resources
from baton.settings import RoleName, Settings


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerSpec:
    worker_id: str
    ip: str
    secret: str = field(repr=False)
    """What callers of this worker must know. A worker without one refuses to start."""
    resources: Resources


def engine_config(settings: Settings, role: RoleName, resources: Resources) -> EngineConfig:
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig(
        prefill_only=role == "prefill",
        ranks=settings.ranks(role),
        **asdict(resources),
        **settings.for_role(role).model_dump(include=names),
    )
