"""The model's tokenizer and chat template."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers

from baton.errors import SetupError
from baton.model_config import Config
from router.errors import InvalidRequest
from router.request import Message

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 upward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    def __init__(self, loaded: Any) -> None:
        """Takes a transformers tokenizer, with or without a `tokenizers` back end."""
        self._loaded = loaded
        self._backend = getattr(loaded, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        added = loaded.added_tokens_decoder
        self._special = {token for token, entry in added.items() if entry.special}
        self._pieces = {token: piece for piece, token in loaded.get_vocab().items()}
        self._start_text: str | None = loaded.bos_token
        self._anchor = self._encode("a", add_special_tokens=False)
        self._spell = functools.cache(self._spell_uncached)
        self.end_token: int | None = loaded.eos_token_id
        self.max_token_chars = max(map(len, self._pieces.values()))

    def encode_prompt(self, text: str) -> list[int]:
        has_start = self._start_text is not None and text.startswith(self._start_text)
        return self._encode(text, add_special_tokens=not has_start)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not self._loaded.chat_template:
            raise InvalidRequest(
                "messages", "this model has no chat template; serve it with --chat-template"
            )
        try:
            text = self._render(messages)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequest("messages", f"the chat template refused them: {error}") from None
        # The template writes whatever special tokens the model expects.
        return self._encode(text, add_special_tokens=False)

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to the output, which can be part of a character, or nothing."""
        return b"" if token in self._special else self._spell(token)

    def label(self, token: int) -> str:
        """A token's name in log-probabilities. Parts of characters keep distinct names."""
        spelling = self._spell(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._backend is None:
            return self._loaded.encode(text, add_special_tokens=add_special_tokens)
        # Unlike `encode`, the batch form releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _render(self, messages: Sequence[Message]) -> str:
        turns = [message.model_dump(exclude_none=True) for message in messages]
        for turn in turns:
            if turn["role"] == "developer":  # OpenAI's newer name, which few templates know.
                turn["role"] = "system"
        text = self._loaded.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        return str(text)

    def _spell_uncached(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        # Decoded alone, a SentencePiece token would lose its leading space.
        decode = self._loaded.decode
        if self._backend is not None:
            decode = functools.partial(self._backend.decode, skip_special_tokens=False)
        text = decode([*self._anchor, token]).removeprefix(decode(self._anchor))
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return bytes(_BYTE_OF[character] for character in piece)


def load_tokenizer(
    folder: Path, chat_template: Path | None = None, trust_remote_code: bool = False
) -> Tokenizer:
    """Raises SetupError."""
    loader = _loader(folder, trust_remote_code)
    try:
        loaded = loader.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        reason = " ".join(str(error).split())
        raise SetupError(f"can't load the tokenizer in {folder}: {reason}") from None
    if chat_template is not None:
        loaded.chat_template = _read_template(chat_template, loaded)
    return Tokenizer(loaded)


def _loader(folder: Path, trust_remote_code: bool) -> Any:
    code = "auto_map" in Config.optional(folder / "tokenizer_config.json")
    if code and trust_remote_code:
        return transformers.AutoTokenizer
    if (folder / "tokenizer.json").is_file():
        # As published. AutoTokenizer would rebuild parts of it, and import torch to do so.
        return transformers.PreTrainedTokenizerFast
    if code:
        raise SetupError(
            f"the tokenizer in {folder} is a program; if you trust it, pass --trust-remote-code"
        )
    if not any((folder / name).is_file() for name in ("tokenizer.model", "vocab.json")):
        raise SetupError(f"{folder} has no tokenizer.json")
    return transformers.AutoTokenizer


def _read_template(file: Path, loaded: Any) -> str:
    try:
        template = file.read_text(encoding="utf-8-sig")
        greeting = [{"role": "user", "content": "Hello"}]
        if loaded.apply_chat_template(greeting, chat_template=template, tokenize=False):
            return template
        reason = "it renders no text"
    except (OSError, ValueError, TypeError, jinja2.TemplateError) as error:
        reason = " ".join(str(error).split())
    raise SetupError(f"can't use the chat template {file}: {reason}")
