"""Drafts across the hand-off, with the features that they must not disturb."""

import asyncio
import json

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer

from baton.spec_decode.ngram import Drafter
from tests.support.fleet import cluster, job
from tests.support.mtp import reference_draft_logits, with_mtp
from tests.support.oracle import TOLERANCE, random_prompt

pytestmark = pytest.mark.anyio

WITH_MTP = pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])


@pytest.fixture
def always_drafting(monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)


@pytest.mark.parametrize("prefill", [1, 0], ids=["split", "colocated"])
@WITH_MTP
async def test_draft_logits_are_those_of_transformers(family, prefill, always_drafting):
    folder = with_mtp(family)
    prompt = random_prompt(45)
    options = dict(speculative="mtp", max_num_batched_tokens=20)
    async with cluster(folder, prefill, **options) as service:
        runner = service.of("decode")[0].role.loop.engine.runner
        found = []
        advance_mtp = runner._advance_mtp

        def spy(batch, hidden, picks, req_indices):
            advance_mtp(batch, hidden, picks, req_indices)
            if len(req_indices):
                found.append(runner.model.logits(runner._draft_hidden[req_indices])[0])

        runner._advance_mtp = spy
        tokens = prompt + (await service.exact(prompt, 3)).tokens
        assert service.metric("accepted_draft_tokens_total") == 0
    for step in range(2):
        expected = reference_draft_logits(folder, tokens[: len(prompt) + 1 + step], drafts=3)
        assert (torch.stack(found[3 * step : 3 * step + 3]) - expected).abs().max() <= TOLERANCE


@WITH_MTP
async def test_drafts_with_the_cache_retraction_and_a_reverse_transfer(family):
    options = dict(speculative="mtp", num_blocks=20, host_blocks=100)
    async with cluster(with_mtp(family, damping=0.015), **options) as service:
        prompts = [random_prompt(20, seed) for seed in range(4)]
        answers = await asyncio.gather(*(service.exact(prompt, 90) for prompt in prompts))
        assert service.metric("retractions_total") > 0
        history = prompts[0] + answers[0].tokens
        history += (await service.exact(history, 50)).tokens
        assert (await service.exact(history + prompts[1])).cached_tokens == 144
        assert service.metric("accepted_draft_tokens_total") > 100
        await service.until_idle()


async def test_limits_and_stop_tokens_cut_accepted_drafts_short():
    prompt = random_prompt(9)
    async with cluster(with_mtp("nemotron_h", damping=0.015), speculative="mtp") as service:
        tokens = (await service.exact(prompt, 12)).tokens
        for count in range(1, 12):
            by_length, by_stop = await service.run(
                job(prompt, count), job(prompt, 99, stop_token_ids=tokens[count - 1 : count])
            )
            assert by_length.tokens == tokens[:count]
            assert by_stop.tokens == tokens[: tokens.index(tokens[count - 1]) + 1]
        await service.until_idle()


async def test_a_stream_with_drafts_outlives_its_worker():
    request = job(random_prompt(9), 200, temperature=0.3, seed=5)
    async with cluster(
        with_mtp("nemotron_h", damping=0.015), decode=2, speculative="mtp"
    ) as service:
        (expected,) = await service.run(request)

        async def kill_once(answers):
            if len(answers[0].tokens) > 10 and len(service.servers) == 3:
                await service.kill(next(s for s in service.of("decode") if s.role.links))

        (answer,) = await service.run(request, after_output=kill_once)
        assert (answer.tokens, service.fleet.retries["migration"]) == (expected.tokens, 1)


@pytest.mark.parametrize("speculative", ["ngram", "mtp"])
@pytest.mark.sampled("ngram")
async def test_drafts_under_a_grammar(speculative, always_drafting):
    # Words that repeat for the look-up, and free text for the MTP layer.
    item = (
        dict(enum=["red", "green"]) if speculative == "ngram" else dict(type="string", maxLength=20)
    )
    items = dict(type="array", items=item, minItems=12, maxItems=12)
    schema = items | {"x-guidance": dict(whitespace_flexible=False)}
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    options = dict(grammar=grammar, end_token_ids=[2], stop_token_ids=[2], logprobs=None)
    request = job(random_prompt(20), 200, **options)
    folder = with_mtp("nemotron_h", damping=0.015, text=True)
    answers = []
    for changes in ({}, dict(speculative=speculative)):
        async with cluster(folder, **changes) as service:
            answers += await service.run(request)
            counts = [service.metric(f"{n}draft_tokens_total") for n in ("accepted_", "")]
    assert answers[0].tokens == answers[1].tokens
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(answers[1].tokens)
    jsonschema.validate(json.loads(text), items)
    assert 0 < counts[0] < counts[1]
