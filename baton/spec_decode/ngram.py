"""One request's drafts of its next tokens, and how often they have been right."""

from array import array
from collections.abc import Sequence

_MATCH_LENGTHS = (6, 3, 2)
_MEMORY = 0.8
"""The weight of the acceptance so far, against one more draft."""


class Drafter:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.acceptance = 0.5
        self._history = bytearray(array("I", tokens))  # Bytes, because those can be searched.

    def look_up(self, count: int) -> list[int]:
        """What followed the last time that the latest tokens appeared, if they have."""
        history = self._history
        for length in _MATCH_LENGTHS:
            ending = history[-4 * length :]
            found = len(history) - 4 * length
            while found > 0:
                found = history.rfind(ending, 0, found + len(ending) - 1)
                if found >= 0 and found % 4 == 0:
                    start = found + len(ending)
                    following = array("I", history[start : start + 4 * count]).tolist()
                    return (following * count)[:count]  # Short only if the text is repeating.
        return []

    def expect(self, count: int) -> float:
        """How many of `count` drafts will be accepted."""
        return sum(self.acceptance**place for place in range(1, count + 1))

    def learn(self, drafts: Sequence[int], tokens: Sequence[int]) -> None:
        """These tokens came. A draft counts even if it wasn't sent to be verified."""
        self._history += array("I", tokens)
        for draft, token in zip(drafts, tokens, strict=False):
            self.acceptance = _MEMORY * self.acceptance + (1 - _MEMORY) * float(draft == token)
