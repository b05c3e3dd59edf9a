"""`baton verify`'s limits for the set-ups that round."""

import pytest

from baton.settings import Settings
from deploy.cli.verify.judging import judge
from tests.support.fleet import cluster, job
from tests.support.models import tiny
from tests.support.oracle import random_prompt

FP8, INT8 = dict(kv_cache_dtype="fp8_e4m3"), dict(quantization="int8")


@pytest.mark.anyio
@pytest.mark.parametrize("rounding", [FP8, INT8], ids=str)
async def test_a_healthy_service_passes_and_one_that_loses_its_pages_fails(rounding):
    async def passes(service):
        prompts = [random_prompt(length) for length in (20, 35, 50)]
        gaps = []
        for prompt in prompts:
            (answer,) = await service.run(job(prompt, 8))
            (scored,) = await service.run(job(prompt + answer.tokens, 1, prompt_logprobs=0))
            pairs = zip(answer.logprobs, scored.scores[-8:], strict=True)
            gaps += [abs(ours - theirs.logprob) for ours, theirs in pairs]
        return judge(gaps, service.fleet.settings)[0]

    async with cluster(tiny("llama"), enable_prefix_caching=False, **rounding) as service:
        assert await passes(service)
        (decode,) = service.of("decode")
        runner = decode.role.loop.engine.runner
        run = runner.run

        def run_on_lost_pages(*args):
            for pool in runner.pools.tensors.values():
                pool.zero_()
            run(*args)

        runner.run = run_on_lost_pages
        assert not await passes(service)


@pytest.mark.parametrize(
    ("rounding", "gaps", "passes"),
    [
        # As SmolLM2 gave them: int8, the worst answer of two FP8 runs, and a doubled token.
        (INT8, [0.003] * 8, True),
        ({}, [0.003] * 8, False),
        (FP8, [0.16] * 8, True),
        (INT8, [0.16] * 8, False),
        (FP8, [0.19] * 136, False),
        (FP8, [0.0] * 135 + [1.6], False),
    ],
)
def test_the_limits_follow_what_rounds(rounding, gaps, passes):
    assert judge(gaps, Settings(model="any", dtype="float32", **rounding))[0] == passes
