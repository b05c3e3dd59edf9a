"""Drafts whose fate a test decides."""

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


def run_scripted(engine, prompts, outputs, sampling=lambda _: GREEDY, **script):
    driver = Driver(engine)
    drafters = defaultdict(list)
    for index, (prompt, (tokens, _)) in enumerate(zip(prompts, outputs, strict=True)):
        driver.submit(str(index), prompt, len(tokens), sampling(prompt))
        drafters[tuple(prompt)].append(Scripted(tokens, **script))

    def request_state(params, prompt, usual=engine.request_state):
        return replace(usual(params, prompt), drafter=drafters[tuple(prompt)].pop(0))

    with mock.patch.object(engine, "request_state", request_state):
        driver.drain()
    return driver, [driver.result(str(index)) for index in range(len(prompts))]
