"""Steps with prompt rows replay graphs between their attention calls."""

from types import SimpleNamespace

import pytest
import torch

from baton.engine import buckets
from baton.engine.graphs import CudaGraphs
from baton.engine.piecewise import PiecewiseGraphs
from baton.engine.rank import Rank
from baton.parallel import Group, Mesh
from baton.sampling.params import SamplingParams
from tests.baton.kernels.cuda.engines import (
    FAMILIES,
    MORE_FAMILIES,
    SPARSE_FAMILIES,
    assert_same,
    checkpoint,
    gpu_engine,
    serve,
)
from tests.baton.kernels.cuda.pieces import replays, spoil
from tests.baton.kernels.cuda.simulator.graphs import launch
from tests.baton.kernels.cuda.test_families import flashinfer_in_fp32  # noqa: F401
from tests.support.engine import Driver
from tests.support.mtp import with_mtp
from tests.support.oracle import assert_exact, random_prompt

SIZES = dict(block_size=2, max_model_len=16, max_num_seqs=2, max_num_batched_tokens=5)
# The second prompt's second chunk is beside a decode row. The third waits for a seat.
REQUESTS = [(1, 2), (7, 1), (2, 2)]
STEPS = [(5, 0, 5), (4, 1, 5), (2, 0, 3)]
"""Tokens, decode rows and bucket."""


@pytest.fixture
def steps(monkeypatch):
    """Those that were piecewise, with buckets small enough for the interpreter."""
    monkeypatch.setattr(buckets, "PIECEWISE_TOKENS", (3, 5))
    seen, forward = [], PiecewiseGraphs.forward

    def spy(self, context, bucket):
        seen.append((len(context.batch.tokens), context.batch.decodes, bucket))
        return forward(self, context, bucket)

    monkeypatch.setattr(PiecewiseGraphs, "forward", spy)
    return seen


@pytest.mark.parametrize("family", FAMILIES | MORE_FAMILIES | SPARSE_FAMILIES)
@pytest.mark.sampled("deepseek_v2|qwen3_5$|glm_moe_dsa")
@pytest.mark.usefixtures("flashinfer_in_fp32")
def test_piecewise_steps_are_exact(steps, family):
    with gpu_engine(family, warm=False, dtype="float32", **SIZES) as engine:
        spoil(engine)
        results = serve(engine, REQUESTS)
    assert steps == STEPS
    for index, ((length, _), result) in enumerate(zip(REQUESTS, results, strict=True)):
        assert_exact(checkpoint(family), random_prompt(length, index), *result)


def test_replays_take_the_place_of_the_model(device, steps, monkeypatch):
    with gpu_engine("llama", **SIZES) as engine:
        keys = replays(engine, REQUESTS, monkeypatch)
    assert keys == [(bucket, piece) for *_, bucket in STEPS for piece in range(3)]


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoehybrid"])
@pytest.mark.sampled("granite")
def test_padding_writes_to_no_pool(device, steps, family):
    """Not even to scratch: the same entries are written as by eager steps."""
    written = []
    with gpu_engine(family, warm=False, **SIZES) as engine:
        for pieces in (engine.runner.pieces, None):
            spoil(engine)
            engine.runner.pieces = pieces
            serve(engine, [(2, 1)])
            written.append([pool.isfinite() for pool in engine.pools.tensors.values()])
    assert steps == [(2, 0, 3)]
    assert any(mask.any() for mask in written[0])
    assert all(map(torch.equal, *written))


@pytest.mark.usefixtures("flashinfer_in_fp32")
def test_the_mtp_layer_follows_a_piecewise_step(steps):
    folder = with_mtp("deepseek_v3", damping=0.015, num_hidden_layers=1)
    options = dict(SIZES, dtype="float32", speculative="mtp", max_num_batched_tokens=3)
    hidden = []
    with gpu_engine(None, False, folder, **options | dict(max_num_seqs=1)) as engine:
        for pieces in (engine.runner.pieces, None):
            engine.runner.pieces = pieces
            serve(engine, [(2, 1)])
            hidden.append(engine.runner._draft_hidden[1].clone())
    assert steps == [(2, 0, 3)]
    assert hidden[0].any()
    torch.testing.assert_close(*hidden, atol=1e-4, rtol=1e-4)


def test_the_graphs_exist_when_eager_steps_size_the_pools(device, steps, monkeypatch):
    captured, at_sizing = [], []
    capturing = CudaGraphs.capturing
    monkeypatch.setattr(
        CudaGraphs, "capturing", lambda self, key: captured.append(key) or capturing(self, key)
    )
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: at_sizing.extend(captured) or 0)
    with gpu_engine("qwen3", warm=False, **SIZES):
        assert at_sizing == captured == [(5, 0), (5, 1), (3, 0), (3, 1)]
    assert not steps


@pytest.mark.parametrize(
    "changes", [dict(enforce_eager=True), dict(kernels="reference"), dict(gpu=None)], ids=str
)
def test_an_engine_without_decode_graphs_has_no_pieces(device, steps, changes):
    with gpu_engine("qwen3", warm=False, **SIZES | changes) as engine:
        assert engine.runner.pieces is None


def test_a_step_above_the_largest_bucket_is_eager(device, steps):
    with gpu_engine("qwen3", warm=False, **SIZES | dict(max_num_batched_tokens=4)) as engine:
        serve(engine, [(6, 1)])
    assert steps == [(2, 0, 3)]


def test_a_step_that_scores_a_prompt_is_eager(device, steps):
    """`baton verify` takes its scores as the reference for graphs."""
    with gpu_engine("qwen3", warm=False, **SIZES) as engine:
        driver, scores = Driver(engine), []
        driver.deliver_scores = scores.append
        driver.submit("a", random_prompt(3), 1, SamplingParams(prompt_logprobs=0, prompt_length=3))
        driver.drain()
    assert [len(each.samples) for each in scores] == [2]
    assert not steps


class Twin:
    """In place of NCCL: one other rank, whose tensors are the same as this one's."""

    def allreduce(self, tensors):
        launch(lambda: tensors[0].mul_(2), "NCCL")
        return SimpleNamespace(wait=lambda: None)

    def allgather(self, outputs, inputs):
        launch(lambda: [one.copy_(inputs[0]) for one in outputs[0]], "NCCL")
        return SimpleNamespace(wait=lambda: None)

    def broadcast(self, tensors):
        return SimpleNamespace(wait=lambda: None)

    def _allgather_base(self, every, own):
        return self.allgather([every.chunk(2)], [own])

    def _reduce_scatter_base(self, own, every):
        launch(lambda: own.copy_(sum(every.chunk(2))), "NCCL")
        return SimpleNamespace(wait=lambda: None)


def join(monkeypatch, mesh):
    monkeypatch.setattr(Rank, "join", lambda rank, *stores: setattr(rank, "mesh", mesh))


def test_a_rank_replays_its_collectives(device, steps, monkeypatch):
    join(monkeypatch, Mesh(attention=Group(0, 2, Twin())))
    with gpu_engine("minimax_m2", warm=False, **SIZES) as engine:
        results = serve(engine, [(2, 1)])
        engine.runner.pieces = None
        assert_same(results, serve(engine, [(2, 1)]))
    assert steps == [(2, 0, 3)]


def test_groups_that_share_experts_have_no_pieces(device, steps, monkeypatch):
    join(monkeypatch, Mesh(data=Group(0, 2, Twin())))
    with gpu_engine("qwen3_moe", warm=False, **SIZES | dict(max_num_batched_tokens=3)) as engine:
        assert engine.runner.buckets.piecewise
        assert engine.runner.pieces is None
