"""The order of an update, on a model of Serve in which workers start, serve and die by chance."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from deploy.control.snapshot import PoolMember
from deploy.control.update_plan import OldVersion, describe_cost, next_update_step
from deploy.control.update_state import Update
from deploy.control.updater import go_back

ONWARD = dict(launching="waiting", starting="serving")


class World:
    def __init__(self, rng, sizes, spares):
        self.rng, self.sizes, self.numbers = rng, sizes, itertools.count()
        self.update = Update(stage="replacing", version=1, leaving=0, spares=spares)
        self.members = {}
        self.requests = Counter({0: 3})
        for pool, size in sizes.items():
            for _ in range(size):
                self.add(pool, 0, "serving")

    def add(self, pool, version, state):
        name = f"{pool}-{next(self.numbers)}"
        self.members[name] = PoolMember(name, pool, pool, version, state)

    def change(self, name, **changes):
        self.members[name] = replace(self.members[name], **changes)

    def serving(self, role=None, version=None):
        return [
            each
            for each in self.members.values()
            if each.state == "serving"
            and role in (None, each.role)
            and version in (None, each.version)
        ]

    def pass_time(self):
        for each in list(self.members.values()):
            if each.state in (*ONWARD, "leaving") and self.rng.random() < 0.4:
                if each.state == "leaving":
                    del self.members[each.id]
                else:
                    self.change(each.id, state=ONWARD[each.state])
        for pool, size in self.sizes.items():
            count = sum(each.pool == pool for each in self.members.values())
            for _ in range(size + self.update.spares[pool] - count):
                self.add(pool, None, "launching")
        for version in (0, 1):
            if self.serving("decode", version):
                arriving = version in self.update.open
                self.requests[version] = arriving + self.rng.randint(0, self.requests[version])

    def step(self):
        """Returns whether the update is over."""
        update = self.update
        use = OldVersion(update.leaving in update.open, self.requests[update.leaving] > 0)
        step = next_update_step(update, list(self.members.values()), self.sizes, use)
        for name, version in step.assign.items():
            self.change(name, version=version, state="starting")
        if step.flip_to_decode:
            self.change(step.flip_to_decode, role="decode")
        if step.prove:
            assert self.serving("decode", update.version)
            update.proven += step.prove
            update.open = sorted({*update.open, update.version})
        for name in step.retire:
            was = self.members[name]
            self.change(name, state="leaving")
            if (was.role, was.state) == ("decode", "serving") and self.requests[was.version]:
                assert self.serving("decode", was.version), "its streams have nowhere to go"
        if step.close:
            update.open = [each for each in update.open if each != update.leaving]
        return step.finish


def worlds(count):
    for seed in range(count):
        rng = random.Random(seed)
        sizes = dict(prefill=rng.randint(0, 3), decode=rng.randint(1, 4))
        yield World(rng, sizes, {pool: rng.randint(0, size) for pool, size in sizes.items()})


def test_an_update_ends_on_proven_workers_and_takes_away_one_at_most():
    for world in worlds(300):
        total, spares = sum(world.sizes.values()), world.update.spares
        roomy = all(spares[pool] or not size for pool, size in world.sizes.items())
        for _ in range(1000):
            if world.step():
                break
            assert len(world.serving()) >= total - (not roomy)
            if total > 1 or roomy:
                assert any(world.serving("decode", version) for version in world.update.open)
            world.pass_time()
        assert Counter(each.pool for each in world.serving(version=1)) == Counter(world.sizes)
        assert {each.id for each in world.serving()} == set(world.update.proven)
        assert not world.requests[0]
        world.add("decode", None, "leaving")  # A spare that Serve now takes back.
        assert world.step()


@pytest.mark.parametrize("fault", ["death", "failure"])
def test_an_update_ends_whenever_a_worker_dies_or_it_must_go_back(fault):
    for world in worlds(300):
        moment = world.rng.randrange(25)
        for tick in itertools.count():
            assert tick < 1000
            if tick == moment and fault == "failure":
                go_back(world.update, "it failed")
            elif tick == moment and world.serving():
                del world.members[world.rng.choice(world.serving()).id]
            if world.step():
                break
            world.pass_time()
        leaving = world.update.leaving
        assert not [each for each in world.members.values() if each.version == leaving]
        assert not world.requests[leaving]
        assert world.serving("decode", world.update.version)


def test_an_update_ends_though_not_every_worker_has_a_node():
    world = World(random.Random(0), dict(prefill=1, decode=3), dict(prefill=0, decode=-1))
    del world.members["decode-1"]
    assert any(world.step() or world.pass_time() for _ in range(1000))
    assert Counter(each.role for each in world.serving(version=1)) == dict(prefill=1, decode=2)


@pytest.mark.parametrize(
    ("sizes", "spares", "words"),
    [
        (dict(prefill=1, decode=1), dict(prefill=1, decode=1), "There is room"),
        (dict(prefill=1, decode=4), dict(prefill=1), "decode runs on 3 of its 4"),
        (dict(prefill=1, decode=1), {}, "decode workers compute the prompts"),
        (dict(decode=1), {}, "new requests wait"),
    ],
)
def test_the_cost_is_named(sizes, spares, words):
    assert words in describe_cost(sizes, spares)
