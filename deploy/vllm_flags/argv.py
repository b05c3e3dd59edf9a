"""From a vLLM command line to one that Baton's parser takes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from baton.errors import SetupError
from deploy.vllm_flags import options, tables
from deploy.vllm_flags.options import Option


def translate(
    words: Sequence[str], own: Mapping[str, bool], needs_model: bool = True
) -> tuple[list[str], list[str]]:
    """The words after a command, and notices. `own` says which of its flags take a value."""
    if {"-h", "--help"} & set(words):
        return ["--help"], []
    models, given = _parse(list(words), own)
    lists = [(name, value) for name, value in given if name in tables.LISTS and len(value) > 1]
    if lists and not models:  # As in `--api-key KEY MODEL`.
        name, values = lists[-1]
        if not needs_model:
            advice = "put a model before the flags, and give each alias its own --model-aliases"
            raise SetupError(f"The last word after --{name} may be a model or a value: {advice}.")
        models = [values.pop()]
    kept, notices = options.translate(given)
    flags = [word for name, value in kept for word in _spell(name, value)]
    return [*flags, "--", *models], notices


def _parse(words: list[str], own: Mapping[str, bool]) -> tuple[list[str], list[Option]]:
    models: list[str] = []
    given: list[Option] = []
    while words:
        word = words.pop(0)
        if word == "--":
            return models + words, given
        if not word.startswith("-"):
            models.append(word)
            continue
        spelling, equals, text = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name = options.long_name(spelling)
        value: Any = text if equals else True
        if not equals and (name == "model" or own.get(f"--{name}") or options.takes_value(name)):
            if not words or words[0].startswith("--"):
                raise SetupError(f"{spelling} needs a value.")
            value = words.pop(0)
        if name in tables.LISTS:
            value = [value]
            while not equals and words and not words[0].startswith("-"):
                value.append(words.pop(0))
        while name == "limit-mm-per-prompt" and words and re.fullmatch(r"\w+=\d+", words[0]):
            words.pop(0)  # As in `image=0 video=0`.
        if name == "model":
            models.append(value)
        else:
            given.append((name, value))
    return models, given


def _spell(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        return [f"--{name}={each}" for each in value]
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"]
