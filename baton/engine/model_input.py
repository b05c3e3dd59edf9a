"""A step as every rank gets it. It is all host data, with none of the requests' settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.batch import HostBatch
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
    scored: Sequence[tuple[int, int]] = ()
    """Spans of tokens whose logits the reader wants."""
    successors: Indices = field(default_factory=_none)
    """For the predictor: the token after each, where that isn't still to be sampled."""
    draft_batches: Sequence[HostBatch] = ()
    """For the predictor to make each draft after the first."""


class LogitsReader(Protocol):
    """What rank 0 does with the logits. Nothing here may keep the tensors that it is given."""

    def choose(self, logits: Tensor, mtp_drafts: Tensor | None) -> Tensor:
        """A token for each row of logits. The guesses are the predictor's, for each request."""

    def score(self, span: int, logits: Tensor) -> None: ...
