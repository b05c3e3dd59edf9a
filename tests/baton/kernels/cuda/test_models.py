"""The engine on the CUDA back end. tests/gpu runs these too."""

import pytest
import torch

from tests.baton.kernels.cuda.engines import FAMILIES, assert_same, gpu_engine, serve


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_equals_the_static_step(device, family):
    with gpu_engine(family, warm=False) as engine:
        expected = serve(engine)
        assert not engine.decode_steps["graph"]
        engine.warm_up()
        for pool in engine.pools.tensors.values():
            pool.fill_(torch.nan)
        assert_same(serve(engine), expected)
        assert engine.decode_steps["graph"] == engine.decode_steps["static"] >= 3


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_exact(device, family):
    """FlashInfer has no fp32, so this is also the engine's way when it can't capture."""
    with gpu_engine(family, dtype="float32", kernels="reference") as engine:
        expected = serve(engine)
    with gpu_engine(family, dtype="float32") as engine:
        assert_same(serve(engine), expected)
        assert engine.decode_steps["static"]
        assert not engine.decode_steps["graph"]
