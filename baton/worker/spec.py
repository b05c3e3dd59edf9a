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
    group: int = 0
    """Which of the worker's attention groups this process is in."""
    version: int = 0
    """Which of the service's settings it has: each update makes a new version."""


def engine_config(
    settings: Settings, role: RoleName, resources: Resources, group: int = 0
) -> EngineConfig:
    names = {each.name for each in fields(EngineConfig)}
    return EngineConfig(
        ranks=settings.tensor_ranks(role),
        groups=settings.groups(role),
        group=group,
        **asdict(resources),
        **settings.for_role(role).model_dump(include=names),
    )
