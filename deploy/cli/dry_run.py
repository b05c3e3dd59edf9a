"""`baton serve --dry-run`: a start's checks, and what a model would take here or on other GPUs."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from baton.cache.layout import Layout
from baton.engine import sizing
from baton.engine.load_plan import LoadPlan
from baton.engine.sizing import format_bytes
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.hub import TOKENIZER_CONFIG, fetch_tokenizer
from baton.kernels.cuda_products import product_name
from baton.kernels.quantized import Encoding
from baton.models.quantization.precision import weight_bytes
from baton.scheduler.kinds import Window
from baton.settings import Settings
from baton.vocabulary import vocabulary_hash
from deploy import preflight
from deploy.cli.manage import table
from deploy.config import flag
from deploy.launch.check import count_gpus
from deploy.launch.launcher import check_ports, check_routers
from deploy.resources import divide, plural, usable_cores
from router.protocol.defaults import load_defaults

HANDOFF_TOKENS = {"1k": 1024, "32k": 32768}
HOPPER, BLACKWELL = (9, 0), (10, 0)
UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def report(settings: Settings, gpu_memory: str | None = None) -> str:
    """A model that doesn't fit is an answer. One that Baton can't serve raises SetupError."""
    gpu_bytes = None if gpu_memory is None else _bytes(gpu_memory)
    if gpu_bytes and settings.device == "cpu":
        raise SetupError("--gpu-memory can't be combined with --device cpu.")
    check_routers(settings)
    folder, weights = fetch_tokenizer(settings), preflight.has_weights(settings)
    unchecked = _check_router(folder, settings, weights) + ["the weights' files"] * (not weights)
    gpus = settings.most_ranks() if gpu_bytes else count_gpus(settings)
    resources = replace(divide(settings, usable_cores(), gpus), gpu_bytes=gpu_bytes)
    rows: dict[str, str] = {}
    verdict = "yes"
    for role, config, plan in preflight.load_plans(folder, settings, resources, weights):
        if role == "decode":
            rows = _model_rows(settings, plan) | _format_rows(plan, config) | rows
        ranks = settings.ranks(role)
        holder = f"{role} rank" if ranks > 1 else f"{role} worker"
        each = f" on each of {ranks}" if ranks > 1 else ""
        rows[f"Weights of a {holder}"] = format_bytes(plan.weight_bytes) + each
        try:
            spare = sizing.spare_memory(config, plan.weight_bytes)
            sizes = sizing.size_pools(config, plan.shard.layout, plan.spec.max_model_len, spare)
            rows[f"Pools of a {holder}"] = _pools(plan.shard.layout, sizes)
            if ranks > 1:
                tokens = (sizes.pages - 1) * config.block_size
                groups = f", {tokens:,} in each attention group" if config.groups > 1 else ""
                rows[f"Tokens of a {role} worker"] = f"{tokens * config.groups:,}{groups}"
        except SetupError as error:
            rows[f"Pools of a {holder}"] = "no room"
            verdict = f"no: {error}"
    if gpu_bytes:
        gpus = math.ceil(settings.most_ranks() / resources.sharers)
        rows[f"Fits {plural(gpus, 'GPU')} of {format_bytes(gpu_bytes)}"] = verdict
    else:
        rows[f"Fits this machine's {'memory' if resources.gpu is None else 'GPU'}"] = verdict
    if gpu_bytes or settings.address:
        unchecked.append("the ports")
    else:
        rows["Can listen"] = _can_listen(settings)
    if unchecked:
        rows["Not checked"] = "; ".join(unchecked)
    return table(list(rows.items()))


def _check_router(folder: Path, settings: Settings, weights: bool) -> list[str]:
    """Returns what it couldn't check."""
    files = {name: getattr(settings, name) for name in preflight.ROUTER_FILES}
    files = {name: file.expanduser() for name, file in files.items() if file}
    # On a cluster, each node reads its own.
    elsewhere = bool(settings.address) and not all(file.is_file() for file in files.values())
    unchecked = [", ".join(map(flag, files))] if elsewhere else []
    settings = settings.model_copy(update=dict.fromkeys(files) if elsewhere else files)
    if weights or vocabulary_hash(folder) or (folder / TOKENIZER_CONFIG).exists():
        preflight.check_router(folder, settings)
        return unchecked
    preflight.check_without_tokenizer(settings)
    load_defaults(folder, None, settings.ignore_generation_config)
    return ["the tokenizer and the chat template, since the folder has no tokenizer", *unchecked]


def _can_listen(settings: Settings) -> str:
    """An answer, since the service to be replaced may hold the ports."""
    try:
        check_ports(settings)
    except SetupError as error:
        return f"no: {error}"
    return "yes"


def _bytes(size: str) -> int:
    match = re.fullmatch(r"(?P<number>\d{1,9}(\.\d+)?) ?(?P<unit>[mgt]i?b)", size.strip().lower())
    count = int(float(match["number"]) * UNITS[match["unit"]]) if match else 0
    if not count:
        raise SetupError(f"--gpu-memory: give a size such as 80GiB or 141GB, not {size!r}.")
    return count


def _model_rows(settings: Settings, plan: LoadPlan) -> dict[str, str]:
    """Of the whole model, however it is divided."""
    layout = plan.manifest.layout
    page_size = settings.block_size
    window = Window(layout.window, page_size) if layout.window else None
    rows = {
        "Model": f"{settings.model} ({plan.spec.config.text('model_type')})",
        "Parameters": f"{plan.manifest.parameters:,}",
        "KV per token": _exactly(layout.entry_bytes("kv") // page_size),
    }
    if window:
        per_token = _exactly(layout.entry_bytes("window") // page_size)
        rows["Window KV per token"] = f"{per_token}, for the last {window.tokens:,} only"
    rows["State per request"] = _exactly(layout.entry_bytes("state"))
    for name, tokens in HANDOFF_TOKENS.items():
        pages = math.ceil((tokens - 1) / page_size)
        window_pages = len(window.pages_at(tokens - 1)) if window else 0
        moved = layout.total_bytes({"kv": pages, "window": window_pages, "state": 1})
        rows[f"Hand-off at {name} tokens"] = format_bytes(moved)
    return rows


def _format_rows(plan: LoadPlan, config: EngineConfig) -> dict[str, str]:
    """The bytes in each quantized format, and what multiplies them."""
    groups = defaultdict(list)
    for name, held in plan.precisions.items():
        if isinstance(held, Encoding):
            groups[plan.label(name), ".experts." in name, held].append(name)
    rows = {}
    for (label, experts, encoding), names in groups.items():
        size = weight_bytes({name: plan.manifest.tensors[name] for name in names}, plan.precisions)
        kernel = _kernel(encoding, experts, config, plan.activation_dtype)
        place = "Experts" if experts else "Dense layers"
        rows[f"{place} in {label}"] = f"{format_bytes(size)}, {kernel}"
    return rows


def _kernel(encoding: Encoding, experts: bool, config: EngineConfig, dtype: torch.dtype) -> str:
    if config.gpu is None:
        return "integer dot products" if encoding.code == "int8" else "unpacked in registers"
    if config.gpu_bytes is None:
        return product_name(encoding, experts, torch.cuda.get_device_capability(config.gpu), dtype)
    usual, newest = (product_name(encoding, experts, card, dtype) for card in (HOPPER, BLACKWELL))
    return usual if usual == newest else f"{usual}; on Blackwell, {newest}"


def _exactly(count: int) -> str:
    return f"{count:,} bytes ({format_bytes(count)})" if count else "none"


def _pools(layout: Layout, sizes: sizing.PoolSizes) -> str:
    text = f"{sizes.pages:,} pages ({format_bytes(sizes.pages * layout.entry_bytes('kv'))})"
    if layout.window:
        window_bytes = sizes.window_pages * layout.entry_bytes("window")
        text += f" and {sizes.window_pages:,} window pages ({format_bytes(window_bytes)})"
    if sizes.slots:
        state_bytes = sizes.slots * layout.entry_bytes("state")
        text += f" and {sizes.slots:,} state slots ({format_bytes(state_bytes)})"
    return f"{text}, for requests of up to {sizes.max_model_len:,} tokens"
