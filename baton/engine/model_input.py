"""A step as every rank gets it. It is all host data, with no sampling parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.batch import Batcher, BatchRecipe, HostBatch
from baton.scheduler.plan import Copy

Indices = NDArray[np.int64]


def _none() -> Indices:
    return np.empty(0, np.int64)


@dataclass(slots=True)
class ModelInput:
    before: Sequence[Copy]
    after: Sequence[Copy]
    batch: HostBatch | None = None
    sampled: Indices = field(default_factory=_none)
    """The tokens after which to sample: each sampling row's last, or with drafts all of them."""
    req_indices: Indices = field(default_factory=_none)
    """Of the sampling rows."""
    limits: Indices = field(default_factory=_none)
    """With drafts, the most tokens that each row may produce."""
    scored: list[slice] = field(default_factory=list)
    """Spans of tokens whose logits the reader wants."""
    successors: Indices = field(default_factory=_none)
    """For the MTP layer: the token after each, where that isn't still to be sampled."""
    draft_batches: list[HostBatch] = field(default_factory=list)
    """For the MTP layer to make each draft after the first."""
    recipes: Sequence[BatchRecipe] = ()

    def without_tables(self) -> "ModelInput":
        """To send. Each rank keeps the page tables for itself."""
        batches = [self.batch, *self.draft_batches] if self.batch else []
        recipes = list(map(BatchRecipe.of, batches))
        return replace(self, batch=None, draft_batches=[], recipes=recipes)

    def with_tables(self, batcher: Batcher) -> "ModelInput":
        batches = [recipe.make(batcher) for recipe in self.recipes]
        return replace(self, batch=batches[0], draft_batches=batches[1:]) if batches else self


class LogitsReader(Protocol):
    """What rank 0 does with the logits. They are overwritten in the next step."""

    def choose(self, logits: Tensor, mtp_drafts: Tensor | None) -> Tensor:
        """A token for each row of logits. The drafts are for each request."""

    def accept(self, counts: Tensor) -> None:
        """How many tokens each row of a step with drafts has produced."""

    def score(self, span: int, logits: Tensor) -> None: ...
