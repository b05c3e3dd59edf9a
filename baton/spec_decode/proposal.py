"""Whether a step tries drafts, and which."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.engine_config import EngineConfig
from baton.sampling.params import SamplingParams
from baton.scheduler.plan import Row, can_replay

_FREE_TOKENS = {"cpu": 12, "cuda": 200}
"""A step takes about as long as this many tokens more than it has: that is reading the weights."""
_OVERHEAD = 1.05


@dataclass(frozen=True, slots=True)
class Proposal:
    """For each sampling row."""

    ngram_drafts: list[list[int]]
    """From the request's own tokens. The predictor's are on the device."""
    counts: list[int]
    """How many guesses it has that the row may accept."""
    width: int


def propose(
    config: EngineConfig, rows: Sequence[Row], sampling: Sequence[tuple[Row, SamplingParams]]
) -> Proposal:
    width = config.width
    ngram_drafts, counts, expected = [], [], 0.0
    for row, settings in sampling:
        # A row with room for drafts was planned after the one before it had landed.
        drafts, own, count = settings.drafts if row.length > row.known else None, [], 0
        if drafts and config.speculative == "ngram":
            count = len(own := drafts.look_up(width - 1))
        elif drafts and row.tokens is None:  # The predictor guesses after each sample.
            count = width - 1
        ngram_drafts.append(own)
        counts.append(min(count, row.produces - 1))
        expected += drafts.expect(counts[-1]) if drafts else 0

    free, size = _FREE_TOKENS["cpu" if config.gpu is None else "cuda"], len(rows)
    pays = expected and 1 + expected / size > _OVERHEAD * (free + size * width) / (free + size)
    uniform = size <= config.drafting_rows and can_replay(rows, width)
    return Proposal(ngram_drafts, counts, width if pays and uniform else 1)


def at_each_draft(
    settings: SamplingParams, drafts: Sequence[int], width: int
) -> list[SamplingParams]:
    """How a row's tokens are sampled if its drafts turn out right."""
    if settings.processor is None:
        return [settings] * width
    result, processor = [settings], settings.processor
    for draft in drafts[: width - 1]:
        if not (processor := processor.copy()).push(draft):
            break  # The grammar won't let it be sampled, so nothing after it is used.
        result.append(replace(settings, processor=processor))
    return result + [replace(settings, processor=None)] * (width - len(result))
