"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.model_config import ModelConfig

_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_FALLBACK_BYTE = re.compile(r"<0x(?P<hex>[0-9A-F]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 upward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}


class Vocabulary:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        """Raises SetupError."""
        loader = _loader(folder, trust_remote_code)
        try:
            self.loaded = loader.from_pretrained(
                folder, local_files_only=True, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            reason = " ".join(str(error).split())
            raise SetupError(f"can't load the tokenizer in {folder}: {reason}") from None
        self.backend = getattr(self.loaded, "backend_tokenizer", None)
        """That of the `tokenizers` library. A tokenizer that is a program has none."""
        if self.backend is not None:
            self.backend.no_truncation()
            self.backend.no_padding()
        self.pieces: dict[int, str] = {
            token: piece for piece, token in self.loaded.get_vocab().items()
        }
        added = self.loaded.added_tokens_decoder
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special = {token for token, entry in added.items() if entry.special}
        self._anchor = self.encode("a")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self.backend is None:
            return self.loaded.encode(text, add_special_tokens=add_special_tokens)
        # Unlike `encode`, the batch form releases the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def spell(self, token: int) -> bytes:
        """Which can be part of a character."""
        piece = self.pieces.get(token)
        if piece is None:  # Models pad their vocabulary past the tokenizer's.
            return b""
        if piece in self.added:
            return piece.encode()
        # Decoded alone, a SentencePiece token would lose its leading space.
        decode = self.loaded.decode
        if self.backend is not None:
            decode = functools.partial(self.backend.decode, skip_special_tokens=False)
        text = decode([*self._anchor, token]).removeprefix(decode(self._anchor))
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback["hex"])
        return bytes(_BYTE_OF[character] for character in piece)


def vocabulary_hash(folder: Path) -> str:
    """Of the file that says what each token stands for. Empty if the folder has none."""
    file = next((folder / name for name in _FILES if (folder / name).is_file()), None)
    return hashlib.sha256(file.read_bytes()).hexdigest()[:12] if file else ""


def _loader(folder: Path, trust_remote_code: bool) -> Any:
    import transformers  # It takes seconds, and a worker needs it only for grammars.

    code = "auto_map" in ModelConfig.optional(folder / "tokenizer_config.json")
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
