"""The limits that a scheduler works within."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    page_size: int
    pages: int
    """The pool's size, scratch included."""
    slots: int | None = None
    """Likewise. None for a model without recurrent state."""
    host_pages: int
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
