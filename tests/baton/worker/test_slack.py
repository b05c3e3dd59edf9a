"""Streams leave their cores to a prompt, within their target."""

import asyncio
import tempfile
from contextlib import closing
from itertools import pairwise

import pytest

from baton.engine.cores import Cores
from baton.worker.loop import StepLoop
from baton.worker.slack import Slack
from tests.support.engine import Driver, make_engine
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt


def gaps(step_seconds, waking_seconds=0.0, prompts_wait=True):
    """Between the ends of steps that take these times, with a target of 100 ms."""
    slack, now, ends = Slack(0.1, lambda: prompts_wait), 0.0, []
    for seconds in step_seconds:
        began = now
        while pause := slack.pause(now, in_flight=False):
            now += pause
        now += seconds + waking_seconds * (now > began)
        slack.step_completed(now, seconds)
        ends.append(now)
    return [round(1000 * (end - start)) for start, end in pairwise(ends)]


def test_steps_are_spaced_to_three_quarters_of_the_target_only_while_prompts_wait():
    assert gaps([0.01] * 4) == [75] * 3
    assert gaps([0.01] * 4, prompts_wait=False) == [10] * 3
    assert gaps([0.08] * 4) == [80] * 3


def test_slow_steps_and_slow_wakings_shorten_later_pauses():
    assert max(gaps([0.01, 0.04] * 10)[1:]) < 80
    assert gaps([0.01] * 4, waking_seconds=0.02) == [95, 75, 75]


def test_an_idle_spell_is_not_a_slow_waking():
    slack = Slack(0.1, iter([True, False, True]).__next__)
    slack.step_completed(0, 0.01)
    assert slack.pause(0, in_flight=False)
    assert not slack.pause(5, in_flight=False)
    slack.step_completed(5.01, 0.01)
    assert slack.pause(5.07, in_flight=False) == pytest.approx(0.005)


def test_a_stream_waits_for_a_prompt_but_a_new_request_does_not(tmp_path, monkeypatch):
    folder = tiny("llama")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    prompts = {"old": random_prompt(9), "new": random_prompt(7, seed=1)}
    chunked, forked = random_prompt(70, seed=2), random_prompt(20, seed=3)

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def serve(driver, prefill):
        running = asyncio.create_task(driver.loop.run(lambda: driver))
        prefill.set_busy(True, prefill=True)
        for name, prompt in prompts.items():
            driver.submit(name, prompt, 20)
            await until(lambda name=name: driver.samples[name])
        await asyncio.sleep(0.2)
        assert [len(driver.samples[name]) for name in prompts] == [2, 1]
        driver.submit("chunked", chunked, 20)
        await until(lambda: driver.samples["chunked"])
        driver.submit("leader", forked, 20)
        driver.submit("fork", forked, 20, fork_of="leader")
        await until(lambda: driver.samples["leader"] and driver.samples["fork"])
        prefill.set_busy(False)
        await until(lambda: len(driver.samples["fork"]) == 20)
        running.cancel()

    engine = make_engine(folder, threads=1, cores=2, max_num_batched_tokens=32)
    with closing(engine), closing(Cores(1, 2)) as other:
        driver = Driver(engine)
        driver.loop = StepLoop(engine, itl_slo_seconds=3600)
        driver.scheduler = driver.loop.scheduler
        asyncio.run(asyncio.wait_for(serve(driver, other), 120))
    for name, prompt in (prompts | {"chunked": chunked, "fork": forked}).items():
        assert_exact(folder, prompt, *driver.result(name))
