"""The main checks of the `graphs` group, for the rest of the families."""

import pytest

from tests.baton.kernels.cuda import test_models as simulated
from tests.baton.kernels.cuda.engines import MORE_FAMILIES
from tests.gpu import test_engine, test_handoff, test_models
from tests.gpu.test_handoff import prefill_process  # noqa: F401

EACH = pytest.mark.parametrize("family", MORE_FAMILIES)


@EACH
def test_a_checkpoint_made_on_this_host_serves(family):
    test_models.test_a_checkpoint_made_on_this_host_serves(family)


@EACH
def test_a_replay_equals_the_static_step(device, family):
    simulated.test_a_replay_equals_the_static_step(device, family)


@EACH
def test_pieces_equal_the_uncaptured_step_in_every_bucket(device, family, monkeypatch):
    test_engine.test_pieces_equal_the_uncaptured_step_in_every_bucket(device, family, monkeypatch)


@EACH
def test_float32_is_exact(device, family):
    simulated.test_float32_is_exact(device, family)


@EACH
def test_split_serving_equals_unsplit(device, prefill_process, family):  # noqa: F811
    test_handoff.test_split_serving_equals_unsplit(device, prefill_process, family)


@EACH
def test_a_decode_step_never_waits_for_the_gpu(device, family):
    test_engine.test_a_decode_step_never_waits_for_the_gpu(device, family)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss"])
def test_a_captured_verify_step_keeps_only_the_accepted_tokens(device, family):
    simulated.test_a_captured_verify_step_keeps_only_the_accepted_tokens(device, family)
