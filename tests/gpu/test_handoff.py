"""NIXL on device memory, between two processes that share the GPU, as two workers do."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from baton.scheduler.events import TransferDone
from kv_transfer import transport
from kv_transfer.agent import Agent
from tests.baton.kernels.cuda.engines import FAMILIES, assert_same, gpu_engine, serve
from tests.gpu.tuning import set_tuning
from tests.support.engine import Driver
from tests.support.oracle import random_prompt

PROMPT_TOKENS, OUTPUT_TOKENS = 41, 8
# One chunk ends where prefill does, so that an engine alone computes in the same steps as two.
SIZES = dict(max_num_batched_tokens=PROMPT_TOKENS - 1)

_agents = []


def prefill(family):
    """In the other process, which holds the cache until it ends."""
    with gpu_engine(family, **SIZES) as engine:
        _agents.append(Agent(f"prefill-{family}", engine.pools))
        _agents[-1].board.post("lease")
        return _agents[-1].metadata, publish(engine)


def publish(engine):
    driver = Driver(engine)
    driver.scheduler.set_prefill_only(True)
    driver.submit("0", random_prompt(PROMPT_TOKENS), count=None)
    run = engine.runner.run

    def late_run(*args):
        """If a page were published before its step had completed, the read would find it empty."""
        torch.cuda._sleep(500_000_000)
        return run(*args)

    engine.runner.run = late_run
    driver.drain()
    return driver.operations[-1].extent


@pytest.fixture(scope="module")
def prefill_process(gpu, pytestconfig):
    spawn = multiprocessing.get_context("spawn")
    tune = pytestconfig.getoption("tune")
    with ProcessPoolExecutor(1, spawn, set_tuning, (tune,)) as process:
        yield process


@pytest.mark.parametrize("family", FAMILIES)
def test_split_serving_equals_unsplit(device, prefill_process, family):
    with gpu_engine(family, **SIZES) as engine:
        expected = serve(engine, [(PROMPT_TOKENS, OUTPUT_TOKENS)])
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        torch.cuda.synchronize()
        agent = Agent(f"decode-{family}", engine.pools)
        driver = Driver(engine)
        driver.submit("0", random_prompt(PROMPT_TOKENS), OUTPUT_TOKENS, receive=True)
        driver.drain()
        (reserved,) = driver.operations

        metadata, extent = prefill_process.submit(prefill, family).result()
        agent.connect("prefill", [metadata])
        tcp_bytes = transport.tcp_bytes_received()
        moved = agent.read("prefill", extent, reserved.extent)
        carrier = transport.name_transport(tcp_bytes, moved, same_host=True)
        assert agent.sees_lease("prefill", "lease")  # Host memory, through the same agents.
        assert not agent.sees_lease("prefill", "another")
        driver.scheduler.report(TransferDone("0", success=True))
        driver.drain()
        agent.disconnect("prefill")

    layout = engine.model.layout
    assert moved == layout.total_bytes(dict(kv=3, window=2, state=1))
    assert carrier == "local"
    assert_same([driver.result("0")], expected)
