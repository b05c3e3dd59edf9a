"""What a checkpoint says about generating from it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from router.errors import InvalidRequest
from router.request import Sampling


@dataclass(frozen=True, slots=True)
class Defaults:
    end_tokens: tuple[int, ...]
    temperature: float
    top_p: float
    top_k: int


def load_defaults(folder: Path, tokenizer_end_token: int | None) -> Defaults:
    file = folder / "generation_config.json"
    generation = _read(file)
    try:
        given = Sampling.parse(
            {name: generation.get(name) for name in ("temperature", "top_p", "top_k")}
        )
    except InvalidRequest as error:
        raise SetupError(f"{file}: {error}") from None
    end_tokens = _end_tokens(file)
    if not end_tokens:
        end_tokens = _end_tokens(folder / "config.json")
        if tokenizer_end_token is not None:
            end_tokens.add(tokenizer_end_token)
    return Defaults(
        end_tokens=tuple(sorted(end_tokens)),
        temperature=1.0 if given.temperature is None else given.temperature,
        top_p=given.top_p or 1.0,
        top_k=given.top_k or 0,
    )


def _end_tokens(file: Path) -> set[int]:
    value = _read(file).get("eos_token_id")
    if value is None:
        return set()
    tokens = value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) and 0 <= token < 2**32 for token in tokens):
        raise SetupError(f"{file}: eos_token_id must be a token id or a list of them")
    return set(tokens)


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"can't read {file}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{file} must hold a JSON object")
    return content
