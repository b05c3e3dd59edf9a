"""The shape of a step, which all attention groups must share so that their experts can meet."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepOffer:
    """What one group's rows allow."""

    rows: int
    tokens: int
    """Without drafts."""
    bucket: int | None
    """None if they need the eager path."""
    width: int
    """The width that would pay."""
    takes_drafts: bool


@dataclass(frozen=True, slots=True)
class StepShape:
    bucket: int | None
    width: int
    most_rows: int
    most_tokens: int
    """Of any group, with padding and drafts."""

    @classmethod
    def of(cls, offers: Sequence[StepOffer]) -> "StepShape":
        """The largest bucket, and eager if any is. Drafts if one group gains and all can."""
        buckets = [offer.bucket for offer in offers if offer.bucket]
        bucket = max(buckets) if len(buckets) == len(offers) else None
        can_draft = all(offer.takes_drafts for offer in offers)
        width = max(offer.width for offer in offers) if can_draft else 1
        rows = bucket or max(offer.rows for offer in offers)
        tokens = rows * width if bucket or width > 1 else max(offer.tokens for offer in offers)
        return cls(bucket, width, rows, tokens)
