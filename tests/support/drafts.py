"""Drafts whose fate a test decides."""

import threading
from collections import defaultdict
from dataclasses import replace
from unittest import mock

from baton.spec_decode.ngram import Drafter
from tests.support.engine import GREEDY, Driver

SPOILED = {"all accepted": lambda _: False, "all rejected": lambda _: True}
SPOILED["partly accepted"] = lambda position: position % 7 in (0, 3, 4)


class Scripted(Drafter):
    """Knows the output, spoils some of it, and is always sure of itself."""

    def __init__(self, output, spoiled=SPOILED["partly accepted"]):
        self._script = [token ^ spoiled(place) for place, token in enumerate(output)]

    def look_up(self, count):
        return self._script[:count]

    def expect(self, count):
        return 100 * count

    def learn(self, drafts, tokens):
        del self._script[: len(tokens)]


def run_scripted(engine, prompts, outputs, sampling=lambda _: GREEDY, start=None, **script):
    """`start` may take the driver through its first steps."""
    driver = Driver(engine)
    drafters = defaultdict(list)
    for index, (prompt, (tokens, _)) in enumerate(zip(prompts, outputs, strict=True)):
        driver.submit(str(index), prompt, len(tokens), sampling(prompt))
        drafters[tuple(prompt)].append(Scripted(tokens, **script))

    def request_state(params, prompt, usual=engine.request_state):
        state, scripted = usual(params, prompt), drafters[tuple(prompt)]
        return replace(state, drafter=scripted.pop(0)) if scripted else state

    with mock.patch.object(engine, "request_state", request_state):
        if start:
            start(driver)
        driver.drain()
    return driver, [driver.result(str(index)) for index in range(len(prompts))]


def two_steps_without_the_loop(driver):
    """Launch two steps while the step thread is held, and let both end before either is delivered.

    Returns how many drafts each has verified and accepted.
    """
    loop, futures, released = driver.loop, [], threading.Event()

    def launch(plan, requests, usual=loop.engine.launch):
        futures.append(usual(plan, requests))
        return futures[-1]

    async def steps():
        loop.engine._rank.lanes["step"].submit(released.wait)
        try:
            with mock.patch.object(loop.engine, "launch", launch):
                loop.launch_steps(driver)
            assert [future.done() for future in futures] == [False, False]
        finally:
            released.set()
        outputs = [future.result(timeout=300) for future in futures]  # This blocks the event loop.
        while loop.in_flight:
            await loop.in_flight[0].output
            loop.complete_step(driver)
        return [(output.drafted, output.accepted) for output in outputs]

    return driver._events.run_until_complete(steps())
