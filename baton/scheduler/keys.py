"""The hash chain that names cached prefixes, on every worker and in the router."""

import copy
from array import array
from collections.abc import Sequence
from hashlib import sha256

Key = bytes
"""Stands for a salt and all the tokens from the first up to some position."""


class PageHashes:
    """`keys[i]` names page i, and the recurrent state at its end."""

    def __init__(self, salt: bytes, page_size: int) -> None:
        self.keys: list[Key] = []
        # Hashed twice, so that no salt can pose as a key followed by tokens.
        self._root = sha256(sha256(salt).digest()).digest()
        self._page_size = page_size

    def extend(self, tokens: Sequence[int], count: int) -> list[Key]:
        """Name the full pages among the first `count` tokens."""
        size = self._page_size
        for end in range((len(self.keys) + 1) * size, count + 1, size):
            self.keys.append(self._link(end - size, tokens[end - size : end]))
        return self.keys

    def key_at(self, tokens: Sequence[int], count: int) -> Key:
        """The key of the first `count` tokens, even where they end inside a page."""
        pages, rest = divmod(count, self._page_size)
        keys = self.extend(tokens, count)
        return self._link(count - rest, tokens[count - rest : count]) if rest else keys[pages - 1]

    def copy(self) -> "PageHashes":
        other = copy.copy(self)
        other.keys = self.keys.copy()
        return other

    def _link(self, start: int, tokens: Sequence[int]) -> Key:
        previous = self.keys[start // self._page_size - 1] if start else self._root
        return sha256(previous + array("I", tokens).tobytes()).digest()
