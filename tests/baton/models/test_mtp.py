"""Qwen's multi-token prediction layer. The other families' are tested across the hand-off."""

import shutil

import pytest
import torch

from baton.errors import SetupError
from baton.spec_decode.ngram import Drafter
from tests.support.checkpoints import edit_config
from tests.support.engine import Driver, generate, make_engine
from tests.support.models import tiny
from tests.support.mtp import reference_draft_logits, with_mtp
from tests.support.oracle import TOLERANCE, assert_exact, random_prompt

PROMPT = random_prompt(45)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_draft_logits_are_those_of_the_reference(family, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    folder = with_mtp(family)
    engine = make_engine(folder, speculative="mtp", max_num_batched_tokens=20)
    runner, found = engine.runner, []
    advance_mtp = runner._advance_mtp

    def spy(batch, hidden, picks, req_indices):
        advance_mtp(batch, hidden, picks, req_indices)
        if len(req_indices):
            found.append(runner.model.logits(runner._draft_hidden[req_indices])[0])

    runner._advance_mtp = spy
    ((tokens, logprobs),) = generate(engine, [PROMPT], 3)
    assert_exact(folder, PROMPT, tokens, logprobs)
    for step in range(2):
        expected = reference_draft_logits(folder, PROMPT + tokens[: 1 + step], drafts=3)
        assert (torch.stack(found[3 * step : 3 * step + 3]) - expected).abs().max() <= TOLERANCE


def test_accepted_and_rejected_drafts_leave_the_delta_net_exact():
    folder = with_mtp("qwen3_5_moe", damping=0.05)
    driver = Driver(make_engine(folder, speculative="mtp"))
    driver.submit("one", PROMPT, 60)
    driver.drain()
    assert_exact(folder, PROMPT, *driver.result("one"))
    assert 0.3 < driver.stats.accepted / driver.stats.drafted < 0.95


def test_a_layer_that_cannot_be_used_is_refused_only_when_asked_for(tmp_path):
    folder = shutil.copytree(with_mtp("qwen3_5"), tmp_path / "model")
    edit_config(folder, mtp_use_dedicated_embeddings=True)
    assert_exact(folder, PROMPT, *generate(make_engine(folder), [PROMPT], 2)[0])
    for model, message in [
        (folder, "mtp_use_dedicated_embeddings"),
        (tiny("qwen3_5"), "mtp_num_hidden_layers above 0"),
        (tiny("qwen3_next"), "lacks mtp.pre_fc_norm_embedding.weight"),
        (tiny("minimax_m2"), "--speculative ngram"),
    ]:
        with pytest.raises(SetupError, match=message):
            make_engine(model, speculative="mtp")
