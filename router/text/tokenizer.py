"""The model's tokenizer: text to tokens, and tokens to text and names."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from baton.errors import SetupError
from baton.model_config import ModelConfig
from baton.vocabulary import Vocabulary

_OWN_TEMPLATES = Path(__file__).with_name("templates")
"""By `model_type`, for families that are published with none."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.loaded = vocabulary.loaded
        """The transformers object, which renders chat templates."""
        self.added = vocabulary.added
        self.special = frozenset(vocabulary.special)
        self.markers = {
            text: token
            for text, token in self.added.items()
            if token in self.special or (text.startswith("<") and text.endswith(">"))
        }
        """The added tokens that llguidance keeps apart from the text that spells them."""
        self.encode = vocabulary.encode
        self.spell = functools.cache(vocabulary.spell)
        self.label = functools.cache(self._label)
        self.size = max(vocabulary.pieces) + 1
        self.end_token: int | None = self.loaded.eos_token_id
        self.max_token_chars = max(map(len, vocabulary.pieces.values()))

    def describe(self) -> dict[str, Any]:
        template = self.loaded.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        names = ("bos_token", "eos_token", "pad_token")
        return {name: getattr(self.loaded, name) for name in names} | {"chat_template": template}

    def with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Between those that the tokenizer adds to any text, with no start token doubled."""
        bare, whole = self.encode("a"), self.encode("a", add_special_tokens=True)
        at = whole.index(bare[0])
        before, after = whole[:at], whole[at + len(bare) :]
        return (tokens if tokens[:at] == before else before + tokens) + after

    def word_forms(self, word: str) -> set[tuple[int, ...]]:
        """Its tokens at the start of a text, at the start of a line, and after a space."""
        word, line_break = word.lstrip(), self.encode("\n")
        forms = [self.encode(word)]
        for text in (word, f" {word}"):
            tokens, skipped = self.encode(f"\n{text}"), len(line_break)
            forms.append(tokens[skipped:] if tokens[:skipped] == line_break else self.encode(text))
        return {tuple(form) for form in forms if form}

    def spell_first(self, token: int) -> bytes:
        """At the start of a text, where SentencePiece's space only marks the start of a word."""
        spelling = self.spell(token)
        if spelling.startswith(b" ") and self.decode([token]).encode() == spelling[1:]:
            return spelling[1:]
        return spelling

    def encode_prompt(self, text: str) -> list[int]:
        start = self.loaded.bos_token
        return self.encode(text, add_special_tokens=not (start and text.startswith(start)))

    def decode(self, tokens: Sequence[int]) -> str:
        """With special tokens spelled out, so that this undoes `encode`."""
        known = [token for token in tokens if token in self._vocabulary.pieces]
        if (backend := self._vocabulary.backend) is None:
            return self.loaded.decode(known)
        return backend.decode_batch([known], skip_special_tokens=False)[0]

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to the output, which can be part of a character, or nothing."""
        return b"" if token in self.special else self.spell(token)

    def _label(self, token: int) -> str:
        """A token's name in log-probabilities. Parts of characters keep distinct names."""
        spelling = self.spell(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def load_tokenizer(
    folder: Path, chat_template: Path | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    """Raises SetupError."""
    vocabulary = Vocabulary(folder, trust_remote_code)
    if chat_template is not None:
        vocabulary.loaded.chat_template = _read_template(chat_template, vocabulary)
    elif not vocabulary.loaded.chat_template:
        vocabulary.loaded.chat_template = _other_template(folder)
    return Tokenizer(vocabulary)


def _other_template(folder: Path) -> str | None:
    """The one in a multimodal model's processor file, or else Baton's own."""
    if template := ModelConfig.optional(folder / "chat_template.json").text("chat_template", ""):
        return template
    own = {file.stem: file for file in _OWN_TEMPLATES.iterdir()}
    file = own.get(ModelConfig.optional(folder / "config.json").text("model_type", ""))
    return file.read_text(encoding="utf-8") if file else None


def _read_template(file: Path, vocabulary: Vocabulary) -> str:
    try:
        template = file.read_text(encoding="utf-8-sig")
        greeting = [{"role": "user", "content": "Hello"}]
        if vocabulary.loaded.apply_chat_template(greeting, chat_template=template, tokenize=False):
            return template
        reason = "it renders no text"
    except (OSError, ValueError, TypeError, jinja2.TemplateError) as error:
        reason = " ".join(str(error).split())
    raise SetupError(f"can't use the chat template {file}: {reason}")
