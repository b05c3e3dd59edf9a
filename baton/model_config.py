"""A model's JSON files, as published or as transformers 5 saves them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import SetupError

T = TypeVar("T")
_REQUIRED: Any = object()


def _read_json(path: Path) -> dict[str, Any]:
    def revive(value: dict[str, Any]) -> Any:
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    try:
        content = json.loads(path.read_bytes(), object_hook=revive)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} isn't valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} should hold a JSON object")
    return content


def _merged(old: object, new: object) -> object:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


class ModelConfig:
    """Typed access to keys. A null counts as absent; a wrong value is an error that names it."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.where = where

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        return cls(_read_json(folder / "config.json"))

    @classmethod
    def optional(cls, file: Path) -> "ModelConfig":
        """Empty if there is no such file."""
        return cls(_read_json(file) if file.exists() else {}, file.name)

    def with_defaults(self, **defaults: Any) -> "ModelConfig":
        return ModelConfig(defaults | self.values, self.where)

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        """As in vLLM, a key is replaced whole, but `text_config` is merged at every depth."""
        if not overrides:
            return self
        text, changes = self.section("text_config"), dict(overrides)
        if "eos_token_id" in changes or "eos_token_id" in ModelConfig(changes).section(
            "text_config"
        ):
            raise SetupError("--hf-overrides can't set eos_token_id; use generation_config.json")
        for key in changes if text.values else ():
            if key.startswith("rope_") or (key in text and key not in self):
                raise SetupError(f"--hf-overrides: this model reads {key} from within text_config")
        if "text_config" in changes:
            if not text.values:
                raise SetupError("--hf-overrides: this model's config has no text_config")
            inner = ModelConfig(changes).section("text_config")
            changes["text_config"] = _merged(text.values, changes["text_config"])
            text._check_rope(inner, ModelConfig(changes).section("text_config"))
        self._check_rope(ModelConfig(overrides), ModelConfig(self.values | changes))
        return ModelConfig(self.values | changes, f"{self.where} with --hf-overrides")

    def _check_rope(self, given: "ModelConfig", result: "ModelConfig") -> None:
        """RoPE's settings have several places. An override mustn't lose to another, or lose one."""
        saved, scaling = result.section("rope_parameters"), result.section("rope_scaling")
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in given and saved.values.get(key, given.values[key]) != given.values[key]:
                raise SetupError(f"--hf-overrides: this model reads {key} from rope_parameters")
            kept = key in saved or key in scaling or key in result
            if key in self.section("rope_parameters") and not kept:
                raise SetupError(f"--hf-overrides replaces rope_parameters whole; give its {key}")
        if "rope_parameters" in given and "rope_scaling" not in given and scaling.values:
            raise SetupError("--hf-overrides: this model reads rope_scaling, not rope_parameters")

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def spelling(self, *keys: str) -> str:
        """The first of these names for one setting that this file uses."""
        return next((key for key in keys if key in self), keys[0])

    def size(self, key: str, default: int = _REQUIRED, least: int = 1) -> int:
        value = self._get(key, default, int, "a whole number")
        if value < least:
            raise self.error(key, f"it must be at least {least}")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if key in self else None

    def divisor(self, key: str, of: int, default: int = _REQUIRED) -> int:
        value = self.size(key, default)
        if of % value:
            raise self.error(key, f"it must divide {of}")
        return value

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return float(self._get(key, default, int | float, "a number"))

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        if not (value := self.number(key, default)) > 0:
            raise self.error(key, "it must be above 0")
        return value

    def numbers(self, key: str, count: int, default: list[float] = _REQUIRED) -> list[float]:
        values = self.items(key, default)
        if len(values) != count or not all(isinstance(value, int | float) for value in values):
            raise self.error(key, f"it must be a list of {count} numbers")
        return [float(value) for value in values]

    def flag(self, key: str, default: bool = False) -> bool:
        return self._get(key, default, bool, "true or false")

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return self._get(key, default, str, "a string")

    def items(self, key: str, default: list[Any] = _REQUIRED) -> list[Any]:
        return self._get(key, default, list, "a list")

    def section(self, key: str) -> "ModelConfig":
        return ModelConfig(self._get(key, {}, dict, "an object"), f"{self.where}'s {key}")

    def choice(self, key: str, *supported: Any) -> Any:
        """Refuse any other value, since it would change the result. The first is the default."""
        value = self.values.get(key, supported[0])
        if value not in supported:
            raise self.error(key, f"Baton supports {', '.join(map(json.dumps, supported))}")
        return value

    def each(self, key: str, meanings: Mapping[str, T]) -> list[T]:
        """What each word of a list, or each letter of a string, stands for."""
        words = [str(word) for word in self._get(key, _REQUIRED, list | str, "a list")]
        if not words or not meanings.keys() >= set(words):
            raise self.error(key, f"Baton supports only the entries {', '.join(meanings)}")
        return [meanings[word] for word in words]

    def error(self, key: str, reason: str) -> SetupError:
        shown = json.dumps(self.values.get(key))
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        return SetupError(f"{self.where} has {key} = {shown}, but {reason}")

    def _get(self, key: str, default: Any, kind: Any, described: str) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise SetupError(f"{self.where} lacks {key}")
            return default
        value = self.values[key]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise self.error(key, f"it must be {described}")
        return value
