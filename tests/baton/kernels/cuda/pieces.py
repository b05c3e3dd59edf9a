"""Checks of piecewise graphs, for a GPU that is real or simulated."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from baton.engine.piecewise import PiecewiseGraphs
from baton.layers.basic import ForwardContext
from tests.baton.kernels.cuda.engines import assert_same, serve


def spoil(engine):
    for tensor in (*engine.pools.tensors.values(), *engine.runner.pieces._buffers.values()):
        tensor.fill_(torch.nan)


def uncaptured(pieces, context, bucket):
    """In the shapes that the graphs have, so that 16-bit products round as theirs do."""
    count = len(context.batch.tokens)

    def pad(tensor):
        return F.pad(tensor, [0, 0] * (tensor.ndim - 1) + [0, bucket - count])

    def gap(function, inputs):
        return pad(function(context, *(one[:count].contiguous() for one in inputs)))

    batch = SimpleNamespace(tokens=pad(context.batch.tokens))
    return pieces._model.forward(ForwardContext(batch, (), None, gap=gap))[:count]


def replays(engine, requests, monkeypatch, before_each=lambda: None):
    """The keys of the pieces that served, with the model's own code out of reach.

    Their results must be those of the uncaptured steps.
    """
    with monkeypatch.context() as patch:
        patch.setattr(PiecewiseGraphs, "forward", uncaptured)
        expected = serve(engine, requests)
    graphs = engine.runner.pieces.graphs
    keys, replay = [], graphs.replay

    def spy(key):
        keys.append(key)
        before_each()
        replay(key)

    monkeypatch.setattr(graphs, "replay", spy)
    monkeypatch.setattr(engine.model, "forward", None)
    spoil(engine)
    assert_same(serve(engine, requests), expected)
    return keys
