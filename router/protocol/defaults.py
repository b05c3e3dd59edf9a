"""What a checkpoint says about generating from it."""

import logging
from dataclasses import dataclass
from pathlib import Path

from baton.errors import SetupError
from baton.model_config import ModelConfig
from router.protocol.errors import InvalidRequest
from router.protocol.request import Sampling

logger = logging.getLogger(__name__)
_APPLIED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_UNAPPLIED = {
    "no_repeat_ngram_size": 0, "typical_p": 1, "num_beams": 1, "suppress_tokens": [],
    "bad_words_ids": [],
}  # fmt: skip
"""Settings that would change the tokens, with the values at which they don't."""


@dataclass(frozen=True, slots=True)
class Defaults:
    end_tokens: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def load_defaults(folder: Path, tokenizer_end_token: int | None) -> Defaults:
    generation = ModelConfig.optional(folder / "generation_config.json")
    values = generation.values
    try:
        given = Sampling.parse({name: values.get(name) for name in _APPLIED})
    except InvalidRequest as error:
        raise SetupError(f"{generation.where}: {error}") from None
    for name, neutral in _UNAPPLIED.items():
        if values.get(name, neutral) != neutral:
            logger.warning("%s sets %s, which Baton doesn't apply", generation.where, name)
    end_tokens = _end_tokens(generation)
    if not end_tokens:
        end_tokens = _end_tokens(ModelConfig.optional(folder / "config.json"))
        if tokenizer_end_token is not None:
            end_tokens.add(tokenizer_end_token)
    sampling = given.model_dump(include=set(_APPLIED), exclude_none=True)
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    return Defaults(tuple(sorted(end_tokens)), **sampling)


def _end_tokens(config: ModelConfig) -> set[int]:
    value = config.values.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) and 0 <= token < 2**32 for token in tokens):
        raise config.error("eos_token_id", "it must be a token id or a list of them")
    return set(tokens)
