"""Which waiting requests start, and what each one starts from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from baton.scheduler.cache import Hit
from baton.scheduler.fairness import RESUMED
from baton.scheduler.plan import Copy, Extent, Load, Receive, prefill_end
from baton.scheduler.pool import Place, release
from baton.scheduler.request import (
    Allocation,
    Prefilling,
    Receiving,
    Request,
    Retracted,
    Shortage,
    Waiting,
)
from baton.scheduler.state import SchedulerState

MAX_OVERTAKES = 8
"""How often a waiting request may be passed, and how far past the queue's head a plan looks."""
_PREFILL_SPEEDUP = 32  # Prefill computes at least this many tokens while a stream gains one.
_RETRY_STEPS = 64


def queue_by_length(scheduler: SchedulerState, request: Request) -> None:
    """Queue a prompt ahead of those with over twice its work, which it hardly delays."""
    uncached = len(request.tokens) - max(scheduler.cache.match(request).tokens, request.offered)
    request.state = Waiting(uncached=uncached)
    place = len(scheduler.waiting)
    for earlier in reversed(scheduler.waiting):
        state = earlier.state
        if not isinstance(state, Waiting) or state.overtaken >= MAX_OVERTAKES:
            break
        if state.uncached <= 2 * uncached or earlier.turn.round == RESUMED:
            break
        state.overtaken += 1
        place -= 1
    scheduler.waiting.insert(place, request)


class Admission:
    """For one plan."""

    def __init__(self, scheduler: SchedulerState, restores: list[Copy]) -> None:
        """Copies that must come before the step's rows are added to `restores`."""
        self.has_budget = True
        self._scheduler, self._config, self._restores = scheduler, scheduler.config, restores
        self._window_pages = scheduler.window_pages.unpromised(scheduler.running)

    def admit(self) -> Iterator[Request]:
        """Yields each request as it starts, for the caller to spend budget on."""
        waiting, req_indices = self._scheduler.waiting, self._scheduler.free_req_indices
        passed: list[Waiting | Retracted] = []
        while req_indices.available and len(passed) < min(len(waiting), MAX_OVERTAKES):
            request = waiting[len(passed)]
            state = request.state
            assert isinstance(state, Waiting | Retracted)
            if self._try(request):
                self._window_pages -= self._scheduler.window_pages.promised(request)
                yield request
                for earlier in passed:
                    earlier.overtaken += 1
            else:
                passed.append(state)
            if any(earlier.overtaken >= MAX_OVERTAKES for earlier in passed):
                return

    def _try(self, request: Request) -> bool:
        scheduler = self._scheduler
        end = len(request.tokens) - 1
        if not (self.has_budget or request.receive) or self._is_still_short(request):
            return False
        if scheduler.window_pages.quota(request) > self._window_pages:
            return False
        hit = scheduler.cache.match(request)
        if request.receive and end - hit.tokens > self._config.local_prefill_tokens:
            if request.promoted or not any(pool.host for pool, _ in self._copied(hit)):
                return self._try_receiving(request, end)
            # A peer can read only the device, and a copy from the host is cheaper than any pull.
            request.promoted = self._fits(request, hit.tokens, self._shared(hit), self._copied(hit))
            if request.promoted:
                self._start(request, hit, promote=True)
            return request.promoted or (not scheduler.running and self._try_receiving(request, end))
        if request.offered > hit.tokens:
            return self._try_receiving(request, request.offered)
        if not self.has_budget or self._is_being_computed(request, len(hit.matched)):
            return False
        if not self._fits(request, hit.tokens, self._shared(hit), self._copied(hit)):
            in_use = any(pool.holders for pool in scheduler.cache.device.values())
            if in_use or isinstance(request.state, Retracted):
                return False
            hit = Hit()  # The pools are too small to hold both a cached entry and its copy.
        self._start(request, hit)
        return True

    def _is_still_short(self, request: Request) -> bool:
        scheduler, state = self._scheduler, request.state
        assert isinstance(state, Waiting | Retracted)
        if (short := state.shortage) is None or not scheduler.running:
            return False
        lacking = scheduler.pages.available < short.pages or scheduler.slots.available < short.slots
        return lacking and scheduler.planned_step < short.until_step

    def _is_being_computed(self, request: Request, page: int) -> bool:
        """Whether a running request is about to cache the next page that this one needs."""
        if request.hashes is None or request.cold or isinstance(request.state, Retracted):
            return False
        wanted = request.hashes.keys[page : page + 1]
        return bool(wanted) and any(
            other.hashes.keys[page : page + 1] == wanted
            for other, allocation in self._scheduler.filling.items()
            if other.hashes
            and not isinstance(other.state, Receiving)
            and allocation.settled_pages <= page
        )

    def _shared(self, hit: Hit) -> list[Place]:
        """Full pages on the device are used in place."""
        partial = 1 if hit.tokens % self._config.page_size else 0
        full = [*hit.pages[: len(hit.pages) - partial], *hit.window[: len(hit.window) - partial]]
        return [place for place in full if not place.pool.host]

    def _copied(self, hit: Hit) -> list[Place]:
        shared = set(self._shared(hit))
        pages = [place for place in (*hit.pages, *hit.window) if place not in shared]
        return [*pages, hit.state] if hit.state else pages

    def _fits(
        self,
        request: Request,
        start: int,
        shared: list[Place],
        sources: list[Place],
        received: int = 0,
    ) -> bool:
        """Whether the whole prompt fits beside what the running requests will need next.

        So half-done prompts never wait for each other's pages, and a victim doesn't come straight
        back to take the page that it was evicted for. The `received` pages can't be taken
        back, so the others must be able to decode for as long as those take to come.
        """
        scheduler, config, state = self._scheduler, self._config, request.state
        needed = Counter(
            pool.kind for pool, entry in {*shared, *sources} if entry in pool.idle and not pool.host
        )
        needed.subtract(pool.kind for pool, _ in shared)
        if needed["window"] + len(config.window_at(start)) > scheduler.cache.window_pages.available:
            return False
        slots = 0 if config.slots is None else 1 + needed["state"]
        pages = self._prompt_pages(request) + needed["kv"]
        others = 0 if config.prefill_only else len(scheduler.running)
        for other, allocation in scheduler.filling.items():
            if isinstance(other.state, Prefilling):
                others += max(0, self._prompt_pages(other) - len(allocation.pages))
        growth = received // _PREFILL_SPEEDUP
        if growth and not config.prefill_only:
            for other in scheduler.running:
                others += min(growth, (other.max_length - len(other.tokens)) // config.page_size)
        if pages + others <= scheduler.pages.available and slots <= scheduler.slots.available:
            return True
        assert isinstance(state, Waiting | Retracted)
        state.shortage = Shortage(pages + others, slots, scheduler.planned_step + _RETRY_STEPS)
        return False

    def _prompt_pages(self, request: Request) -> int:
        return self._config.pages_for(prefill_end(len(request.tokens), self._config.prefill_only))

    def _start(self, request: Request, hit: Hit, promote: bool = False) -> None:
        scheduler, waited = self._scheduler, request.state
        alone = not scheduler.running
        shared = set(self._shared(hit))
        sources = self._copied(hit)
        for pool, entry in (*shared, *sources):
            pool.share([entry])
        allocation = self._admit(request, hit.tokens, hit)
        copies = []
        for places, pages in ((hit.pages, allocation.pages), (hit.window, allocation.window.pages)):
            for pool, entry in places:
                if (pool, entry) in shared:
                    pages.append(entry)
                    continue
                pages += scheduler.cache.device[pool.kind].take(1)
                copies.append(Copy(pool.kind, entry, pages[-1], from_host=pool.host))
        if hit.state and allocation.slot is not None:
            pool, entry = hit.state
            copies.append(Copy("state", entry, allocation.slot, from_host=pool.host))
        if isinstance(waited, Retracted):
            release(waited.copy.held)

        loads = any(copy.from_host for copy in copies)
        if loads and (promote or not alone):  # Others' steps mustn't wait.
            allocation.pages += scheduler.pages.take(self._prompt_pages(request) - len(hit.pages))
            scheduler.operations.append(Load(request.id, copies))
            request.state = Receiving(allocation, hit.tokens, sources, promotes=promote)
            return
        scheduler.resume(request, allocation, hit.tokens)
        if copies:
            self._restores += copies
            allocation.last_step = scheduler.planned_step + 1
            scheduler.on_completion(release, sources)
            scheduler.on_completion(scheduler.settle, request, allocation, hit.tokens)
        elif hit.tokens:
            scheduler.settle(request, allocation, hit.tokens)

    def _try_receiving(self, request: Request, tokens: int) -> bool:
        """Reserve for a transfer of the first `tokens` tokens, less the pages that are here."""
        scheduler, config = self._scheduler, self._config
        hit = scheduler.cache.match(request, host=False)
        pages = hit.matched[: tokens // config.page_size]
        keys = request.hashes.keys[: len(pages)] if request.hashes else []
        places = config.window_at(tokens)
        window = scheduler.cache.find_run("window", keys[places.start : places.stop], host=False)
        shared = pages + window
        received = config.pages_for(tokens) - len(pages)
        # Nothing can be taken back from a transfer, so streams need room to grow meanwhile.
        windows, streams = scheduler.window_pages, [] if config.prefill_only else scheduler.running
        spare = self._window_pages - windows.quota(request)
        if spare < windows.growth(streams, received // _PREFILL_SPEEDUP):
            return False
        if not self._fits(request, tokens, shared, [], received):
            return False
        sources = [*hit.window, hit.state] if hit.state else hit.window
        has_room = windows.count(sources, but=_entries(window)) + windows.growth(streams) <= spare
        wants = request.receive and hit.tokens > 0
        offers = wants and has_room and self._fits(request, tokens, shared, sources)
        sources = sources if offers else []
        for pool, entry in (*shared, *sources):
            pool.share([entry])
        allocation = self._admit(request, tokens, hit)
        allocation.pages = _entries(pages)
        allocation.pages += scheduler.pages.take(self._prompt_pages(request) - len(pages))
        missing = scheduler.cache.window_pages.take(len(places) - len(window))
        allocation.window.pages = _entries(window) + missing
        offer = None
        if offers:
            slot = hit.state.entry if hit.state else None
            offer = Extent(
                hit.tokens, tuple(_entries(hit.pages)), slot, tuple(_entries(hit.window))
            )
        extent = replace(scheduler.extent(allocation, tokens), window_pages=tuple(missing))
        scheduler.operations.append(Receive(request.id, extent, len(pages), offer))
        request.state = Receiving(allocation, tokens, sources)
        return True

    def _admit(self, request: Request, start: int, hit: Hit) -> Allocation:
        config = self._config
        allocation = self._scheduler.admit(request)
        # Where this prompt left an earlier one, others will too: a system prompt ends there.
        junction = len(hit.matched) * config.page_size
        last = (len(request.tokens) - 1) // config.page_size * config.page_size
        if config.prefix_caching and config.slots is not None:
            allocation.stops = sorted(stop for stop in {junction, last} if stop > start)
        allocation.window.first = config.window_at(start).start
        allocation.window.worth_caching = [config.window_at(at) for at in (last, junction, start)]
        return allocation


def _entries(places: list[Place]) -> list[int]:
    return [entry for _, entry in places]
