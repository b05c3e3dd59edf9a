"""The autoscaler's and the rolling restart's rules, with no Ray."""

import random
from dataclasses import replace

import pytest

from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from deploy.control.autoscale import GROW_AFTER, SHRINK_AFTER, RoleLoad, decide
from deploy.control.meter import Meter, load_of
from deploy.control.rollout import next_step

SETTINGS = Settings(model="m", max_prefill=8, max_decode=8, ttft_slo_ms=1000, itl_slo_ms=50)
QUEUE = RoleLoad(workers=1, requests=20, busy=1, queued_seconds=3)
FULL = RoleLoad(workers=1, requests=20, cache_usage=0.97, step_seconds=0.01)


@pytest.mark.parametrize(
    ("role", "load", "count"),
    [
        ("prefill", QUEUE, 2),
        ("prefill", replace(QUEUE, workers=3, queued_seconds=2), 4),
        ("prefill", replace(QUEUE, workers=6, queued_seconds=99), 8),
        ("prefill", replace(QUEUE, queued_seconds=0.4), 1),
        ("prefill", replace(QUEUE, requests=1), 1),  # One long prompt.
        ("decode", FULL, 2),
        ("decode", replace(FULL, starved=True), 1),
        ("decode", replace(FULL, cache_usage=0.1, step_seconds=0.06), 2),
        ("decode", replace(FULL, cache_usage=0.1, step_seconds=0.04), 1),
        ("decode", replace(FULL, requests=1, step_seconds=9), 1),  # The model is just slow.
    ],
)
def test_a_role_grows_only_where_another_worker_would_help(role, load, count):
    assert decide(role, load.workers, [load] * GROW_AFTER, SETTINGS) == count


def test_a_burst_adds_nothing():
    history = [RoleLoad(workers=1)] * 20 + [QUEUE] * (GROW_AFTER // 2)
    assert decide("prefill", 1, history, SETTINGS) == 1


def test_nothing_is_added_while_a_worker_is_starting():
    assert decide("prefill", 2, [QUEUE] * 60, SETTINGS) == 2


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_idle_role_shrinks_by_one_after_a_long_calm(role):
    idle = [RoleLoad(workers=3)] * SHRINK_AFTER
    assert decide(role, 3, idle[1:], SETTINGS) == 3
    assert decide(role, 3, idle, SETTINGS) == 2
    assert decide(role, 4, idle, SETTINGS) == 3  # The fourth never found a node.
    assert decide(role, 1, idle, SETTINGS) == 1


def test_busy_prefill_workers_stay_though_nothing_queues():
    assert decide("prefill", 2, [RoleLoad(workers=2, busy=1.2)] * SHRINK_AFTER, SETTINGS) == 2


def test_without_bounds_the_count_is_fixed():
    assert decide("prefill", 1, [QUEUE] * 60, Settings(model="m")) == 1
    assert decide("prefill", 5, [], Settings(model="m", prefill=2)) == 2


@pytest.mark.parametrize("start", [1, 8])
@pytest.mark.parametrize("streams", range(4, 130, 12))
def test_a_steady_noisy_load_settles_within_the_target_and_never_turns_back(streams, start):
    rng = random.Random(streams)
    counts, history = [start], []

    def step_seconds(streams):
        return 0.01 + 0.002 * streams / counts[-1]

    for _ in range(8 * SHRINK_AFTER):
        now = round(streams * rng.uniform(0.8, 1.2))
        history.append(RoleLoad(workers=counts[-1], requests=now, step_seconds=step_seconds(now)))
        count = decide("decode", counts[-1], history, SETTINGS)
        if count != counts[-1]:
            counts.append(count)
            history.clear()
    assert counts == sorted(counts, reverse=start == 8)
    assert step_seconds(streams) <= 0.05
    assert counts[-1] <= 2 + streams / 8


def test_queued_work_is_timed_by_the_speed_last_seen():
    meter = Meter()
    meter.read(0, pb.Status())
    meter.read(2, pb.Status(prompt_tokens=1000, busy_seconds=0.5, steps=10))
    assert (meter.rate("prompt_tokens"), meter.step_seconds) == (500, 0.05)
    for now in range(3, 20):
        meter.read(now, pb.Status(prompt_tokens=1000, busy_seconds=0.5, queued_tokens=6000))
    assert load_of([[meter]], starved=False).queued_seconds == 3


@pytest.mark.parametrize(
    ("wanted", "running", "serving", "orders", "spare", "step"),
    [
        (2, "ab", "ab", {}, False, (2, None)),
        (2, "ab", "ab", dict(a="soon", b="soon"), False, (2, "a")),
        (2, "ab", "b", dict(a="now", b="soon"), False, (2, None)),
        (2, "b", "b", dict(b="soon"), False, (2, None)),  # The first's replacement isn't up.
        (2, "bc", "bc", dict(b="soon"), False, (2, "b")),
        (2, "ab", "b", dict(a="soon"), False, (2, "a")),  # It can't be reached.
        (1, "a", "a", dict(a="soon"), True, (2, None)),
        (1, "ab", "ab", dict(a="soon"), True, (2, "a")),
        (1, "b", "b", dict(a="now"), True, (1, None)),
    ],
)
def test_workers_are_replaced_one_at_a_time(wanted, running, serving, orders, spare, step):
    assert next_step(wanted, set(running), set(serving), orders, spare) == step
