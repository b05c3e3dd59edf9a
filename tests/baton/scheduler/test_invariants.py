"""Seeded random traffic on tight pools, against a model of the device's memory."""

import random
from collections import deque

import pytest

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import (
    Abort,
    Finish,
    LeaseEnded,
    StepLanded,
    TokensProduced,
    TransferDone,
)
from baton.scheduler.plan import Publish
from baton.scheduler.request import Waiting
from baton.scheduler.scheduler import Scheduler


def next_token(history):
    return hash(tuple(history)) % 1000


class World:
    """Runs each row when its step lands, and reads its context back from the pages it names."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.config = SchedulerConfig(
            page_size=rng.choice([1, 2, 4]),
            pages=rng.randint(6, 24),
            slots=rng.choice([None, 2, 4, 9]),
            token_budget=rng.choice([1, 3, 8, 64]),
            max_rows=rng.randint(1, 6),
            mixing=rng.random() < 0.7,
            prefill_only=rng.random() < 0.2,
        )
        self.scheduler = Scheduler(self.config)
        self.cells, self.states, self.tables, self.last_samples = {}, {}, {}, {}
        self.in_flight, self.operations = deque(), []
        self.prompts, self.live, self.done = {}, {}, 0

    def submit(self):
        rng, config = self.rng, self.config
        longest = rng.randint(3, (config.pages - 1) * config.page_size + 1)
        prompt = [
            rng.randrange(1000) for _ in range(rng.randint(1 + config.prefill_only, longest - 1))
        ]
        request_id = str(len(self.prompts))
        self.prompts[request_id] = prompt
        self.live[request_id] = (list(prompt), longest)
        if config.prefill_only:
            self.scheduler.submit(request_id, prompt)
        else:
            self.scheduler.submit(request_id, prompt, longest, receive=rng.random() < 0.5)

    def abort(self):
        if self.live:
            request_id = self.rng.choice(list(self.live))
            del self.live[request_id]
            self.scheduler.report(Abort(request_id))

    def plan(self):
        if len(self.in_flight) < 3:
            plan = self.scheduler.plan()
            assert len({row.seat for row in plan.rows}) == len(plan.rows) <= self.config.max_rows
            assert sum(row.length for row in plan.rows) <= self.config.token_budget
            assert all(row.request_id in self.live for row in plan.rows)
            self.operations += plan.operations
            if plan.rows:
                self.in_flight.append(plan)

    def land(self):
        if self.in_flight:
            plan = self.in_flight.popleft()
            for row in plan.rows:
                self.run(row)
            self.scheduler.report(StepLanded(plan.step))

    def run(self, row):
        kept = self.tables.get(row.seat, [])[: row.held_pages - len(row.new_pages)]
        pages = self.tables[row.seat] = [*kept, *row.new_pages]
        assert len(pages) >= self.config.pages_for(row.offset + row.length)
        history = self.read(pages, row.slot, row.offset)
        history += row.tokens or [self.last_samples[row.seat]]
        self.write(pages, row.slot, history)
        if not row.samples:
            return
        token = self.last_samples[row.seat] = next_token(history)
        if row.request_id in self.live:
            tokens, longest = self.live[row.request_id]
            assert history == tokens
            tokens.append(token)
            self.scheduler.report(TokensProduced(row.request_id, (token,)))
            if len(tokens) == longest or self.rng.random() < 0.03:
                self.scheduler.report(Finish(row.request_id))
                del self.live[row.request_id]
                self.done += 1

    def transfer(self):
        if not self.operations:
            return
        operation = self.operations.pop(self.rng.randrange(len(self.operations)))
        request_id, extent = operation.request_id, operation.extent
        expected = self.prompts[request_id][:-1]
        if isinstance(operation, Publish):
            assert self.read(extent.pages, extent.slot, extent.tokens) == expected
            self.scheduler.report(LeaseEnded(request_id))
            self.done += self.live.pop(request_id, None) is not None
        else:
            # A transfer isn't ordered with the steps, so none in flight may use its room.
            rows = [row for plan in self.in_flight for row in plan.rows]
            assert extent.slot is None or extent.slot not in [row.slot for row in rows]
            success = self.rng.random() < 0.8
            self.write(extent.pages, extent.slot, expected if success else [-1] * extent.tokens)
            self.scheduler.report(TransferDone(request_id, success))

    def places(self, pages, count):
        size = self.config.page_size
        return [(pages[position // size], position % size) for position in range(count)]

    def read(self, pages, slot, count):
        tokens = [self.cells[place] for place in self.places(pages, count)]
        assert slot is None or count == 0 or self.states[slot] == tokens
        return tokens

    def write(self, pages, slot, tokens):
        self.cells.update(zip(self.places(pages, len(tokens)), tokens, strict=True))
        self.states[slot] = list(tokens)

    def check_conservation(self):
        ledger = self.scheduler._ledger
        states = [request.state for request in ledger.requests.values()]
        rooms = [state.room for state in states if not isinstance(state, Waiting)]
        pages = [page for room in rooms for page in room.pages] + ledger.pages.free
        assert sorted(pages) == list(range(1, self.config.pages))
        slots = [room.slot for room in rooms if room.slot is not None] + ledger.slots.free
        assert sorted(slots) == list(range(1, self.config.slots or 1))
        assert len(ledger.running) <= self.config.max_rows


def simulate(seed):
    world = World(seed)
    work = [world.plan, world.land, world.transfer]
    for action in world.rng.choices([*work, world.submit, world.abort], [12, 10, 3, 2, 0.4], k=400):
        action()
        world.check_conservation()
    for action in work * 5000:
        if not (world.live or world.in_flight or world.operations):
            break
        action()
        world.check_conservation()
    world.plan()
    while world.operations:
        world.transfer()
    assert not world.live, "some requests are stuck"
    assert not world.scheduler._ledger.requests
    return world


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_every_request_sees_its_own_tokens_and_ends(first_seed):
    worlds = [simulate(seed) for seed in range(first_seed, first_seed + 100)]
    assert sum(world.done for world in worlds) > 1000
    assert sum(world.scheduler.gauges().preemptions for world in worlds) > 50
