"""The limits that a scheduler works within."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    page_size: int
    pages: int
    """The pool's size, scratch included."""
    slots: int | None = None
    """Likewise. None for a model without recurrent state."""
    token_budget: int
    max_rows: int
    width: int = 1
    """Tokens in a decode row: one, and any drafts."""
    mixing: bool = True
    """Whether prefill and decode rows share a step."""
    prefill_only: bool = False
    """Stop one token short of each prompt, and hold its cache for a decode worker."""

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
