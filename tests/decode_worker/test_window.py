"""Sliding windows across the hand-off, and with every feature that moves or reuses a cache."""

import asyncio

import pytest

from baton.engine.batch import Batcher
from baton.engine_config import EngineConfig
from baton.spec_decode.ngram import Drafter
from tests.support.fleet import cluster, job, until
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio

PAGE = 16
WINDOW = 32
SPLIT_OR_NOT = pytest.mark.parametrize("prefill", [1, 0], ids=["split", "colocated"])


@pytest.fixture
def folder():
    return tiny("gpt_oss", sliding_window=WINDOW)


def engines(service):
    return [server.role.loop.engine for server in service.servers]


def fill_with_nan(service):
    for engine in engines(service):
        for pool in engine.pools.tensors.values():
            pool[1:] = float("nan")


async def peak_of(service, name, *jobs):
    """The jobs' answers, and the most that a gauge of the decode worker showed meanwhile."""
    values = []

    async def look(_):
        values.append(service.metric(name, "decode"))

    return await service.run(*jobs, after_output=look), max(values)


@pytest.mark.parametrize("windows", [4, 16])
async def test_only_the_full_layers_bytes_and_pages_grow(folder, windows):
    prompt = random_prompt(windows * WINDOW + 6)
    async with cluster(folder, checksum_transfers=True) as service:
        fill_with_nan(service)
        (answer,), held = await peak_of(service, "window_pages_in_use", job(prompt, 70))
        layout = engines(service)[0].model.layout
        moved = {
            kind: service.metric("kv_transfer_bytes_total", kind=kind) / layout.entry_bytes(kind)
            for kind in ("kv", "window")
        }
        assert not service.fleet.retries
        await service.until_idle()
    assert_exact(folder, prompt, answer.tokens, answer.logprobs)
    assert moved == {"kv": 2 * windows + 1, "window": 3}
    assert 3 <= held <= 4  # The next row is planned before the last one gives a page back.


async def test_as_many_requests_fit_split_as_colocated(folder):
    peaks = []
    for prefill in (1, 0):
        async with cluster(folder, prefill, num_window_blocks=1 + 5 * 3) as service:
            jobs = [job(random_prompt(6 * WINDOW, seed), 100) for seed in range(8)]
            _, peak = await peak_of(service, "num_requests_running", *jobs)
            peaks.append(peak)
            assert service.metric("num_preemptions_total") == 0
    assert peaks == [5, 5]


@SPLIT_OR_NOT
async def test_window_pages_for_64_tokens_serve_a_prompt_of_900(folder, prefill):
    pools = dict(num_window_blocks=1 + 64 // PAGE, num_blocks=1 + 1024 // PAGE)
    async with cluster(folder, prefill, **pools) as service:
        await service.exact(random_prompt(900), 20)
        assert service.computed() == 900
        await service.until_idle()


@pytest.mark.parametrize("speculative", [None, "ngram"])
async def test_48_long_prompts_through_a_decode_pool_for_a_third_of_them(
    folder, speculative, monkeypatch
):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    monkeypatch.setattr(EngineConfig, "drafting_rows", 16 if speculative else 0)
    few_tokens = dict.fromkeys(range(5, 8), 100.0)  # So that drafts are found.
    prompts = [random_prompt(8 * WINDOW, seed) for seed in range(48)]
    requests = [job(prompt, 3 * WINDOW, logit_bias=few_tokens) for prompt in prompts]
    pools = dict(num_blocks=1 + 16 * 22, num_window_blocks=1 + 16 * 4)
    async with cluster(folder, speculative=speculative, decode_overrides=pools) as service:
        assert engines(service)[1].sizes.window_pages == pools["num_window_blocks"]
        answers = await asyncio.gather(*map(service.run, requests))
        for prompt, (answer,) in zip(prompts, answers, strict=True):
            assert_exact(folder, prompt, answer.tokens, answer.logprobs, greedy=False)
        assert bool(service.metric("accepted_draft_tokens_total")) == bool(speculative)
        assert not service.fleet.retries
        await service.until_idle()


async def test_a_model_of_only_window_layers_on_two_decode_workers():
    only_windows = tiny("qwen3_moe", use_sliding_window=True, sliding_window=WINDOW)
    async with cluster(only_windows, decode=2) as service:
        await service.exact(random_prompt(90))


async def test_checksums_cover_the_window(caplog, monkeypatch):
    only_windows = tiny("qwen3_moe", use_sliding_window=True, sliding_window=WINDOW)
    async with cluster(only_windows, checksum_transfers=True) as service:
        monkeypatch.setattr("kv_transfer.agent.Agent._complete", lambda *_: None)
        await service.exact(random_prompt(90))
        assert "checksums at the two ends differ" in caplog.text


async def test_a_request_goes_where_there_is_a_window_for_it(folder):
    async with cluster(folder, prefill=0, num_window_blocks=1 + 3) as service:
        await service.add("decode", num_window_blocks=1 + 30)
        small, large = (link.view for link in service.fleet.links.values())
        await until(lambda: small.status and large.status)
        assert (small.status.free_window_pages, large.status.free_window_pages) == (3, 30)
        for view in (small, large):
            view.requests, view.unreported_tokens = 1, 100
        assert small.overload(100, cached=96) > large.overload(100, cached=96) == 0


async def test_drafts_across_many_windows(folder, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    few_tokens = dict.fromkeys(range(5, 8), 100.0)
    request = job(random_prompt(40), 150, logit_bias=few_tokens)
    async with cluster(folder, speculative="ngram", num_window_blocks=5) as service:
        (answer,) = await service.run(request)
        counts = [service.metric(f"{n}draft_tokens_total") for n in ("accepted_", "")]
    assert_exact(folder, request.prompt, answer.tokens, answer.logprobs, greedy=False)
    assert 0 < counts[0] < counts[1]


@SPLIT_OR_NOT
async def test_a_system_prompt_longer_than_the_window_hits(folder, prefill):
    system = random_prompt(100)
    async with cluster(folder, prefill) as service:
        answers = [await service.exact(system + random_prompt(90, seed)) for seed in range(3)]
    assert [answer.cached_tokens for answer in answers] == [0, 96, 96]


async def test_a_follow_up_turn_takes_the_window_back_from_the_host(folder):
    history = random_prompt(50)
    async with cluster(folder, host_blocks=100) as service:
        history += (await service.exact(history, 70)).tokens
        await service.until_idle()
        for server in service.servers:
            for pool in server.role.loop.scheduler._state.cache.device.values():
                for key in list(pool.ids):
                    pool.forget(key)
        fill_with_nan(service)
        assert (await service.exact(history + random_prompt(40))).cached_tokens == 112
        assert service.metric("kv_transfer_bytes_total", "prefill", kind="window") > 0


@pytest.mark.parametrize("host_blocks", [0, 100], ids=["recomputed", "retracted"])
@pytest.mark.parametrize("pools", [dict(num_blocks=14), dict(num_window_blocks=7)], ids=str)
async def test_a_victim_goes_on_from_its_window(folder, pools, host_blocks):
    async with cluster(folder, host_blocks=host_blocks, **pools) as service:
        await asyncio.gather(*(service.exact(random_prompt(9, seed), 100) for seed in range(4)))
        assert service.metric("retractions_total" if host_blocks else "num_preemptions_total") > 0
        await service.until_idle()


async def test_choices_share_their_prompts_window(folder):
    prompt = random_prompt(75)
    async with cluster(folder) as service:
        choices = [job(prompt, 50, temperature=1, seed=seed) for seed in range(3)]
        for answer in await service.run(*choices):
            assert_exact(folder, prompt, answer.tokens, answer.logprobs, greedy=False)
        assert service.computed() == 74 + 3


async def test_a_stream_past_its_window_outlives_its_worker(folder):
    prompt = random_prompt(20)
    async with cluster(folder, decode=2) as service:

        async def kill_once(answers):
            if len(answers[0].tokens) > 70 and len(service.servers) == 3:
                await service.kill(next(s for s in service.of("decode") if s.role.links))

        (answer,) = await service.run(job(prompt, 300), after_output=kill_once)
        assert service.fleet.retries["migration"] == 1
    assert_exact(folder, prompt, answer.tokens, answer.logprobs)


async def test_a_window_that_is_a_page_short_is_caught(folder, monkeypatch):
    window_rows = Batcher._window_rows

    def shorter(batcher, rows, req_indices, skipped):
        return window_rows(batcher, rows, req_indices, skipped + (skipped > 0))

    monkeypatch.setattr(Batcher, "_window_rows", shorter)
    async with cluster(folder) as service:
        with pytest.raises(AssertionError, match="log-probabilities are off"):
            await service.exact(random_prompt(4 * WINDOW + 1))
