"""The CPU's cases on real graphs, and step times. These come last, since they matter least."""

import time

from tests.baton.kernels.cuda.engines import gpu_engine, serve
from tests.baton.kernels.cuda.test_models import (  # noqa: F401
    test_a_captured_verify_step_keeps_only_the_accepted_tokens,
    test_a_replay_equals_the_static_step,
    test_float32_is_exact,
    test_the_mtp_layer_replays_as_it_runs,
)
from tests.gpu.test_engine import EVERY_FAMILY, LARGE, decoding

TIMED_STEPS = 40


@EVERY_FAMILY
def test_a_checkpoint_made_on_this_host_serves(family):
    """On the CPU, so that a rehearsal finds what another release of transformers breaks."""
    with gpu_engine(family, gpu=None, kernels="reference") as engine:
        ((tokens, logprobs),) = serve(engine, [(5, 3)])
    assert len(tokens) == 3
    assert all(-20 < logprob <= 0 for logprob in logprobs)


@EVERY_FAMILY
def test_step_times(device, family, record_property):
    """Recorded, not judged. These models are tiny, so the times are nearly all launch overhead."""
    milliseconds = {}
    for mode in ("graph", "eager"):
        with gpu_engine(family, enforce_eager=mode == "eager", **LARGE) as engine:
            for rows in (1, 32, 256):
                driver = decoding(engine, rows, TIMED_STEPS)
                before = engine.decode_steps[mode]
                started = time.perf_counter()
                for _ in range(TIMED_STEPS):
                    driver.step()
                milliseconds[mode, rows] = (time.perf_counter() - started) * 1000 / TIMED_STEPS
                assert engine.decode_steps[mode] == before + TIMED_STEPS
                driver.drain()
    for rows in (1, 32, 256):
        graph, eager = milliseconds["graph", rows], milliseconds["eager", rows]
        record_property(f"{family}, {rows} rows", f"graph {graph:.2f} ms, eager {eager:.2f} ms")
