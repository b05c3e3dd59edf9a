"""The limits that a scheduler works within."""

from dataclasses import dataclass

from baton.scheduler.kinds import Window


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    page_size: int
    pages: int
    """The pool's size, scratch included."""
    slots: int | None = None
    """Likewise. None for a model without recurrent state."""
    window: Window | None = None
    window_pages: int = 1
    """Likewise, for the layers that have that window."""
    host_pages: int
    host_window_pages: int = 0
    host_slots: int = 0
    """The second tier. It has no scratch."""
    token_budget: int
    max_rows: int
    width: int = 1
    """The most tokens in a decode row: one, and any drafts."""
    mixing: bool = True
    """Whether prefill and decode rows share a step."""
    prefill_only: bool = False
    """Stop one token short of each prompt, and hold its cache for a decode worker."""
    prefix_caching: bool
    local_prefill_tokens: int
    """Compute up to this many uncached tokens here rather than receive them."""

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def window_at(self, position: int) -> range:
        """The places, in a request's table, of the window pages that a row from here reads."""
        return self.window.pages_at(position) if self.window else range(0)
