"""What a checkpoint says about generating from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model_config import ModelConfig
from router.protocol.errors import InvalidRequest
from router.protocol.request import Sampling

_TO_IGNORE = "to serve without this file's sampling, pass --ignore-generation-config"
_APPLIED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_UNAPPLIED: dict[str, object] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Settings that would change the tokens, with the values at which they don't."""


@dataclass(frozen=True, slots=True)
class Defaults:
    end_tokens: tuple[int, ...]
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    bad_words: frozenset[tuple[int, ...]] = frozenset()
    """Sequences of tokens that are never completed."""


def load_defaults(
    folder: Path,
    tokenizer_end_token: int | None,
    ignore: bool = False,
    turn_ends: Iterable[int] = (),
) -> Defaults:
    """With `ignore`, only the end tokens are the checkpoint's. `turn_ends` are added to them."""
    generation = ModelConfig.optional(folder / "generation_config.json")
    end_tokens = _token_ids(generation, "eos_token_id")
    if not end_tokens:
        config = ModelConfig.optional(folder / "config.json")
        for section in (config, config.section("text_config")):
            end_tokens |= _token_ids(section, "eos_token_id")
    if tokenizer_end_token is not None:  # A fine-tune often changes only this one.
        end_tokens.add(tokenizer_end_token)
    end_tokens.update(turn_ends)
    if ignore:
        return Defaults(tuple(sorted(end_tokens)))

    values = generation.values
    try:
        given = Sampling.parse({name: values.get(name) for name in _APPLIED})
    except InvalidRequest as error:
        raise SetupError(f"{generation.where}: {error}") from None
    for name, neutral in _UNAPPLIED.items():
        if values.get(name, neutral) != neutral:
            raise generation.error(name, f"Baton can't apply that; {_TO_IGNORE}")
    sampling = given.model_dump(include=set(_APPLIED), exclude_none=True)
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    # As in transformers, an end token is never a bad word.
    words = _bad_words(generation) - {(token,) for token in end_tokens}
    words |= {(token,) for token in _token_ids(generation, "suppress_tokens")}
    return Defaults(tuple(sorted(end_tokens)), bad_words=frozenset(words), **sampling)


def _bad_words(config: ModelConfig) -> set[tuple[int, ...]]:
    words = config.values.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(isinstance(word, list) and word for word in words):
        raise config.error("bad_words_ids", f"it must hold lists of token ids; {_TO_IGNORE}")
    _checked(config, "bad_words_ids", [token for word in words for token in word])
    return set(map(tuple, words))


def _token_ids(config: ModelConfig, name: str) -> set[int]:
    value = config.values.get(name, [])
    return _checked(config, name, value if isinstance(value, list) else [value])


def _checked(config: ModelConfig, name: str, tokens: list[Any]) -> set[int]:
    if not all(isinstance(token, int) and 0 <= token < 2**32 for token in tokens):
        raise config.error(name, "it must be a token id or a list of them")
    return set(tokens)
