"""From vLLM's options to Baton's. A value is text, a list, an object, or True for a switch."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from baton.errors import SetupError
from deploy.vllm_flags import tables

Option = tuple[str, Any]
"""Its name has no leading dashes."""

_SIZE = re.compile(r"(?P<number>\d{1,9}(\.\d{1,9})?)(?P<unit>[km])|(?P<whole>\d{1,9})(?P<two>[KM])")
_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_HANDOFF_CONNECTORS = ("NixlConnector", "MooncakeConnector", "P2pNcclConnector", "MoRIIOConnector")
_SPLIT = "one `baton serve` starts both roles and their router"


class Notice(NamedTuple):
    flag: str
    reason: str


class _Rule(NamedTuple):
    reason: str
    takes_value: bool
    values: list[str]
    """Empty for any."""

    def covers(self, value: Any) -> bool:
        return not self.values or str(value) in self.values


def _rules(table: Mapping[str, str]) -> dict[str, _Rule]:
    rules = {}
    for reason, entries in table.items():
        for name, equals, values in (entry.partition("=") for entry in entries.split()):
            rules[name] = _Rule(reason, bool(equals), values.split("|") if values else [])
    return rules


_IGNORED, _REFUSED = _rules(tables.IGNORED), _rules(tables.REFUSED)


def long_name(spelling: str) -> str:
    """With hyphens, but for any keys after a dot."""
    name, dot, keys = spelling.lstrip("-").partition(".")
    name = name.replace("_", "-")
    return tables.RENAMED.get(name, name) + dot + keys


def takes_value(name: str) -> bool:
    rule = _IGNORED.get(name) or _REFUSED.get(name)
    return "." in name or name in _CONVERTERS or bool(rule and rule.takes_value)


def translate(options: Iterable[Option]) -> tuple[list[Option], list[str]]:
    """Baton's options, and a notice for those left out. Raises SetupError. Unknown ones stay."""
    kept: list[Option] = []
    flags_by_reason = defaultdict[str, list[str]](list)
    for name, value in _with_objects(options):
        for result in _translate(name, value):
            if isinstance(result, Notice):
                flags_by_reason[result.reason].append(result.flag)
            else:
                kept.append(result)
    ignored = (
        f"{', '.join(dict.fromkeys(flags))}: {why}." for why, flags in flags_by_reason.items()
    )
    return kept, [f"ignoring {text}" for text in ignored]


def _translate(name: str, value: Any) -> Iterator[Option | Notice]:
    ignored, refused = _IGNORED.get(name), _REFUSED.get(name)
    opposite = name.removeprefix("no-")
    if ignored and ignored.covers(value) and (ignored.takes_value or not is_off(value)):
        yield Notice(f"--{name}", ignored.reason)
    elif (rule := ignored or refused) and not rule.takes_value and is_off(value):
        yield from _translate(f"no-{name}", True)
    elif refused and refused.covers(value):
        # Any other value may be a secret.
        shown = f" {value}" if ignored else ""
        raise SetupError(f"--{name}{shown} isn't supported: {refused.reason}.")
    elif opposite != name and opposite in _IGNORED:
        if not is_off(value):
            yield Notice(f"--{name}", "Baton has no such switch")
    elif opposite != name and opposite in _REFUSED:
        return  # It turns off what Baton lacks.
    elif name in _CONVERTERS:
        yield from _CONVERTERS[name](name, value)
    else:
        value = tables.RENAMED_VALUES.get(name, {}).get(str(value), value)
        yield name, _size(value) if name in tables.SIZES else value


def is_off(value: Any) -> bool:
    return str(value).lower() in ("false", "no", "off", "0")


def _size(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (size := _SIZE.fullmatch(str(value))):
        return value
    return str(int(Decimal(size["number"] or size["whole"]) * _UNITS[size["unit"] or size["two"]]))


def _with_objects(options: Iterable[Option]) -> list[Option]:
    """`--name.key.inner value` sets one key of the object `--name`, and `key+` adds to a list."""
    options = list(options)
    objects: dict[str, Any] = {name.partition(".")[0]: {} for name, _ in options if "." in name}
    for spelling, value in options:
        name, *keys = spelling.split(".")
        if not keys:
            if name in objects:
                objects[name] |= _object(name, value)
            continue
        *path, last = keys
        place = objects[name]
        for key in path:
            if not isinstance(place.get(key), dict):
                place[key] = {}
            place = place[key]
        if last.endswith("+"):
            earlier = place.get(last := last.removesuffix("+"))
            place[last] = (earlier if isinstance(earlier, list) else []) + str(value).split(",")
        else:
            place[last] = _typed(value)
    plain = [option for option in options if option[0].partition(".")[0] not in objects]
    return plain + [(name, json.dumps(value)) for name, value in objects.items()]


def _typed(value: Any) -> Any:
    """Dotted flags and YAML blocks hold their numbers as text."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else _size(value))
    except ValueError:
        return value


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(parsed := _typed(value), dict):
        raise SetupError(f"""--{name} takes a JSON object in quotes, such as '{{"key": 1}}'.""")
    return parsed


def _speculative_config(name: str, value: Any) -> Iterator[Option | Notice]:
    config = _object(name, value)
    model = config.pop("model", None)
    method = config.pop("method", None) or model
    if model not in (None, "ngram", "[ngram]"):
        raise SetupError(f"--{name}: Baton runs no draft model; use the method mtp or ngram.")
    yield from _method(name, method)
    if (count := config.pop("num_speculative_tokens", None)) is not None:
        yield "num-speculative-tokens", str(count)
    for key in config:
        yield Notice(f"--{name}.{key}", "Baton tunes its own drafts")


def _method(name: str, method: Any) -> Iterator[Option]:
    if re.fullmatch(r"(\w+_)?mtp", str(method)):
        yield "speculative", "mtp"
    elif method in ("ngram", "[ngram]", "ngram_gpu"):
        yield "speculative", "ngram"
    else:
        raise SetupError(f"--{name}: use the method mtp or ngram, not {json.dumps(method)}.")


def _kv_transfer_config(name: str, value: Any) -> Iterator[Notice]:
    config = _object(name, value)
    if (connector := config.get("kv_connector")) not in _HANDOFF_CONNECTORS:
        raise SetupError(
            f"--{name}: Baton has no connector {json.dumps(connector)}. Its hand-off needs no "
            "flag; for a cache in host memory, use --host-blocks."
        )
    if config.get("kv_role", "kv_both") != "kv_both":
        raise SetupError(
            f"--{name} asks for one role, but {_SPLIT}. Leave it out, and use --prefill, "
            "--decode, --prefill-tp and --decode-tp."
        )
    yield Notice(f"--{name}", f"{_SPLIT}, with these flags for both, so run no second one")


def _structured_outputs_config(name: str, value: Any) -> Iterator[Option | Notice]:
    for key, setting in _object(name, value).items():
        if key == "reasoning_parser":
            yield from _translate("reasoning-parser", setting)
        elif key == "backend":
            yield Notice(f"--{name}.{key}", "Baton's grammars run on llguidance")
        else:
            raise SetupError(f"--{name}.{key} isn't supported: put it in the request's grammar.")


def _reasoning_parser(name: str, value: Any) -> Iterator[Option | Notice]:
    if value == "minimax_m2_append_think":
        value = "minimax_m2"
        yield Notice("_append_think", "minimax_m2 returns reasoning in `reasoning`, not `content`")
    yield name, tables.RENAMED_VALUES[name].get(str(value), value)


def _generation_config(name: str, value: Any) -> Iterator[Option]:
    if value not in ("auto", "vllm"):
        raise SetupError(f"--{name} takes auto or vllm; put your file in the model's folder.")
    yield "ignore-generation-config", value == "vllm"


def _hf_overrides(name: str, value: Any) -> Iterator[Option]:
    yield name, _object(name, value)


def _allowed_origins(name: str, value: Any) -> Iterator[Option]:
    origins = _typed(value)
    yield name, ",".join(map(str, origins)) if isinstance(origins, list) else value


def _served_model_name(name: str, value: Any) -> Iterator[Option]:
    first, *aliases = value if isinstance(value, list) and value else [value]
    yield name, first
    if aliases:
        yield "model-aliases", aliases


def _api_key(name: str, value: Any) -> Iterator[Option]:
    first, *others = value if isinstance(value, list) and value else [value]
    if others:
        raise SetupError(f"--{name} takes one key, and the model goes before it.")
    yield name, first


_CONVERTERS: dict[str, Callable[[str, Any], Iterator[Option | Notice]]] = {
    "allowed-origins": _allowed_origins,
    "api-key": _api_key,
    "generation-config": _generation_config,
    "hf-overrides": _hf_overrides,
    "kv-transfer-config": _kv_transfer_config,
    "reasoning-parser": _reasoning_parser,
    "served-model-name": _served_model_name,
    "spec-method": _method,
    "speculative-config": _speculative_config,
    "structured-outputs-config": _structured_outputs_config,
}
