"""Settings from a YAML file and flags, with errors that name what the user wrote."""

import difflib
import logging
import os
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from baton.errors import SetupError
from baton.settings import KEYS, PER_ROLE, Settings
from deploy.vllm_flags import options

logger = logging.getLogger(__name__)

OVERRIDES = ("prefill_overrides", "decode_overrides")
NOT_FLAGS = (*OVERRIDES, "unpinned")
_IN_FILES = Settings.model_fields.keys() - {"unpinned"}
_EMPTY = ("", "~", "null", None)
_REFERENCE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_]\w*)\}|\$\{|^\$[A-Z_][A-Z\d_]*$")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def announce(notices: Iterable[str]) -> None:
    for notice in notices:
        logger.warning("note: %s", notice)


def suggestion(word: str, names: Collection[str]) -> str:
    """A sentence to append, if a name is a slip of the fingers away, or alone begins so."""
    word = word.lower()
    for name in difflib.get_close_matches(word, names, n=1, cutoff=0.75):
        if sum(not step.startswith(" ") for step in difflib.ndiff(word, name)) <= 3:
            return f" Did you mean {name!r}?"
    longer = [name for name in names if name.startswith(word)]
    return f" Did you mean {longer[0]!r}?" if len(longer) == 1 and len(word) > 5 else ""


def given_settings(flags: Mapping[str, Any], config: Path | None) -> dict[str, Any]:
    """`flags` are by field name, and None if not given. They win over the file."""
    flags = {name: value for name, value in flags.items() if value is not None}
    values = _read(config) if config else {}
    for block in OVERRIDES:
        if isinstance(overrides := values.get(block), dict):
            values[block] = {name: overrides[name] for name in overrides if name not in flags}
    return values | flags


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """A key in the environment wins over the file's."""
    values = given_settings(flags, config)
    flags = {name: value for name, value in flags.items() if value is not None}
    for name in KEYS:
        if name not in flags and (key := os.environ.get(variable(name))):
            values[name] = key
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
        # A receiver's URL may hold a password.
        hidden = name in (*KEYS, "otlp_traces_endpoint") or isinstance(problem["input"], dict)
        given = "" if hidden else f", not {problem['input']!r}"
        raise SetupError(f"{source}: {message}{given}.") from None


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, like a flag's, so that `revision: 1.10` isn't the number 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def _read(path: Path) -> dict[str, Any]:
    try:
        # From bytes, the parser honours a UTF-8 or UTF-16 byte-order mark.
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise SetupError(f"{path} can't be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace(' in "<byte string>",', " at").split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise SetupError(f"{path} isn't valid YAML: {reason}.") from None
    return _with_blocks(_expanded(document or {}, str(path)), str(path))


def _expanded(value: Any, source: str) -> Any:
    """`${NAME}` is a variable of the environment. An error hides the text: it may be a key."""
    if isinstance(value, dict):
        return {key: _expanded(each, f"{source}: {key}") for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, source) for each in value]

    def expand(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if not (name := reference["name"]):
            raise SetupError(f"{source}: write a variable as ${{NAME}}, and a plain ${{ as $${{.")
        if os.environ.get(name) in _EMPTY:
            raise SetupError(f"{source}: the variable {name} has no value.")
        return os.environ[name]

    return _REFERENCE.sub(expand, value)


def _with_blocks(document: object, source: str) -> dict[str, Any]:
    values = _by_field_name(document, source, _IN_FILES)
    for block in OVERRIDES:
        if block in values:
            values[block] = _by_field_name(values[block], f"{source}: {block}", PER_ROLE)
    return values


def _by_field_name(block: object, source: str, expected: Collection[str]) -> dict[str, Any]:
    if not isinstance(block, dict):
        raise SetupError(f"{source} must hold `name: value` lines.")
    if joined := [key.partition(":")[0] for key in block if ":" in key]:
        raise SetupError(f"{source}: put a space after the colon of {joined[0]}.")
    given = [(options.long_name(key), value) for key, value in block.items() if value not in _EMPTY]
    try:
        translated, notices = options.translate(given)
    except SetupError as error:
        raise SetupError(f"{source}: {error}") from None
    values: dict[str, Any] = {}
    for key, value in translated:
        name = key.replace("-", "_")
        opposite = Settings.model_fields.get(name.removeprefix("no_"))
        if name not in _IN_FILES:
            if not opposite or opposite.annotation is not bool:
                raise SetupError(f"{source}: unknown key {key!r}.{suggestion(name, expected)}")
            if options.is_off(value):
                continue  # As if the flag weren't given: it mustn't turn the setting on.
            name, value = name.removeprefix("no_"), False
        if name in values:
            raise SetupError(f"{source}: {name} is given twice.")
        values[name] = value
    announce(f"{source}: {notice}" for notice in notices)
    return values
