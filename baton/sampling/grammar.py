"""Which tokens a grammar allows next. Grammars are strings in llguidance's format."""

import copy
import functools
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from baton.errors import SetupError
from baton.vocabulary import Vocabulary, vocabulary_hash

# Verbose errors would quote the output so far.
_LIMITS = LLParserLimits(verbose_errors=False)
_END = "<|the end of a grammar|>"
_STACK_BYTES = 512 * 2**20
_KEPT_GRAMMARS = 16
_sizing_stack = threading.Lock()


class GrammarError(ValueError):
    """A grammar that is invalid, too costly, or allows no way forward."""


class Matcher:
    """One choice's place in its grammar."""

    def __init__(
        self, parser: LLMatcher, tokenizer: LLTokenizer, vocab_size: int, end_tokens: Sequence[int]
    ) -> None:
        self._parser = parser
        self._words = -(-tokenizer.vocab_size // 32)
        self._limit = min(vocab_size, tokenizer.eos_token)
        """Tokens from here on are missing from the model or from its tokenizer."""
        self._end_tokens = [token for token in end_tokens if token < vocab_size]
        self._ended = False

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """Set bit t % 32 of word t // 32 if token t is allowed, and clear it if not."""
        mask = np.zeros(self._words, np.uint32)
        if not self._ended:
            self._parser.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            _raise_if_failed(self._parser)
        mask[self._limit // 32] &= (1 << self._limit % 32) - 1
        mask[self._limit // 32 + 1 :] = 0
        satisfied = self._parser.is_accepting()
        for token in self._end_tokens:
            word = token // 32
            bit = np.uint32(1 << token % 32)
            mask[word] = mask[word] | bit if satisfied else mask[word] & ~bit
        out[:] = mask[: len(out)].view(np.int32)
        if not out.any():
            raise GrammarError("the grammar allows none of the model's tokens here")

    def advance(self, token: int) -> bool:
        """False, with nothing changed, if the token can't come next."""
        if token in self._end_tokens:
            self._ended = self._parser.is_accepting()
            return self._ended
        if self._ended or not 0 <= token < self._limit:
            return False
        return self._parser.validate_tokens([token]) == 1 and self._parser.consume_token(token)

    def copy(self) -> "Matcher":
        clone = copy.copy(self)
        clone._parser = self._parser.deep_copy()
        return clone


class Grammars:
    """The tokenizer is loaded with the first grammar: a worker needs it for nothing else."""

    def __init__(
        self, folder: Path, vocab_size: int, trust_remote_code: bool, tokenizer_hash: str = ""
    ) -> None:
        """With `tokenizer_hash`, no other tokenizer is accepted."""
        self._folder, self._trust_remote_code = folder, trust_remote_code
        self._vocab_size = vocab_size
        self._hash = tokenizer_hash
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(_compile)

    def matcher(self, grammar: str, end_tokens: Sequence[int]) -> Matcher:
        """Blocks, mostly without the GIL. Raises GrammarError, or SetupError for the tokenizer."""
        with self._lock:
            self._tokenizer = tokenizer = self._tokenizer or self._load()
            compiling = self._compile(tokenizer, grammar)
        parser = compiling.result()
        _raise_if_failed(parser)
        return Matcher(parser.deep_copy(), tokenizer, self._vocab_size, end_tokens)

    def _load(self) -> LLTokenizer:
        vocabulary = Vocabulary(self._folder, self._trust_remote_code)
        if self._hash not in ("", vocabulary_hash(self._folder)):
            raise SetupError(f"the tokenizer in {self._folder} has changed since the model loaded")
        try:
            # llguidance gets an end token that no model has, and each Matcher keeps the real ones.
            if (backend := vocabulary.backend) is None:
                end = max(self._vocab_size, max(vocabulary.pieces) + 1)
                return LLTokenizer(TokenizerWrapper(_Program(vocabulary, end)))
            backend.add_special_tokens([_END])
            end = backend.token_to_id(_END)
            return LLTokenizer(backend.to_str(), max(self._vocab_size, end + 1), end)
        except ValueError as error:
            raise GrammarError(f"grammars can't use this model's tokenizer: {error}") from None


class _Program:
    """A tokenizer that is a program, in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, end: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = end
        self.tokens = [*map(vocabulary.spell, range(end)), _END.encode()]
        self.special_token_ids = [*vocabulary.added.values(), end]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # How llguidance learns that it must decode bytes first.
            raise TypeError("text must be a string")
        return self._vocabulary.encode(text)


def check_grammar(grammar: str) -> None:
    """Raises GrammarError, with no model at hand, so the grammar may name no token. Blocks."""
    parser = _compile(LLTokenizer("byte", slices=[]), grammar).result()
    parser.compute_bitmask()
    _raise_if_failed(parser)


def _compile(tokenizer: LLTokenizer, grammar: str) -> Future[LLMatcher]:
    """llguidance recurses along a schema's `$ref`s, and running out of stack ends the process.

    So it gets a thread whose stack fits the largest grammar. Only the pages it touches are real.
    """
    thread = ThreadPoolExecutor(1)
    with _sizing_stack:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return thread.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=_LIMITS)
        finally:
            threading.stack_size(usual)
            thread.shutdown(wait=False)


def _raise_if_failed(parser: LLMatcher) -> None:
    if not parser.is_error():
        return
    # Leave out the excerpts of the grammar and the places in it: the client didn't write that.
    reason = re.sub(r"^at \d+\(\d+\): |^ *(\d+ \||\^).*", "", parser.get_error(), flags=re.M)
    reason = reason.replace("<non-verbose/>", "")
    reason = reason.replace("NoExtensionBias", "no output can satisfy it")
    raise GrammarError(" ".join(reason.split())[:400])
