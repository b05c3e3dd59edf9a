"""Drafts change how many steps a request takes, and nothing else."""

import pytest

from baton.errors import SetupError
from baton.sampling.logits_processor import LogitsParams, LogitsProcessor
from baton.sampling.params import SamplingParams
from baton.scheduler.events import Abort
from baton.spec_decode.ngram import Drafter
from tests.support.drafts import SPOILED, run_scripted, two_steps_without_the_loop
from tests.support.engine import Driver, generate, make_engine
from tests.support.models import tiny
from tests.support.mtp import with_mtp
from tests.support.oracle import assert_exact, random_prompt

FAMILIES = ["deepseek_v3", "nemotron_h", "kimi_linear"]


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_output_is_exact_whatever_becomes_of_the_drafts(family, kernels):
    folder = tiny(family)
    prompts = [random_prompt(length) for length in (1, 13, 30)]
    engine = make_engine(folder, kernels=kernels, speculative="ngram", num_speculative_tokens=3)
    plain = generate(make_engine(folder), prompts, 25)
    for fate, spoiled in SPOILED.items():
        for pool in engine.pools.tensors.values():
            pool.fill_(float("nan"))
        driver, results = run_scripted(engine, prompts, plain, spoiled=spoiled)
        for prompt, result in zip(prompts, results, strict=True):
            assert_exact(folder, prompt, *result)
        share = driver.stats.accepted / driver.stats.drafted
        assert {0: "all rejected", 1: "all accepted"}.get(share, "partly accepted") == fate
    assert engine.decode_steps["eager"] == 0


def test_a_step_with_drafts_is_launched_while_the_one_before_is_held():
    folder, prompts = tiny("nemotron_h"), [random_prompt(1)]
    plain = generate(make_engine(folder), prompts, 12)

    def start(driver):
        assert two_steps_without_the_loop(driver) == [(0, 0), (3, 1)]  # The prompt comes first.
        assert two_steps_without_the_loop(driver) == [(3, 2), (3, 3)]

    engine = make_engine(folder, speculative="ngram", num_speculative_tokens=3)
    _, (result,) = run_scripted(
        engine, prompts, plain, start=start, spoiled=lambda at: at in (2, 5)
    )
    assert_exact(folder, prompts[0], *result)


@pytest.mark.parametrize("family", ["nemotron_h", "gpt_oss"])
def test_the_batch_outgrows_drafts_and_shrinks_with_them_in_flight(family):
    folder, prompts = tiny(family), [random_prompt(5 + index, index) for index in range(4)]
    plain = generate(make_engine(folder), prompts, 40)
    engine = make_engine(folder, speculative="ngram", enable_prefix_caching=True)

    def start(driver):
        for wave in range(3):
            for _ in range(3):
                driver.step()
            crowd = [f"{wave}.{index}" for index in range(6)]
            for request_id in crowd:
                driver.submit(request_id, [7], 30)
            for _ in range(3):
                driver.step()
            for request_id in crowd:
                driver.loop.report(Abort(request_id))

    driver, results = run_scripted(engine, prompts, plain, start=start)
    for prompt, result in zip(prompts, results, strict=True):
        assert_exact(folder, prompt, *result)
    assert driver.stats.accepted
    gauges = driver.scheduler.gauges()
    assert (gauges.pages_in_use, gauges.window_pages_in_use, gauges.slots_in_use) == (0, 0, 0)


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_prompt_or_last_chunk_is_never_taken_for_drafts(family, depth):
    folder = tiny(family)
    chunk = 12
    prompts = [random_prompt(length) for length in (*range(1, 9), *range(chunk + 1, chunk + 5))]
    options = dict(speculative="ngram", num_speculative_tokens=depth, max_num_batched_tokens=chunk)
    engine = make_engine(folder, **options)
    plain = generate(make_engine(folder), prompts, 6)
    alone = [run_scripted(engine, [p], [o])[1][0] for p, o in zip(prompts, plain, strict=True)]
    driver, together = run_scripted(engine, prompts, plain)
    for prompt, one, other in zip(prompts, alone, together, strict=True):
        assert_exact(folder, prompt, *one)
        assert other[0] == one[0]
        assert other[1] == pytest.approx(one[1], abs=2e-4)
    assert driver.stats.accepted


@pytest.mark.parametrize("changes", [{}, dict(enforce_eager=True), dict(num_blocks=7)], ids=str)
def test_a_seed_and_penalties_give_the_same_tokens_with_drafts(changes):
    def sampling(prompt):
        words = [(5, 6), (6, 5), (6, 6)]
        params = LogitsParams(frequency=1.5, repetition=1.3, bias={5: 10, 6: 10}, bad_words=words)
        processor = LogitsProcessor(params, prompt, None)
        return SamplingParams(temperature=1.0, top_p=0.95, seed=len(prompt), processor=processor)

    folder = tiny("nemotron_h")
    prompts = [random_prompt(length) for length in (5, 20)]
    plain = [generate(make_engine(folder), [p], 40, sampling(p))[0] for p in prompts]
    engine = make_engine(folder, speculative="ngram", **changes)
    driver, results = run_scripted(engine, prompts, plain, sampling)
    assert results == plain
    assert driver.stats.accepted > 20
    assert bool(driver.scheduler.gauges().preemptions) == ("num_blocks" in changes)


@pytest.mark.parametrize("changes", [{}, dict(enforce_eager=True)], ids=str)
@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
def test_an_mtp_layer_that_is_often_right_saves_steps(family, changes):
    folder = with_mtp(family, damping=0.015)
    prompts = [random_prompt(n) for n in (1, 7, 40)]
    engine = make_engine(folder, speculative="mtp", max_num_batched_tokens=16, **changes)
    driver = Driver(engine)
    for index, prompt in enumerate(prompts):
        driver.submit(str(index), prompt, 60)
    driver.drain()
    for index, prompt in enumerate(prompts):
        assert_exact(folder, prompt, *driver.result(str(index)))
    assert 0.3 < driver.stats.accepted / driver.stats.drafted < 0.95
    assert engine.decode_steps.total() < 45


def test_drafting_backs_off_when_it_is_wrong_or_the_batch_is_large():
    def drafted(folder, requests):
        driver = Driver(make_engine(folder, speculative="mtp"))
        for seed in range(requests):
            driver.submit(str(seed), random_prompt(5, seed), 40)
        driver.drain()
        return driver.stats.drafted

    assert 0 < drafted(with_mtp("deepseek_v3"), 1) <= 12
    assert drafted(with_mtp("deepseek_v3", damping=0.015), 1) > 30
    assert drafted(with_mtp("deepseek_v3", damping=0.015), 12) == 0


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 3, 3, 8, 1, 2, 4, 4, 4, 7, 1, 2], [3, 3, 3]),
        ([1, 2, 3, 3, 3, 1, 2, 4, 4, 4, 1, 2], [4, 4, 4]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 2], []),
        ([1 << 8, 2 << 8, 0, 1, 2], []),  # Its bytes match, but not at a token's start.
        ([1], []),
    ],
)
def test_ngram_drafts_follow_the_longest_and_latest_match(tokens, drafts):
    assert Drafter(tokens).look_up(3) == drafts


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_mtp_without_such_a_layer_is_refused(family):
    with pytest.raises(SetupError, match=r"num_nextn_predict_layers.*ngram"):
        make_engine(tiny(family), speculative="mtp")
