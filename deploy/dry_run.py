"""`baton serve --dry-run`: what a model would take on this machine, from its config alone."""

import math

from baton.engine import sizing
from baton.engine.config import EngineConfig
from baton.engine.recipe import Recipe
from baton.engine.sizing import format_bytes
from baton.errors import SetupError
from baton.hub import fetch_config
from baton.settings import Settings
from baton.worker.preflight import engine_config
from deploy.check import local_seat

HANDOFF_TOKENS = {"1k": 1024, "32k": 32768}


def report(settings: Settings) -> str:
    """A model that doesn't fit is an answer. One that Baton can't serve raises SetupError."""
    folder = fetch_config(settings)
    *_, seat = local_seat(settings)
    configs = {role: engine_config(settings, role, seat) for role in settings.worker_counts()}
    recipe = Recipe.read(folder, configs["decode"], weights=False)
    layout = recipe.survey.layout
    page_bytes, slot_bytes = layout.entry_bytes("kv"), layout.entry_bytes("state")
    rows = {
        "Model": f"{settings.model} ({recipe.blueprint.config.text('model_type')})",
        "Parameters": f"{recipe.survey.parameters:,}",
        "Weights": f"{format_bytes(recipe.weight_bytes)} in each worker",
        "KV per token": _exactly(page_bytes // settings.block_size),
        "State per request": _exactly(slot_bytes),
    }
    for name, tokens in HANDOFF_TOKENS.items():
        pages = math.ceil((tokens - 1) / settings.block_size)
        rows[f"Hand-off at {name} tokens"] = format_bytes(pages * page_bytes + slot_bytes)
    verdict = "yes"
    for role, config in configs.items():
        try:
            pools = _pools(recipe, config)
        except SetupError as error:
            pools, verdict = "no room", f"no: {error}"
        rows[f"Pools of a {role} worker"] = pools
    rows[f"Fits this machine's {'memory' if seat.gpu is None else 'GPU'}"] = verdict
    width = max(map(len, rows))
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def _exactly(count: int) -> str:
    return f"{count:,} bytes ({format_bytes(count)})" if count else "none"


def _pools(recipe: Recipe, config: EngineConfig) -> str:
    layout, spare = recipe.survey.layout, sizing.spare_memory(config, recipe.weight_bytes)
    sizes = sizing.size_pools(config, layout, recipe.blueprint.max_model_len, spare)
    text = f"{sizes.pages:,} pages ({format_bytes(sizes.pages * layout.entry_bytes('kv'))})"
    if sizes.slots:
        state_bytes = sizes.slots * layout.entry_bytes("state")
        text += f" and {sizes.slots:,} state slots ({format_bytes(state_bytes)})"
    return f"{text}, for requests of up to {sizes.max_model_len:,} tokens"
