"""What a start would refuse, found with no GPU, no worker and no weights in memory.

These block, and import torch and transformers.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.engine_config import EngineConfig, Resources
from baton.errors import SetupError
from baton.settings import RoleName, Settings
from baton.worker.spec import engine_config
from deploy.config import flag
from deploy.resources import divide_cluster

if TYPE_CHECKING:
    from baton.engine.load_plan import LoadPlan

ROUTER_FILES = ("chat_template", "ssl_certfile", "ssl_keyfile")
_AMPLE_BYTES = 2**60


def check_without_weights(settings: Settings) -> None:
    """For a cluster's head. Raises SetupError. Whether the model fits is for its workers to say.

    A lone router runs on the head, so its files must be here. With more, absent ones pass.
    """
    from baton.engine import sizing
    from baton.hub import fetch_tokenizer, is_folder

    resources = divide_cluster(settings, gpus=0)
    if settings.routers > 1:
        settings = _without_absent_files(settings)
        if is_folder(settings.model) and not Path(settings.model).expanduser().exists():
            check_without_tokenizer(settings)
            return
    folder = fetch_tokenizer(settings)
    check_router(folder, settings)
    for _, config, plan in load_plans(folder, settings, resources, has_weights(settings)):
        config = replace(config, host_blocks=0)  # The memory here isn't a worker's.
        sizing.size_pools(config, plan.shard.layout, plan.spec.max_model_len, _AMPLE_BYTES)


def has_weights(settings: Settings) -> bool:
    """Never of a hub model, whose download may be half done."""
    return any(Path(settings.model).expanduser().glob("*.safetensors"))


def load_plans(
    folder: Path, settings: Settings, resources: Resources, weights: bool
) -> Iterator[tuple[RoleName, EngineConfig, "LoadPlan"]]:
    """Each role's. With `weights`, their files' headers are checked against the config."""
    from baton.engine.load_plan import LoadPlan

    plans: dict[tuple[int, int], LoadPlan] = {}  # By layout: reading one is slow.
    for role in settings.worker_counts():
        config = engine_config(settings, role, resources)
        if (layout := (config.ranks, config.groups)) not in plans:
            plans[layout] = LoadPlan.read(folder, config, weights)
        yield role, config, plans[layout]


def check_router(folder: Path, settings: Settings) -> None:
    from router import server

    _check_files(settings)
    server.check(folder, settings)


def check_without_tokenizer(settings: Settings) -> None:
    """The part of a router's checks that needs nothing of the model."""
    from router.api.access import load_certificate
    from router.text.tool_formats import parses_reasoning, pick_tool_format

    _check_files(settings)
    load_certificate(settings)
    parses_reasoning(settings.reasoning_parser, "", pick_tool_format(settings.tool_call_parser, ""))


def _absent_files(settings: Settings) -> list[str]:
    return [
        name for name in ROUTER_FILES if (file := getattr(settings, name)) and not file.is_file()
    ]


def _check_files(settings: Settings) -> None:
    for name in _absent_files(settings):
        raise SetupError(f"{flag(name)}: there is no file {getattr(settings, name)}.")


def _without_absent_files(settings: Settings) -> Settings:
    absent = _absent_files(settings)
    if "ssl_keyfile" in absent:
        absent.append("ssl_certfile")
    return settings.model_copy(update=dict.fromkeys(absent))
