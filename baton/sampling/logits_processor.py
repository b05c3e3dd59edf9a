"""What a request's own tokens do to its next logits: biases, penalties, bans and a grammar.

All of it follows from the tokens, so a request that moves to another worker rebuilds it there.
"""

import copy
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # The engine runs on hosts without a grammar library.
    from baton.sampling.grammar import Matcher

BANNED = -1e30
"""Finite, so that where a grammar leaves only banned tokens the grammar wins."""
_BIAS, _REPETITION, _PENALTY = range(3)


@dataclass(frozen=True, slots=True, kw_only=True)
class LogitsParams:
    bias: Mapping[int, float] = field(default_factory=dict)
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    min_tokens: int = 0
    stop_tokens: Collection[int] = ()
    bad_words: Collection[tuple[int, ...]] = ()
    """Sequences of tokens that are never completed, also where the prompt began them."""
    allowed: bytes = b""
    """A `token_mask`. Empty if every token is allowed."""

    @property
    def penalizes(self) -> bool:
        return (self.presence, self.frequency, self.repetition) != (0, 0, 1)

    @property
    def neutral(self) -> bool:
        bans = self.bad_words or self.allowed or (self.min_tokens and self.stop_tokens)
        return not (self.bias or self.penalizes or bans)


def token_mask(tokens: Sequence[int], vocab_size: int) -> bytes:
    """Laid out as a grammar's mask is, in whole 32-bit words."""
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    bits[tokens] = 1
    return np.packbits(bits, bitorder="little").tobytes()


class LogitsProcessor:
    def __init__(
        self, params: LogitsParams, prompt: Sequence[int], matcher: "Matcher | None"
    ) -> None:
        self._matcher = matcher
        self._params = params
        self._generated = 0
        self._seen: set[int] = set()
        self._places: dict[int, int] = {}
        self._tokens = array("q")
        self._edits = array("f")  # Three for each of those tokens.
        for token, bias in params.bias.items():
            self._edits[self._place(token) + _BIAS] = bias
        if params.min_tokens:
            for token in params.stop_tokens:
                self._edits[self._place(token) + _BIAS] = BANNED
        if params.repetition != 1:
            for token in set(prompt):
                self._edits[self._place(token) + _REPETITION] = params.repetition
        self._bans: dict[tuple[int, ...], list[int]] = {}
        """For the start of each bad word, the rows of `edits` that would complete it."""
        for *start, last in params.bad_words:
            self._bans.setdefault(tuple(start), []).append(self._place(last) // 3)
        self._start_lengths = set(map(len, self._bans))
        self._recent_length = max(self._start_lengths, default=0)
        self._recent = _last(prompt, self._recent_length)

    @property
    def masks(self) -> bool:
        return self._matcher is not None or bool(self._params.allowed)

    def fill_mask(self, out: NDArray[np.int32]) -> None:
        """As `Matcher.fill_mask`. Raises ValueError if no token is left."""
        if self._matcher is None:
            out[:] = -1
        else:
            self._matcher.fill_mask(out)
        if self._params.allowed:
            out &= np.frombuffer(self._params.allowed, np.int32)
            if not out.any():
                raise ValueError("the grammar allows none of allowed_token_ids here")

    def edits(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Tokens, and [tokens, 3]: add the first, shrink by the second, subtract the third."""
        edits = np.array(self._edits, np.float32).reshape(-1, 3)
        for length in self._start_lengths:
            if rows := self._bans.get(_last(self._recent, length)):
                edits[rows, _BIAS] = BANNED
        return np.array(self._tokens, np.int64), edits

    def push(self, token: int) -> bool:
        """Take the next generated token. False, and nothing changes, if the grammar refuses it."""
        if self._matcher is not None and not self._matcher.advance(token):
            return False
        params = self._params
        if params.penalizes:
            place = self._place(token)
            self._edits[place + _REPETITION] = params.repetition
            presence = 0.0 if token in self._seen else params.presence
            self._edits[place + _PENALTY] += params.frequency + presence
            self._seen.add(token)
        self._recent = _last((*self._recent, token), self._recent_length)
        self._generated += 1
        if self._generated == params.min_tokens:
            for stop in params.stop_tokens:
                self._edits[self._place(stop) + _BIAS] = params.bias.get(stop, 0.0)
        return True

    def copy(self) -> "LogitsProcessor":
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.copy()
        other._seen, other._places = self._seen.copy(), self._places.copy()
        other._tokens, other._edits = self._tokens[:], self._edits[:]
        return other

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self._edits)
            self._tokens.append(token)
            self._edits.extend((0.0, 1.0, 0.0))
        return self._places[token]


def _last(tokens: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(tokens[-count:]) if count else ()
