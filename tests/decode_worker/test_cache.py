"""Prefix hits, the host tier, chunked pulls and reverse transfers."""

import asyncio
import threading

import pytest

from baton.scheduler.keys import PageHashes
from tests.support.fleet import cluster, job, until
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio

PAGE = 16
BOTH = pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
SPLIT_OR_NOT = pytest.mark.parametrize("prefill", [1, 0], ids=["split", "colocated"])


def caches(service):
    return [server.role.loop.scheduler._state.cache for server in service.servers]


def forget(pool, keys):
    for key in keys:
        pool.forget(key)


@SPLIT_OR_NOT
@pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h", "kimi_linear"])
async def test_warm_equals_cold_after_a_suffix_and_at_forks_around_a_checkpoint(family, prefill):
    first = random_prompt(2 * PAGE + 5)
    async with cluster(tiny(family), prefill) as service:
        assert (await service.exact(first)).cached_tokens == 0
        assert (await service.exact(first + random_prompt(30))).cached_tokens == 2 * PAGE
        for fork in range(2 * PAGE + 2, 2 * PAGE - 3, -1):
            answer = await service.exact(first[:fork] + random_prompt(7, seed=fork))
            if fork >= 2 * PAGE:
                assert answer.cached_tokens == 2 * PAGE
        for length in range(2 * PAGE - 1, 2 * PAGE + 3):
            assert (await service.exact(first[:length])).cached_tokens < length
        await service.until_idle()


@SPLIT_OR_NOT
@BOTH
async def test_a_shared_system_prompt_hits_by_the_third_request(family, prefill):
    system = random_prompt(100)
    async with cluster(tiny(family), prefill) as service:
        answers = [await service.exact(system + random_prompt(40, seed)) for seed in range(3)]
    second = 0 if family == "nemotron_h" else 96
    assert [answer.cached_tokens for answer in answers] == [0, second, 96]


@SPLIT_OR_NOT
@pytest.mark.parametrize(
    ("family", "evicted", "cached"),
    [("deepseek_v3", "kv", 64), ("nemotron_h", "kv", 32), ("nemotron_h", "state", 32)],
)
async def test_kv_and_state_evicted_to_different_depths(family, evicted, cached, prefill):
    prompt = random_prompt(6 * PAGE + 3)
    async with cluster(tiny(family), prefill) as service:
        await service.exact(prompt[: 2 * PAGE + 3])
        await service.exact(prompt)
        await service.until_idle()
        keys = PageHashes(b"", PAGE).extend(prompt, len(prompt))
        for cache in caches(service):
            forget(*((cache.pages, keys[4:5]) if evicted == "kv" else (cache.slots, keys[2:])))
        assert (await service.exact(prompt)).cached_tokens == cached


@BOTH
async def test_a_turn_that_edits_or_drops_the_middle_of_its_history(family):
    opening, middle, question = random_prompt(40), random_prompt(41), random_prompt(20)
    async with cluster(tiny(family)) as service:
        reply = (await service.exact(opening + middle, 30)).tokens
        edited = [*middle[:20], middle[20] + 1, *middle[21:]]
        for history, most in [(opening + edited + reply, 48), (opening + reply, 32)]:
            assert (await service.exact(history + question)).cached_tokens <= most


@BOTH
async def test_cached_tokens_count_only_what_nobody_computed_and_a_salt_keeps_tenants_apart(family):
    prompt = random_prompt(4 * PAGE)
    async with cluster(tiny(family)) as service:
        counts, moved = [], []
        for salt in (b"", b"", b"tenant", b"tenant"):
            before = service.computed(), service.metric("kv_transfer_bytes_total", kind="kv")
            counts.append((await service.exact(prompt, 1, cache_salt=salt)).cached_tokens)
            assert service.computed() - before[0] == len(prompt) - counts[-1]
            moved.append(service.metric("kv_transfer_bytes_total", "decode", kind="kv") - before[1])
        assert counts == [0, 3 * PAGE, 0, 3 * PAGE]
        assert moved[0] == 4 * moved[1] > 0  # Decode pulls only the page that it lacks.
        assert service.metric("prefix_cache_hits_total") == sum(counts)


@pytest.mark.parametrize("host_blocks", [0, 64])
@BOTH
async def test_a_pool_that_fits_two_of_four_outputs(family, host_blocks):
    prompts = [random_prompt(20, seed) for seed in range(4)]
    async with cluster(tiny(family), num_blocks=15, host_blocks=host_blocks) as service:
        await asyncio.gather(*(service.exact(prompt, 90) for prompt in prompts))
        victims = service.metric("num_preemptions_total")
        assert 0 < victims <= 4
        assert service.metric("retractions_total") == (victims if host_blocks else 0)
        assert service.computed("decode") == 4 + victims  # Even a victim is prefilled elsewhere.
        assert (service.computed("prefill") == 4 * 19) == bool(host_blocks)
        await service.until_idle()


@SPLIT_OR_NOT
@BOTH
async def test_the_host_tier_brings_back_what_the_device_lost(family, prefill):
    prompt = random_prompt(100)
    options = dict(num_blocks=24, num_state_slots=5, host_blocks=400)
    async with cluster(tiny(family), prefill, **options) as service:
        await service.exact(prompt)
        for beside_others in (False, True):
            await service.until_idle()
            for cache in caches(service):
                forget(cache.pages, list(cache.pages.ids))
                forget(cache.slots, list(cache.slots.ids))
            others = [service.exact(random_prompt(60), 60)] if beside_others else []
            *_, answer = await asyncio.gather(*others, service.exact(prompt))
            assert answer.cached_tokens == 96
        await service.until_idle()


@BOTH
async def test_a_follow_up_turn_pulls_the_reply_back(family):
    history = []
    async with cluster(tiny(family)) as service:
        for turn in range(3):
            before = service.computed()
            history = history + random_prompt(50, seed=turn)
            history += (await service.exact(history, 50)).tokens
            assert service.computed() - before <= 50 + PAGE
        assert service.metric("kv_transfer_bytes_total", "prefill", kind="kv") > 0
        pulled_state = service.metric("kv_transfer_bytes_total", "prefill", kind="state")
        assert (pulled_state > 0) == (family == "nemotron_h")
        assert service.metric("kv_transfer_failures_total") == 0
        await service.until_idle()


@BOTH
async def test_a_reverse_transfer_reaches_into_the_decode_workers_host_tier(family):
    prompt = random_prompt(30)
    async with cluster(tiny(family), prefill=0, host_blocks=100) as service:
        await service.add("prefill", host_blocks=0)
        history = prompt + (await service.exact(prompt, 60)).tokens
        await service.until_idle()
        for cache in caches(service):
            forget(cache.pages, list(cache.pages.ids))
            forget(cache.slots, list(cache.slots.ids))
        assert (await service.exact(history + prompt)).cached_tokens == 80
        await service.until_idle()


async def test_a_reverse_transfer_that_fails_is_computed(monkeypatch):
    prompt = random_prompt(30)
    async with cluster(tiny("nemotron_h")) as service:
        reply = (await service.exact(prompt, 40)).tokens
        monkeypatch.setattr(service.of("decode")[0].role.transfers.leases, "grant", lambda: "void")
        assert (await service.exact(prompt + reply + prompt)).cached_tokens == 0
        assert service.metric("kv_transfer_failures_total", "prefill") == 1
        await service.until_idle()


@BOTH
async def test_chunks_are_pulled_while_later_ones_are_computed(family, monkeypatch):
    async with cluster(tiny(family), max_num_batched_tokens=2 * PAGE) as service:
        engine = service.of("prefill")[0].role.loop.engine
        gate = threading.Semaphore(3)
        run = engine.runner.run
        monkeypatch.setattr(engine.runner, "run", lambda *batch: gate.acquire() and run(*batch))
        page, slot = (engine.model.layout.entry_bytes(kind) for kind in ("kv", "state"))
        answer = asyncio.create_task(service.exact(random_prompt(8 * PAGE + 1)))
        try:
            await until(lambda: service.metric("kv_transfer_bytes_total") == 6 * page)
            assert service.metric("pages_cached", "decode") == 0  # The lease is still to confirm.
        finally:
            gate.release(10)
        await answer
        assert service.metric("kv_transfer_late_bytes_total") == 2 * page + slot


async def test_a_short_remainder_stays_on_the_decode_worker():
    prompt = random_prompt(4 * PAGE + 1)
    async with cluster(tiny("deepseek_v3"), local_prefill_tokens=10) as service:
        await service.exact(prompt)
        for extra, on_prefill in [(10, 0), (11, 11)]:
            before = service.computed("prefill")
            await service.exact(prompt + random_prompt(extra), 1)
            assert service.computed("prefill") - before == on_prefill


async def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    system = random_prompt(10 * PAGE)
    async with cluster(tiny("deepseek_v3")) as service:
        await asyncio.gather(*(service.exact(system + random_prompt(9, s)) for s in range(6)))
        assert service.computed() == len(system) + 6 * 9


@BOTH
async def test_requests_go_to_the_workers_that_have_their_prefix(family):
    prompts = [random_prompt(200, seed) for seed in range(4)]
    async with cluster(tiny(family), prefill=2, decode=2) as service:
        for prompt in prompts:
            await service.exact(prompt)
        assert [server.status().prompt_tokens for server in service.servers] == [398, 398, 2, 2]
        for prompt in reversed(prompts):
            before = service.computed(), service.metric("kv_transfer_bytes_total", "prefill")
            await service.exact(prompt + random_prompt(30))
            assert service.computed() - before[0] == 230 - 192
            assert service.metric("kv_transfer_bytes_total", "prefill") == before[1]


@BOTH
async def test_without_prefix_caching_every_prompt_is_computed(family):
    prompt = random_prompt(50)
    async with cluster(tiny(family), enable_prefix_caching=False) as service:
        for answer in [*await service.run(job(prompt)), *await service.run(job(prompt))]:
            assert_exact(tiny(family), prompt, answer.tokens, answer.logprobs)
        assert (service.computed(), service.metric("pages_cached")) == (100, 0)
