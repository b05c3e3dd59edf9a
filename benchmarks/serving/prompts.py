"""Seeded prompts of ordinary words, no two of which start with the same token."""

import random
import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def word_tokens(model: str) -> list[int]:
    """After other tokens a model often writes parts of characters, which servers hold back."""
    local = Path(model, "tokenizer.json")
    path = str(local) if local.is_file() else hf_hub_download(model, local.name)
    vocabulary = Tokenizer.from_file(path).get_vocab()
    return sorted(id_ for text, id_ in vocabulary.items() if re.fullmatch("[Ġ▁][a-z]{3,}", text))


class Prompts:
    """One measurement's prompts. Their first tokens follow those of the `earlier` prompts."""

    def __init__(self, words: Sequence[int], seed: int, earlier: int) -> None:
        shuffled = random.Random(seed).sample(words, len(words))
        self._firsts = iter(shuffled[earlier:])
        self._words = words
        self._random = random.Random(f"{seed} {earlier}")

    def draw(self, tokens: int) -> list[int]:
        return [next(self._firsts), *self._random.choices(self._words, k=tokens - 1)]
