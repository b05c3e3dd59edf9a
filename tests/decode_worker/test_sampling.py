"""Forks, scores, penalties and grammars on real workers, against transformers."""

import asyncio
import math
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from router.protocol.errors import RequestError
from tests.support.fleet import cluster, job
from tests.support.models import tiny
from tests.support.oracle import (
    TOLERANCE,
    assert_exact,
    random_prompt,
    reference_logits,
    reference_logprobs,
)

pytestmark = pytest.mark.anyio

BOTH = pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
SPLIT_OR_NOT = pytest.mark.parametrize("prefill", [1, 0], ids=["split", "colocated"])


@pytest.mark.parametrize("caching", [True, False])
@SPLIT_OR_NOT
@BOTH
async def test_forks_compute_their_prompt_once_and_equal_requests_alone(family, prefill, caching):
    prompts = [random_prompt(length) for length in (1, 2, 16, 17, 40)]
    jobs = [job(prompt, 20, temperature=1, seed=seed) for prompt in prompts for seed in range(3)]
    async with cluster(tiny(family), prefill, enable_prefix_caching=caching) as service:
        answers = await service.run(*jobs)
        assert service.computed() == sum(len(prompt) - 1 + 3 for prompt in prompts)
        await service.until_idle()
        for each, answer in zip(jobs, answers, strict=True):
            assert_exact(tiny(family), each.prompt, answer.tokens, answer.logprobs, greedy=False)
        assert (await service.run(jobs[-1]))[0].tokens == answers[-1].tokens != answers[-2].tokens


@SPLIT_OR_NOT
@BOTH
async def test_every_prompt_position_is_scored_cold_and_warm(family, prefill):
    async with cluster(tiny(family), prefill, max_num_batched_tokens=280) as service:
        for length in (1, 2, 17, 18, 300, 300):
            prompt = random_prompt(length)
            leader, fork = await service.run(*[job(prompt, 3, prompt_logprobs=1)] * 2)
            scores = leader.scores
            assert len(scores) == length - 1
            assert_exact(tiny(family), prompt, fork.tokens, fork.logprobs)
            if scores:
                logprobs = [score.logprob for score in scores]
                assert_exact(tiny(family), prompt[:1], prompt[1:], logprobs, greedy=False)
                best = reference_logprobs(tiny(family), prompt[:1], prompt[1:]).amax(-1).tolist()
                assert [s.top_logprobs[0] for s in scores] == pytest.approx(best, abs=TOLERANCE)


async def test_biases_and_penalties_shape_the_logits_but_not_the_logprobs():
    folder = tiny("deepseek_v3")
    prompt = random_prompt(30)
    bias = dict.fromkeys([*prompt[:3], 1, 2], 12.0) | {7: -100.0}
    rules = dict(presence_penalty=0.7, frequency_penalty=0.4, repetition_penalty=1.3)
    async with cluster(folder) as service:
        answer, _ = await service.run(job(prompt, 60, logit_bias=bias, **rules), job([5, 6], 60))
    assert_exact(folder, prompt, answer.tokens, answer.logprobs, greedy=False)
    assert max(Counter(answer.tokens).values()) > 3
    for done, logits in enumerate(reference_logits(folder, prompt, answer.tokens)):
        logits[list(bias)] += torch.tensor(list(bias.values()))
        history = torch.tensor([prompt + answer.tokens[:done]])
        (logits,) = RepetitionPenaltyLogitsProcessor(1.3)(history, logits[None])
        for token, count in Counter(answer.tokens[:done]).items():
            logits[token] -= 0.7 + 0.4 * count
        assert logits.max() - logits[answer.tokens[done]] <= TOLERANCE


async def test_min_p_keeps_what_transformers_keeps():
    folder = tiny("llama")
    prompt = random_prompt(5)
    logits = reference_logits(folder, prompt, [0]) / 2
    kept = set(MinPLogitsWarper(0.4)(None, logits)[0].isfinite().nonzero()[:, 0].tolist())
    assert 1 < len(kept) < 20
    async with cluster(folder, prefill=0) as service:
        jobs = [job(prompt, 1, temperature=2, min_p=0.4, seed=seed) for seed in range(300)]
        assert {answer.tokens[0] for answer in await service.run(*jobs)} == kept


async def test_no_stop_token_comes_before_min_tokens():
    eager_to_stop = dict(stop_token_ids=[9], logit_bias={9: 100.0})
    async with cluster(tiny("llama")) as service:
        for least in (0, 1, 5):
            (answer,) = await service.run(job([3, 4], 20, min_tokens=least, **eager_to_stop))
            assert answer.tokens.index(9) == len(answer.tokens) - 1 == least


@SPLIT_OR_NOT
async def test_logits_that_are_not_finite_fail_that_request_alone(prefill):
    folder = tiny("nemotron_h")
    poison = 2
    async with cluster(folder, prefill) as service:
        for server in service.servers:
            model = server.role.loop.engine.model

            def embed(tokens, sound=model._embed):
                return sound(tokens).masked_fill_((tokens == poison)[:, None], math.nan)

            model._embed = embed
        failed, *others = await asyncio.gather(
            service.run(job([*random_prompt(20), poison, *random_prompt(20)], 5)),
            service.exact(random_prompt(30), 20),
            service.exact(random_prompt(5), 20),
            return_exceptions=True,
        )
        assert isinstance(failed, RequestError)
        assert "aren't finite" in str(failed)
        assert not any(isinstance(other, BaseException) for other in others)
        await service.until_idle()
        await asyncio.gather(*(service.exact(random_prompt(n)) for n in (1, 2, 40)))
