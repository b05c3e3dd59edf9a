"""How workers divide a machine's cores and GPUs."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings

ROLE_LABEL = "baton-role"
RAY_RESOURCE_UNITS = 10_000  # Ray counts resources in ten-thousandths.


def divide(settings: Settings, cores: int, gpus: int) -> Resources:
    """What each rank gets. Raises SetupError where Ray would wait for ever for a GPU."""
    workers = settings.most_ranks()
    threads = max(1, cores // workers)
    wanted = settings.gpus_per_worker
    if settings.device == "cpu" and wanted:
        raise SetupError("--gpus-per-worker can't be combined with --device cpu.")
    if gpus == 0 and (settings.device == "cuda" or wanted):
        asked = "--gpus-per-worker" if wanted else "--device cuda"
        raise SetupError(f"{asked} needs a GPU, and none was found.")
    if settings.device == "cpu" or gpus == 0:
        return Resources(threads=threads, sharers=workers)
    if has_gangs(settings):
        _check_whole_gpus(settings, gpus)
        return Resources(threads=threads, gpu=0)

    sharers = math.floor(1 / wanted) if wanted else math.ceil(workers / gpus)
    if sharers * gpus < workers:
        colocate = ", or --prefill 0 to serve without prefill workers" if settings.prefill else ""
        raise SetupError(
            f"{workers} workers at --gpus-per-worker {wanted:g} don't fit on "
            f"{plural(gpus, 'GPU')}: use a smaller share or fewer workers{colocate}."
        )
    return Resources(threads=threads, sharers=sharers, gpu=0)


def gpu_fraction(resources: Resources) -> float:
    """What a rank asks of Ray. Rounded down, so that the shares of a GPU never add up to over 1."""
    if resources.gpu is None:
        return 0
    return max(1, RAY_RESOURCE_UNITS // resources.sharers) / RAY_RESOURCE_UNITS


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def has_gangs(settings: Settings) -> bool:
    return settings.most_ranks() > settings.most_workers()


def _check_whole_gpus(settings: Settings, gpus: int) -> None:
    """NCCL refuses two ranks on one GPU, and Ray would pack parts of a GPU onto the same one."""
    if (settings.gpus_per_worker or 1) < 1:
        raise SetupError(
            "--gpus-per-worker can't be under 1 in a worker of several ranks: each takes a GPU."
        )
    if settings.most_ranks() > gpus:
        terms = " and ".join(
            f"{settings.most_workers(role)} x {settings.ranks(role)} for {role}"
            for role in settings.worker_counts()
        )
        colocate = ", or --prefill 0 to serve without prefill workers" if settings.prefill else ""
        raise SetupError(
            f"Each rank takes a GPU, so this needs {settings.most_ranks()} ({terms}), but found "
            f"{gpus}: use fewer ranks or workers{colocate}."
        )


def divide_cluster(settings: Settings, gpus: int) -> Resources:
    """For a cluster that has `gpus` so far. More may join, so a shortage isn't an error."""
    starting = {"max_prefill": None, "max_decode": None}  # Growth is for new GPUs to take.
    on_gpus = settings.device == "cuda" or gpus > 0
    if settings.gpus_per_worker or (on_gpus and (not gpus or has_gangs(settings))):
        gpus = settings.most_ranks()
    return divide(settings.model_copy(update=starting), 1, gpus)


def on_node(resources: Resources, ranks: int, nodes: int, cores: int, gang: int = 1) -> Resources:
    """A rank's part of one of `nodes`, over which Ray spreads `ranks` in gangs of `gang`."""
    neighbours = gang * max(1, math.ceil(ranks / gang / nodes))
    sharers = neighbours if resources.gpu is None else resources.sharers
    return replace(resources, threads=max(1, cores // neighbours), sharers=sharers)


def gpu_ordinal(assigned: int | str, visible: str | None) -> int:
    """Ray names a GPU as CUDA_VISIBLE_DEVICES does; CUDA numbers those from 0."""
    return visible.split(",").index(str(assigned)) if visible else int(assigned)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, less what a cgroup's quota would throttle."""
    cores = len(os.sched_getaffinity(0))
    return max(1, math.floor(min([cores, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's cgroup and of each one above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            # Version 2 has the first file, version 1 the others.
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            match " ".join(_read(folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
