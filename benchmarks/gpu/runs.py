"""Requests through the real scheduler and engine, with two steps in flight, as in a worker."""

import time

import torch

from baton.engine.engine import Engine
from baton.sampling.params import SamplingParams
from baton.scheduler.events import TransferDone
from tests.support.engine import Driver


def submit(engine: Engine, rows: int, tokens: int, outputs: int, receive: bool = False) -> Driver:
    """With `receive`, the prompts count as handed off, so that every step is a decode."""
    driver = Driver(engine)
    for index, prompt in enumerate(torch.randint(engine.model.vocab_size, (rows, tokens)).tolist()):
        driver.submit(str(index), prompt, outputs, SamplingParams(), receive=receive)
    if receive:
        driver.drain()
        assert len(driver.operations) == rows, "the pool doesn't hold all the requests at once"
        driver.scheduler.report(*(TransferDone(str(index), True) for index in range(rows)))
    return driver


def finish(driver: Driver) -> tuple[float, float]:
    """Returns the seconds that it took, and the CPU seconds of all this process's threads."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    driver.drain()
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    if faults := {one.fault for row in driver.samples.values() for one in row if one.fault}:
        raise RuntimeError(faults.pop().message)  # NaN would send every token to the same experts.
    return seconds
