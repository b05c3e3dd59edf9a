"""When a worker flips and which one, with no Ray."""

from dataclasses import replace

import pytest

from baton.settings import Settings
from benchmarks.flips import LONG_OUTPUTS, LONG_PROMPTS, WORKERS, Simulation
from deploy.control.autoscale import RoleLoad, decide
from deploy.control.flips import FLIP_AFTER, role_to_grow, worker_to_flip
from deploy.control.rollout import of_short_roles
from deploy.control.snapshot import PoolMember

QUEUE = RoleLoad(workers=2, requests=20, busy=2, queued_seconds=9)
IDLE = RoleLoad(workers=2)
TWO_EACH = dict(prefill=2, decode=2)


@pytest.mark.parametrize(
    ("decode", "samples", "flags", "role"),
    [
        (IDLE, FLIP_AFTER, {}, "prefill"),
        (IDLE, FLIP_AFTER - 1, {}, None),
        (replace(IDLE, requests=9, cache_usage=0.8), FLIP_AFTER, {}, None),  # One would be full.
        (replace(IDLE, workers=1), FLIP_AFTER, {}, None),
        (IDLE, FLIP_AFTER, dict(min_decode=2), None),
        (IDLE, FLIP_AFTER, dict(max_prefill=2), None),
    ],
)
def test_a_role_that_misses_its_target_takes_only_what_the_other_can_spare(
    decode, samples, flags, role
):
    counts = dict(prefill=2, decode=decode.workers)
    histories = dict(prefill=[QUEUE] * samples, decode=[decode] * samples)
    assert role_to_grow(counts, histories, Settings(model="m", **flags)) == role


def test_the_autoscaler_leaves_a_flip_alone():
    settings = Settings(model="m", **TWO_EACH)
    assert (decide("decode", 3, [], settings, 1), decide("prefill", 1, [], settings, -1)) == (3, 1)


def members(*words):
    """Each has its pool's and its role's initial, and a ? while it starts."""
    names = dict(p="prefill", d="decode")
    return [
        PoolMember(
            f"{n}", names[word[0]], names[word[1]], 0, "starting" if "?" in word else "serving"
        )
        for n, word in enumerate(words)
    ]


@pytest.mark.parametrize(
    ("workers", "decode", "first", "flipped"),
    [
        (["pp", "pp", "dd", "dd"], 2, "", None),
        (["pp", "pp", "dd", "dd"], 3, "1", "1"),
        (["pp", "pd", "dd", "dd"], 2, "", "1"),  # It returns to its pool's role.
        (["pp", "pp?", "dd", "dd"], 3, "", None),  # It is the only one in service.
        (["pp", "pp", "pp", "dd"], 2, "", None),  # Serve is still scaling.
    ],
)
def test_the_choice_of_a_worker(workers, decode, first, flipped):
    wanted = dict(prefill=4 - decode, decode=decode)
    chosen = worker_to_flip(members(*workers), TWO_EACH, wanted, first, {})
    assert (chosen and chosen.id) == flipped


def test_a_restart_takes_one_worker_of_a_role_though_two_pools_have_them():
    assert of_short_roles(members("pp", "pp", "pd", "dd"), TWO_EACH, {}) == set()
    assert of_short_roles(members("pp", "pp", "pd", "dd?"), TWO_EACH, {}) == {"2", "3"}


def test_flipping_beats_every_fixed_split_on_a_load_that_swings():
    phases = [replace(phase, seconds=150) for phase in (LONG_PROMPTS, LONG_OUTPUTS)]
    fixed = [Simulation(prefill, flipping=False).run(phases) for prefill in range(2, WORKERS - 1)]
    assert Simulation(WORKERS // 2, flipping=True).run(phases) > max(fixed)


@pytest.mark.parametrize(
    "phase", [LONG_PROMPTS, LONG_OUTPUTS, replace(LONG_PROMPTS, output_tokens=900)]
)
def test_a_steady_load_flips_workers_one_way_only(phase):
    simulation = Simulation(WORKERS // 2, flipping=True)
    simulation.run([phase])
    prefills = sum(worker.role == "prefill" for worker in simulation.workers)
    assert simulation.flips == abs(prefills - WORKERS // 2)
