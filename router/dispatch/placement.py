"""Which worker gets a request: the one where load and lost cache cost the least.

Costs are in prompt tokens computed. A view may be stale, which costs time and nothing else: workers
decide for themselves what they have.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from baton.scheduler.keys import Key, PageHashes
from baton.v1 import worker_pb2 as pb

MOVE_COST = 0.1
"""Of moving as many bytes as one token's KV has."""
STREAM_COST = 512
"""Of each request that a decode worker already has."""
CONTEXT_COST = 0.25
"""Of each prompt token that an attention group has. The fullest group sets its worker's pace."""
WAIT_COST = 2**18
"""Of waiting on a decode worker for a seat or for pages, and again for each batch ahead."""
RECOMPUTE_COST = 16
"""Of a token computed again, against one waited for: it delays all later requests too."""
FAIR_SHARE = 1.3
"""A prefill worker with this many times the mean of recent work gets no more for its cache."""
RECENT_REQUESTS = 64
"""For each worker, about how many placements count as recent."""


@dataclass(slots=True, eq=False)
class WorkerView:
    """What a router knows of one worker."""

    worker: pb.Description
    pages: set[Key] = field(default_factory=set)
    checkpoints: set[Key] = field(default_factory=set)
    requests: int = 0
    tokens: int = 0
    """On a prefill worker those still to compute; on a decode worker, those of its prompts."""
    recent_work: float = 0.0
    status: pb.Status | None = None
    unreported_tokens: int = 0
    """Those of the requests sent since that status."""

    @property
    def all_requests(self) -> int:
        """Other routers' too."""
        return self.requests + (self.status.foreign_requests if self.status else 0)

    @property
    def queued_tokens(self) -> int:
        """On a prefill worker. Our own count is fresher, but it lacks other routers' prompts."""
        if self.status and self.status.foreign_requests:
            return max(self.tokens, self.status.queued_tokens + self.unreported_tokens)
        return self.tokens

    def overload(self, tokens: int, cached: int) -> float:
        """How far past its seats or a pool one more prompt would be, as a share of them."""
        status, worker = self.status, self.worker
        if status is None or not self.all_requests:
            return 0
        pages = (tokens - cached + self.unreported_tokens) / worker.page_size
        shares = [(pages - status.free_pages) / worker.pages]
        if worker.window_pages:
            unreported = max(0, self.all_requests - status.waiting - status.running)
            windows = min(worker.pages_in_window, tokens / worker.page_size)
            windows += min(
                unreported * worker.pages_in_window, self.unreported_tokens / worker.page_size
            )
            shares.append((windows - status.free_window_pages) / worker.window_pages)
        return max(0, *shares, (self.all_requests + 1) / worker.seats - 1)

    def update(self, message: pb.Updates) -> None:
        if message.HasField("status"):
            self.status, self.unreported_tokens = message.status, 0
        if message.HasField("pages"):
            _apply(message.pages, self.pages)
        if message.HasField("checkpoints"):
            _apply(message.checkpoints, self.checkpoints)

    def cached(self, prompt: "Prompt") -> tuple[int, int]:
        """How many of the tokens it has KV for, and how many it could go on from."""
        pages = usable = 0
        for key in prompt.keys:
            if key not in self.pages:
                break
            pages += 1
            if not self.worker.slot_bytes or key in self.checkpoints:
                usable = pages
        return pages * self.worker.page_size, usable * self.worker.page_size

    def move_cost(self, tokens: int) -> float:
        """Of pulling this many tokens' KV, with a window and a state."""
        worker = self.worker
        fixed_bytes = worker.slot_bytes + worker.window_bytes
        fixed_tokens = fixed_bytes * worker.page_size / (worker.page_bytes or fixed_bytes)
        return MOVE_COST * (tokens + fixed_tokens)


class Prompt:
    """A request's known tokens. They are hashed only if there is a choice to make."""

    def __init__(self, tokens: Sequence[int], salt: bytes, page_size: int, hits: bool) -> None:
        self.tokens = tokens
        self.to_cover = len(tokens) - 1
        self._hashes = PageHashes(salt, page_size)
        self._hits = hits

    @functools.cached_property
    def keys(self) -> list[Key]:
        return self._hashes.extend(self.tokens, self.to_cover if self._hits else 0)


def pick_decode(
    views: Sequence[WorkerView], prefills: Iterable[WorkerView], prompt: Prompt
) -> WorkerView:
    if len(views) == 1:
        return views[0]
    hits = [view.cached(prompt) for view in prefills]
    elsewhere = max((usable for _, usable in hits), default=None)

    def cost(view: WorkerView) -> float:
        kv, usable = view.cached(prompt)
        total: float = prompt.to_cover - max(usable, elsewhere or 0)
        total += STREAM_COST * view.all_requests
        if view.worker.groups > 1:
            total += CONTEXT_COST * view.tokens
        if overload := view.overload(prompt.to_cover, kv):
            total += WAIT_COST * (1 + overload)
        if elsewhere is not None and usable < prompt.to_cover:
            total += view.move_cost(prompt.to_cover - kv)
        return total

    chosen = min(views, key=lambda view: (cost(view), view.tokens, view.recent_work))
    _charge(views, chosen, 1)
    return chosen


def pick_prefill(
    views: Sequence[WorkerView], prompt: Prompt, offered: int
) -> tuple[WorkerView, int]:
    """`offered` tokens can be pulled from the decode worker. Also returns the tokens to compute."""
    if len(views) == 1:
        return views[0], prompt.to_cover - offered
    # A cache is no reason to overload a worker, but a share is known only after some requests.
    allowance = FAIR_SHARE * sum(view.recent_work for view in views) / len(views)
    allowance += prompt.to_cover
    costs, work = {}, {}
    for view in views:
        kv, usable = view.cached(prompt)
        work[view] = prompt.to_cover - max(usable, offered)
        moving = view.move_cost(max(0, offered - kv)) if offered > usable else 0
        charged = prompt.to_cover if view.recent_work > allowance else work[view] + moving
        costs[view] = view.queued_tokens + RECOMPUTE_COST * charged
    chosen = min(views, key=lambda view: (costs[view], view.recent_work))
    _charge(views, chosen, work[chosen] + 1)
    return chosen, work[chosen]


def _charge(views: Sequence[WorkerView], chosen: WorkerView, work: int) -> None:
    for view in views:
        view.recent_work *= 1 - 1 / (RECENT_REQUESTS * len(views))
    chosen.recent_work += work


def _apply(changes: pb.CacheChanges, keys: set[Key]) -> None:
    keys.difference_update(changes.removed[:])
    keys.update(changes.stored[:])
