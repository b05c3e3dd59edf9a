"""Seeded random traffic on tight pools, against a model of the device's and the host's memory."""

import itertools
import random
from collections import Counter, deque

import pytest

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import (
    Abort,
    Finish,
    LeaseEnded,
    OffloadDone,
    StepCompleted,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.kinds import Window
from baton.scheduler.plan import Load, Offload, Publish, Receive, fix_offset
from baton.scheduler.scheduler import Scheduler


def next_token(history):
    return hash(tuple(history)) % 3


def ending_at(end, pages):
    return dict(enumerate(pages, end - len(pages)))


class World:
    """Runs each row when its step completes, and reads its context back from the pages it names.

    A cell holds the salt and every token up to its own, as real keys and values depend on them.
    """

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        prefill_only = rng.random() < 0.2
        page_size = rng.choice([1, 2, 4])
        width = 1 if prefill_only else rng.choice([1, 1, 3])
        window = rng.choice([None, Window(rng.randint(1, 9), page_size)])
        least = 1 + window.most_pages(width) if window else 1
        self.config = SchedulerConfig(
            page_size=page_size,
            window=window,
            window_pages=least + rng.choice([0, 1, least, 24]) if window else 1,
            host_window_pages=rng.choice([2, 30]),
            pages=rng.randint(6, 24),
            slots=rng.choice([None, 2, 4, 9]),
            host_pages=rng.choice([0, 5, 40]),
            host_slots=rng.choice([1, 8]),
            token_budget=rng.choice([3, 3, 8, 64]),
            max_rows=rng.randint(1, 6),
            width=width,
            mixing=rng.random() < 0.7,
            prefill_only=prefill_only,
            prefix_caching=rng.random() < 0.8,
            local_prefill_tokens=rng.choice([0, 2]),
        )
        self.scheduler = Scheduler(self.config)
        self.memory, self.tables, self.last_samples = {}, {}, {}
        self.window_tables, self.next_offsets = {}, {}
        self.in_flight = deque()
        self.operations = []
        self.texts, self.salts, self.live = {}, {}, {}
        self.seen = Counter()

    def submit(self):
        rng, config = self.rng, self.config
        longest = rng.randint(3, (config.pages - 1) * config.page_size + 2 - config.width)
        earlier = rng.choice([[], *list(self.texts.values())[-4:]])
        length = rng.randint(1 + config.prefill_only, longest - 1)
        prompt = earlier[: rng.choice([length, rng.randint(0, length)])]
        prompt += [rng.randrange(3) for _ in range(length - len(prompt))]
        salt = rng.choice([b"", b"", b"", b"other"])
        leader = None
        for _ in range(1 if config.prefill_only else rng.choice([1, 1, 1, 3])):
            request_id = str(len(self.texts))
            self.texts[request_id] = list(prompt)
            self.salts[request_id] = salt
            self.live[request_id] = longest
            options = dict(salt=salt, cold=rng.random() < 0.1)
            if config.prefill_only:
                pages = rng.choice([0, rng.randint(0, (length - 1) // config.page_size)])
                self.scheduler.submit(
                    request_id, prompt, offered=pages * config.page_size, **options
                )
            else:
                options |= dict(receive=rng.random() < 0.4, fork_of=leader)
                options |= dict(group=rng.choice([None, "a", "a"]), resumed=rng.random() < 0.1)
                self.scheduler.submit(request_id, prompt, longest, **options)
            leader = leader or request_id

    def abort(self):
        if self.live:
            request_id = self.rng.choice(list(self.live))
            del self.live[request_id]
            self.scheduler.report(Abort(request_id, tainted=self.rng.random() < 0.2))

    def plan(self):
        if len(self.in_flight) < 3:
            width = self.rng.choice([1, self.config.width])
            plan = self.scheduler.plan(width)
            assert (
                len({row.req_index for row in plan.rows}) == len(plan.rows) <= self.config.max_rows
            )
            assert sum(row.length for row in plan.rows) <= self.config.token_budget
            assert all(row.request_id in self.live for row in plan.rows)
            steps = [earlier.step for earlier in self.in_flight]
            self.operations += [(operation, steps) for operation in plan.operations]
            if plan.has_step:
                self.in_flight.append(plan)
            for operation in plan.operations:
                self.begin(operation)

    def complete(self):
        if self.in_flight:
            plan = self.in_flight.popleft()
            self.copy(plan.before)
            for row in plan.rows:
                self.run(row)
            self.copy(plan.after)
            self.seen.update(restores=len(plan.before), checkpoints=len(plan.after))
            self.scheduler.report(StepCompleted(plan.step))

    def run(self, row):
        request_id = row.request_id
        if row.tentative:
            offset = self.next_offsets[request_id]
            self.seen.update(rejections=offset < row.offset, overruns=offset > row.offset)
            if (row := fix_offset(row, offset)) is None:
                assert request_id not in self.live
                return
        kept = self.tables.get(row.req_index, [])[: row.held_pages - len(row.new_pages)]
        pages = self.tables[row.req_index] = [*kept, *row.new_pages]
        assert len(pages) >= self.config.pages_for(row.offset + row.length)
        history = self.read(request_id, pages, row.slot, row.offset)
        window = self.window_tables.setdefault(row.req_index, {})
        window.update(ending_at(row.window_end, row.new_window_pages))
        self.check_window(request_id, window, history)
        history += row.tokens or [self.last_samples[row.req_index]]
        new = []
        if row.produces:
            if request_id in self.live:
                assert history == self.texts[request_id]
            for _ in range(self.rng.randint(1, row.produces)):
                new.append(next_token(history + new))
            self.last_samples[row.req_index] = new[-1]
        history += new[:-1]
        self.next_offsets[request_id] = len(history)
        rejected = [-1] * (row.offset + row.length - len(history))
        self.write(request_id, pages, None, history + rejected, row.offset)
        self.write(request_id, pages, row.slot, history, row.offset)
        self.write_window(request_id, window, history + rejected, row.offset)
        if new and request_id in self.live:
            text = self.texts[request_id]
            new = new[: self.live[request_id] - len(text)]
            text += new
            self.scheduler.report(TokensProduced(request_id, tuple(new)))
            if len(text) == self.live[request_id] or self.rng.random() < 0.03:
                self.end(request_id)
                self.scheduler.report(Finish(request_id))

    def end(self, request_id):
        if self.live.pop(request_id, None):
            self.seen.update(done=1, hits=self.scheduler.cached_tokens(request_id) > 0)

    def begin(self, operation):
        """A transfer isn't ordered with the steps, so its target holds rubbish from the start."""
        if isinstance(operation, Receive):
            self.fill(operation, [-1] * operation.extent.tokens)
        elif isinstance(operation, Load):
            for copy in operation.copies:
                self.memory[copy.kind, False, copy.target] = {}
        elif isinstance(operation, Publish):
            self.check_extent(operation.request_id, operation.extent, operation.partial)

    def transfer(self):
        if not self.operations:
            return
        operation, steps = entry = self.rng.choice(self.operations)
        if isinstance(operation, Offload) and self.in_flight and self.in_flight[0].step in steps:
            return
        self.operations.remove(entry)
        request_id = operation.request_id
        success = self.rng.random() < 0.85
        self.seen[type(operation).__name__] += 1
        match operation:
            case Publish(extent=extent, partial=False):
                self.check_extent(request_id, extent)
                self.end(request_id)
                self.scheduler.report(LeaseEnded(request_id))
            case Receive(extent=extent, offer=offer):
                if offer:
                    self.seen["offers"] += 1
                    self.check_extent(request_id, offer)
                if success:
                    self.fill(operation, self.texts[request_id][: extent.tokens])
                self.scheduler.report(TransferDone(request_id, success))
            case Load(copies=copies) | Offload(copies=copies):
                self.copy(copies if success else [])
                done = TransferDone if isinstance(operation, Load) else OffloadDone
                self.scheduler.report(done(request_id, success))

    def fill(self, receive, tokens):
        start = receive.first_page * self.config.page_size
        self.write(receive.request_id, receive.extent.pages, receive.extent.slot, tokens, start)
        window = ending_at(len(receive.extent.pages), receive.extent.window_pages)
        if window:
            self.write_window(
                receive.request_id, window, tokens, min(window) * self.config.page_size
            )

    def check_extent(self, request_id, extent, partial=False):
        found = self.read(request_id, extent.pages, extent.slot, extent.tokens)
        assert found == self.texts[request_id][: extent.tokens]
        if not partial:
            assert len(extent.window_pages) == len(self.config.window_at(extent.tokens))
            self.check_window(request_id, ending_at(len(extent.pages), extent.window_pages), found)

    def check_window(self, request_id, window, history):
        """Kernels read whole pages, so all of the window's first one has to be right."""
        first = self.config.window_at(len(history)).start * self.config.page_size
        if self.config.window:
            assert first <= max(0, len(history) - self.config.window.tokens + 1)
            for position in range(first, len(history)):
                page, place = self.cell(window, position, "window")
                assert page[place] == (self.salts[request_id], *history[: position + 1])
            self.seen["slid"] += first > 0

    def write_window(self, request_id, window, tokens, start):
        for position in range(start, len(tokens)) if self.config.window else ():
            page, place = self.cell(window, position, "window")
            page[place] = (self.salts[request_id], *tokens[: position + 1])

    def copy(self, copies):
        for copy in copies:
            source = copy.kind, copy.from_host, copy.source
            if copy.to_host and copy.kind != "state" and self.config.width > 1:
                self.memory.setdefault(source, {})  # It may be for drafts that were rejected.
            self.memory[copy.kind, copy.to_host, copy.target] = dict(self.memory[source])

    def cell(self, pages, position, kind="kv"):
        page, place = divmod(position, self.config.page_size)
        return self.memory.setdefault((kind, False, pages[page]), {}), place

    def read(self, request_id, pages, slot, count):
        history = (self.salts[request_id],)
        for position in range(count):
            page, place = self.cell(pages, position)
            assert page[place][:-1] == history
            history = page[place]
        assert slot is None or count == 0 or self.memory["state", False, slot][0] == history
        return list(history[1:])

    def write(self, request_id, pages, slot, tokens, start):
        salt = self.salts[request_id]
        for position in range(start, len(tokens)):
            page, place = self.cell(pages, position)
            page[place] = (salt, *tokens[: position + 1])
        self.memory["state", False, slot] = {0: (salt, *tokens)}

    def pools(self):
        cache = self.scheduler._state.cache
        return *cache.device.values(), *cache.host.values()

    def check_conservation(self):
        for pool in self.pools():
            assert sorted([*pool.free, *pool.holders, *pool.idle]) == [*range(1, pool.capacity + 1)]
            assert set(pool.idle) <= set(pool.ids.values()) <= {*pool.idle, *pool.holders}
        scheduler = self.scheduler._state
        allocations = [
            r.state.allocation
            for r in scheduler.requests.values()
            if hasattr(r.state, "allocation")
        ]
        assert Counter(page for allocation in allocations for page in allocation.pages) <= Counter(
            scheduler.pages.holders
        )
        assert all(
            scheduler.slots.holders[allocation.slot] == 1
            for allocation in allocations
            if allocation.slot
        )
        assert len(scheduler.running) <= self.config.max_rows


def simulate(seed):
    world = World(seed)
    work = [world.plan, world.complete, world.transfer]
    for action in world.rng.choices([*work, world.submit, world.abort], [12, 10, 5, 1, 0.3], k=400):
        action()
        world.check_conservation()
    for action in work * 5000:
        if not (
            world.live or world.in_flight or world.operations or world.scheduler._state.requests
        ):
            break
        action()
    assert not world.live, "some requests are stuck"
    assert not world.scheduler._state.requests
    world.check_conservation()
    assert not any(pool.holders for pool in world.pools())
    gauges = world.scheduler.gauges()
    seen = world.seen + Counter(preemptions=gauges.preemptions, retractions=gauges.retractions)
    return Counter({(name, bool(world.config.window)): count for name, count in seen.items()})


@pytest.mark.parametrize("first_seed", range(0, 400, 200))
def test_every_request_sees_its_own_tokens_and_ends(first_seed):
    seen = sum(map(simulate, range(first_seed, first_seed + 200)), Counter())
    exercised = "done hits restores checkpoints offers preemptions retractions Load Offload Publish"
    exercised += " rejections overruns"
    cases = [*itertools.product(exercised.split(), [False, True]), ("slid", True)]
    assert {case: seen[case] for case in cases if seen[case] < 10} == {}
