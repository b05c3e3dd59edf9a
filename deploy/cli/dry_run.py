"""`baton serve --dry-run`: what a model would take here or on other GPUs, from its config alone."""

import math
import re
from dataclasses import replace

from baton.engine import sizing
from baton.engine.load_plan import LoadPlan
from baton.engine.sizing import format_bytes
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.hub import fetch_config
from baton.settings import Settings
from baton.worker.spec import engine_config
from deploy.cli.manage import table
from deploy.launch.check import count_gpus
from deploy.resources import divide, usable_cores

HANDOFF_TOKENS = {"1k": 1024, "32k": 32768}
UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def report(settings: Settings, gpu_memory: str | None = None) -> str:
    """A model that doesn't fit is an answer. One that Baton can't serve raises SetupError."""
    gpu_bytes = None if gpu_memory is None else _bytes(gpu_memory)
    if gpu_bytes and settings.device == "cpu":
        raise SetupError("--gpu-memory can't be combined with --device cpu.")
    folder = fetch_config(settings)
    gpus = settings.most_ranks() if gpu_bytes else count_gpus(settings)
    resources = replace(divide(settings, usable_cores(), gpus), gpu_bytes=gpu_bytes)
    configs = {role: engine_config(settings, role, resources) for role in settings.worker_counts()}
    load_plans = {
        role: LoadPlan.read(folder, each, weights=False) for role, each in configs.items()
    }
    rows, verdict = _model_rows(settings, load_plans["decode"]), "yes"
    for role, config in configs.items():
        try:
            pools = _pools(load_plans[role], config)
        except SetupError as error:
            pools, verdict = "no room", f"no: {error}"
        holder, weights = "worker", format_bytes(load_plans[role].weight_bytes)
        if config.ranks > 1:
            holder, weights = "rank", f"{weights} on each of {config.ranks}"
        rows[f"Weights of a {role} {holder}"] = weights
        rows[f"Pools of a {role} {holder}"] = pools
    if gpu_bytes:
        gpus = math.ceil(settings.most_ranks() / resources.sharers)
        rows[f"Fits {gpus} GPU{'s' * (gpus > 1)} of {format_bytes(gpu_bytes)}"] = verdict
    else:
        rows[f"Fits this machine's {'memory' if resources.gpu is None else 'GPU'}"] = verdict
    return table(list(rows.items()))


def _bytes(size: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt]i?b)", size.strip().lower())
    if not match or not (count := int(float(match[1]) * UNITS[match[2]])):
        raise SetupError(f"--gpu-memory: give a size such as 80GiB or 141GB, not {size!r}.")
    return count


def _model_rows(settings: Settings, load_plan: LoadPlan) -> dict[str, str]:
    """Of the whole model, however it is divided."""
    layout = load_plan.manifest.layout
    page_bytes, slot_bytes = layout.entry_bytes("kv"), layout.entry_bytes("state")
    rows = {
        "Model": f"{settings.model} ({load_plan.spec.config.text('model_type')})",
        "Parameters": f"{load_plan.manifest.parameters:,}",
        "KV per token": _exactly(page_bytes // settings.block_size),
        "State per request": _exactly(slot_bytes),
    }
    for name, tokens in HANDOFF_TOKENS.items():
        pages = math.ceil((tokens - 1) / settings.block_size)
        rows[f"Hand-off at {name} tokens"] = format_bytes(pages * page_bytes + slot_bytes)
    return rows


def _exactly(count: int) -> str:
    return f"{count:,} bytes ({format_bytes(count)})" if count else "none"


def _pools(load_plan: LoadPlan, config: EngineConfig) -> str:
    layout, spare = load_plan.share.layout, sizing.spare_memory(config, load_plan.weight_bytes)
    sizes = sizing.size_pools(config, layout, load_plan.spec.max_model_len, spare)
    text = f"{sizes.pages:,} pages ({format_bytes(sizes.pages * layout.entry_bytes('kv'))})"
    if sizes.slots:
        state_bytes = sizes.slots * layout.entry_bytes("state")
        text += f" and {sizes.slots:,} state slots ({format_bytes(state_bytes)})"
    return f"{text}, for requests of up to {sizes.max_model_len:,} tokens"
