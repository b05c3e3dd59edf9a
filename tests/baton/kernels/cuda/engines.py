"""Whole engines on a GPU, real or simulated."""

import contextlib

import pytest

from tests.support.engine import Driver, make_engine
from tests.support.models import tiny
from tests.support.oracle import TOLERANCE, random_prompt

# Few layers, for the interpreter's sake, and one head size, since FlashInfer compiles for each.
FAMILIES = {
    "llama": dict(num_hidden_layers=2, head_dim=128),
    "deepseek_v3": dict(num_hidden_layers=2),
    "nemotron_h": dict(
        hybrid_override_pattern="M*EM", num_hidden_layers=4, mamba_num_heads=2, n_groups=1
    ),
}
# (prompt tokens, output tokens). Rows cross a page, and leave one by one, so that the batch goes
# from a padded bucket down to the smallest, past rows that the buffers still hold.
REQUESTS = [(14, 6), (3, 4), (1, 3)]


@contextlib.contextmanager
def gpu_engine(family, warm=True, **changes):
    """Without warming up it has no graphs, and runs the static step as it is."""
    defaults = dict(
        gpu=0,
        dtype="bfloat16",
        num_blocks=16,
        max_num_seqs=4,
        max_num_batched_tokens=12,
        max_model_len=64,
    )
    folder = tiny(family, **FAMILIES[family])
    with contextlib.closing(make_engine(folder, **defaults | changes)) as engine:
        if warm:
            engine.warm_up()
        yield engine


def serve(engine, requests=REQUESTS):
    """The tokens and log-probabilities of each request."""
    driver = Driver(engine)
    for index, (length, count) in enumerate(requests):
        driver.submit(str(index), random_prompt(length, index), count)
    driver.drain()
    return [driver.result(str(index)) for index in range(len(requests))]


def assert_same(results, expected):
    for (tokens, logprobs), (wanted, wanted_logprobs) in zip(results, expected, strict=True):
        assert tokens == wanted
        assert logprobs == pytest.approx(wanted_logprobs, abs=TOLERANCE)
