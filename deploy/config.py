"""Settings from a YAML file and flags, with errors that name what the user wrote."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from baton.errors import SetupError
from baton.settings import KEYS, PER_ROLE, Settings

OVERRIDES = ("prefill_overrides", "decode_overrides")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """`flags` are by field name, and None if not given. They win over all else."""
    flags = {name: value for name, value in flags.items() if value is not None}
    values = _read(config) if config else {}
    for block in OVERRIDES:
        if isinstance(overrides := values.get(block), dict):
            values[block] = {name: overrides[name] for name in overrides if name not in flags}
    for name in KEYS:
        if key := os.environ.get(variable(name)):
            values[name] = key
    values |= flags
    if "model" not in values:
        raise SetupError("Name a model: `baton serve MODEL`, or `model:` in the --config file.")
    return validated(values, flags, str(config))


def settings_from_arguments(arguments: Mapping[str, Any]) -> Settings:
    """From the `args` of a Serve config."""
    values = _with_blocks(dict(arguments), "args")
    if misplaced := values.keys() & {"address", "detach", "name"}:
        raise SetupError(f"args: {min(misplaced)} is for `baton serve`, not for a Serve config.")
    for name in values.keys() & KEYS:
        advice = f"set a new one in {variable(name)} on the routers' nodes"
        raise SetupError(f"args: Serve logs and shows {name}; {advice}.")
    if "model" not in values:
        raise SetupError("args: name a model, with `model:`.")
    return validated(values, (), "args")


def validated(values: dict[str, Any], flags: Collection[str], file: str) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise SetupError(f"{message}.") from None
        name = str(problem["loc"][0])
        source = flag(name) if name in flags else f"{file}: {name}"
        hidden = name in KEYS or isinstance(problem["input"], dict)
        given = "" if hidden else f", not {problem['input']!r}"
        raise SetupError(f"{source}: {message}{given}.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        # From bytes, the parser honours a UTF-8 or UTF-16 byte-order mark. BaseLoader leaves every
        # value as text, like a flag's, so that `revision: 1.10` doesn't become the number 1.1.
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise SetupError(f"{path} can't be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace(' in "<byte string>",', " at").split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise SetupError(f"{path} isn't valid YAML: {reason}.") from None
    return _with_blocks(document or {}, str(path))


def _with_blocks(document: object, source: str) -> dict[str, Any]:
    values = _by_field_name(document, source, Settings.model_fields)
    for block in OVERRIDES:
        if block in values:
            values[block] = _by_field_name(values[block], f"{source}: {block}", PER_ROLE)
    return values


def _by_field_name(block: object, source: str, expected: Collection[str]) -> dict[str, Any]:
    if not isinstance(block, dict):
        raise SetupError(f"{source} must hold `name: value` lines.")
    values = {}
    for key, value in block.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in Settings.model_fields:
            (nearest,) = difflib.get_close_matches(name.lower(), expected, n=1, cutoff=0)
            raise SetupError(f"{source}: unknown key {key!r}. Did you mean {nearest!r}?")
        if name in values:
            raise SetupError(f"{source}: {name} is given twice.")
        values[name] = value
    return {name: value for name, value in values.items() if value not in ("", "~", "null", None)}
