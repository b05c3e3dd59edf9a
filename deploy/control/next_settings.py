"""From a running service's settings and an update's changes, to the next settings."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.settings import KEYS, Settings
from deploy.config import OVERRIDES, flag, validated

_RESTART = "it takes a new start, or a second service to move the clients to"
FIXED = dict.fromkeys(("prefill", "decode"), "use `baton scale`") | dict.fromkeys(
    (
        # What the routers' servers were opened with.
        *("host", "port", "grpc_port", "ssl_certfile", "ssl_keyfile", "allowed_origins"),
        *(*KEYS, "no_api_key", "keep_alive_seconds", "max_num_queued_reqs"),
        "otlp_traces_endpoint",
        # What Ray placed the replicas by, and watches them with.
        *("address", "name", "detach", "routers", "device", "gpus_per_worker"),
        *("tensor_parallel_size", "prefill_tp", "decode_tp"),
        *("data_parallel_size", "prefill_dp", "decode_dp"),
        *("min_prefill", "max_prefill", "min_decode", "max_decode"),
        *("hang_seconds", "drain_seconds"),
    ),
    _RESTART,
)


def changed(
    now: Settings, changes: Mapping[str, Any], resets: Collection[str], directory: str | None
) -> Settings:
    """`changes` are as flags give them, by field name. Raises SetupError."""
    for name in (*changes, *resets):
        if name not in Settings.model_fields or name == "unpinned":
            raise SetupError(f"There is no setting {flag(name)}.")
        if name in resets and (name == "model" or name in changes):
            reason = "it has no default" if name == "model" else "it is also given a value"
            raise SetupError(f"{flag(name)} can't be reset: {reason}.")
    values, given = now.model_dump(), now.unpinned or {}
    asked = {*changes, *resets}
    if asked & {"model", "revision"}:
        values |= {**given, "unpinned": None}
    elif "served_model_name" in asked:
        values["unpinned"] = given | {"served_model_name": changes.get("served_model_name")}
    if "model" in changes:
        values["revision"] = None
    if "served_model_name" in asked:
        values["model_aliases"] = ()
    for block in OVERRIDES:  # As at a start, a flag wins over them.
        values[block] = {name: value for name, value in values[block].items() if name not in asked}
    values = {name: value for name, value in (values | dict(changes)).items() if name not in resets}
    if values.get("unpinned") and not values.get("served_model_name"):
        values["served_model_name"] = given["model"]
    settings = validated(values, changes, "the service")

    for name, advice in FIXED.items():
        value = getattr(settings, name)
        if isinstance(value, Path) and directory:
            value = Path(directory, value)
        if value != getattr(now, name):
            raise SetupError(f"{flag(name)} can't change in a running service: {advice}.")
    settings = settings.model_copy(update={name: getattr(now, name) for name in FIXED})
    return settings if "served_model_name" in asked else with_names_of(now, settings)


def with_names_of(now: Settings, settings: Settings) -> Settings:
    """A name that follows the model changes with it. Clients may go on using the old one."""
    names = dict.fromkeys((*settings.model_aliases, now.model_name, *now.model_aliases))
    names.pop(settings.model_name, None)
    return settings.model_copy(update={"model_aliases": tuple(names)})


def summary(now: Settings, settings: Settings) -> str:
    before, after = (each.model_dump() | (each.unpinned or {}) for each in (now, settings))
    changes = [
        f"{flag(name).removeprefix('--')} from {_shown(value)} to {_shown(after[name])}"
        for name, value in before.items()
        if value != after[name] and name not in ("unpinned", "model_aliases", *KEYS)
    ]
    return f"Changing {'; '.join(changes)}." if changes else "No setting changes."


def _shown(value: object) -> str:
    return (
        "its default" if value is None else repr(str(value) if isinstance(value, Path) else value)
    )
