"""The kinds of cache, and which of a request's pages a sliding window needs."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["kv", "window", "state"]
"""`kv` pages hold every token, `window` pages the latest ones, and a `state` slot a recurrence."""


@dataclass(frozen=True, slots=True)
class Window:
    """It moves by whole pages, so that a request can be gone on from at its last full page."""

    tokens: int
    """How many a query sees, its own included."""
    page_size: int

    @property
    def reach(self) -> int:
        """How many pages before its own a query may see."""
        return -(-(self.tokens - 1) // self.page_size)

    def pages_at(self, position: int) -> range:
        """The places, in a request's table, of the cached pages that a row from here reads."""
        first = max(0, position // self.page_size - self.reach)
        return range(first, -(-position // self.page_size))

    def most_pages(self, width: int) -> int:
        """The most that a row of this many tokens needs, wherever it starts."""
        return self.reach + -(-(self.page_size - 1 + width) // self.page_size)
