"""Whether a step tries drafts, and which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from baton.sampling.params import SamplingParams
from baton.scheduler.plan import Row, can_replay
from baton.spec_decode.ngram import Drafter

_FREE_TOKENS = {"cpu": 12, "cuda": 200}
"""A step takes about as long as this many tokens more than it has: that is reading the weights."""
_OVERHEAD = 1.05


@dataclass(frozen=True, slots=True)
class SpecConfig:
    method: Literal["ngram", "mtp"] | None
    width: int
    max_rows: int
    device_type: str


@dataclass(frozen=True, slots=True)
class Proposal:
    """For each sampling row."""

    ngram_drafts: Sequence[list[int]] = ()
    """From the request's own tokens. The MTP layer's are on the device."""
    counts: Sequence[int] = ()
    """How many drafts the row may accept."""
    width: int = 1
    takes_drafts: bool = False
    """Whether the rows could have drafts, though that may not pay."""


def propose(
    config: SpecConfig, rows: Sequence[Row], sampling: Sequence[tuple[Row, Drafter | None]]
) -> Proposal:
    width = config.width
    ngram_drafts, counts, expected = [], [], 0.0
    for row, drafter in sampling:
        has_draft_room = row.length > row.known
        drafter = drafter if has_draft_room else None
        ngram_tokens, count = [], 0
        if drafter and config.method == "ngram":
            ngram_tokens = drafter.look_up(width - 1)
            count = len(ngram_tokens)
        elif drafter and row.tokens is None:  # The MTP layer drafts after each sample.
            count = width - 1
        ngram_drafts.append(ngram_tokens)
        counts.append(min(count, row.produces - 1))
        expected += drafter.expect(counts[-1]) if drafter else 0

    free = _FREE_TOKENS[config.device_type]
    cost = _OVERHEAD * (free + len(rows) * width) / (free + len(rows))
    pays = expected and 1 + expected / len(rows) > cost
    uniform = len(rows) <= config.max_rows and can_replay(rows, width)
    return Proposal(ngram_drafts, counts, width if pays and uniform else 1, uniform)


def at_each_draft(
    params: SamplingParams, drafts: Sequence[int], width: int
) -> list[SamplingParams]:
    """How a row's tokens are sampled if its drafts turn out right."""
    if params.processor is None:
        return [params] * width
    result = [params]
    processor = params.processor
    for draft in drafts[: width - 1]:
        processor = processor.copy()
        if not processor.push(draft):
            break  # The grammar won't let it be sampled, so nothing after it is used.
        result.append(replace(params, processor=processor))
    return result + [replace(params, processor=None)] * (width - len(result))
