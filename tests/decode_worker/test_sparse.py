"""Index keys, pooled keys and unfinished groups across the hand-off.

`test_families.py` has these families around pages, chunks and the top-k, with one rank and two.
"""

import asyncio

import pytest
import torch

from baton.spec_decode.ngram import Drafter
from kv_transfer.plan import Route
from tests.decode_worker.test_window import engines, fill_with_nan
from tests.support.checkpoints import SPARSE_FAMILIES, TOP_K
from tests.support.fleet import cluster, job
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt
from tests.support.sparse_mtp import with_sparse_mtp

pytestmark = pytest.mark.anyio

PAGE = 16
EACH_FAMILY = pytest.mark.parametrize("family", SPARSE_FAMILIES)


@pytest.mark.parametrize(("family", "group"), [("deepseek_v4", 32), ("glm5_next", 4)])
async def test_every_remainder_of_a_group_cold_and_warm(family, group):
    prompts = [random_prompt(length) for length in range(33, 33 + group)]
    async with cluster(tiny(family)) as service:
        fill_with_nan(service)
        for warm in (False, True):
            answers = await asyncio.gather(*(service.exact(prompt, 3) for prompt in prompts))
            assert all(bool(answer.cached_tokens) == warm for answer in answers)
        assert not service.fleet.retries


@EACH_FAMILY
async def test_leaving_any_part_of_the_cache_behind_shows(family, monkeypatch):
    moves, left = Route.moves, None

    def all_but_one(route, *extents):
        return (move for move in moves(route, *extents) if route.pieces[move.piece].region != left)

    monkeypatch.setattr(Route, "moves", all_but_one)
    async with cluster(tiny(family), enable_prefix_caching=False) as service:
        prompt = random_prompt(63)  # The answer's first tokens finish a group of each size.
        await service.exact(prompt)
        pools = engines(service)[1].pools.tensors
        assert len(pools) == dict(deepseek_v4=7, glm5_next=5).get(family, 2)
        for left in range(len(pools)):  # noqa: B007
            await service.until_idle()
            for pool in pools.values():
                pool.zero_()
            with pytest.raises(AssertionError, match="off by"):
                await service.exact(prompt, 24)  # One wrong index key changes few choices.


async def test_parts_of_unlike_sizes_arrive_equal_in_scattered_pages():
    async with cluster(tiny("deepseek_v4"), checksum_transfers=True) as service:
        await asyncio.gather(*(service.exact(random_prompt(9, seed), 40) for seed in range(3)))
        await service.until_idle()
        fill_with_nan(service)
        await service.exact(random_prompt(4 * PAGE + 1), 1)
        await service.until_idle()
        source, target = (engine.pools.tensors for engine in engines(service))
        assert len({pool[0].nbytes for pool in source.values()}) > 4
        for field, pool in source.items():
            sent, held = (
                {bytes(entry.numpy()) for entry in entries[1:] if torch.isfinite(entry).all()}
                for entries in (pool, target[field])
            )
            assert held <= sent
            assert len(held) == (2 if "32" in field.name or field.group.window else 4), field
        assert not service.fleet.retries


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
async def test_with_drafts_near_a_pages_end_both_workers_count_the_same_pages(family, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    assert PAGE + 3 <= TOP_K < 2 * PAGE - 3
    few_tokens = dict.fromkeys(range(5, 7), 100.0)
    lengths = [pages * PAGE + shift for pages in (1, 2) for shift in range(-3, 4)]
    async with cluster(tiny(family), speculative="ngram") as service:
        for prompt in map(random_prompt, lengths):
            (answer,) = await service.run(job(prompt, 8, logit_bias=few_tokens))
            assert_exact(tiny(family), prompt, answer.tokens, answer.logprobs, greedy=False)
        moved = service.metric("kv_transfer_bytes_total", kind="kv")
        pages = sum(-(-(length - 1) // PAGE) for length in lengths)
        assert moved == pages * engines(service)[0].model.layout.entry_bytes("kv")
        assert service.metric("accepted_draft_tokens_total") > 0
        await service.until_idle()


@EACH_FAMILY
@pytest.mark.sampled("glm|deepseek_v4")
async def test_a_follow_up_turn_comes_back_from_the_host_with_its_index_keys(family):
    history = random_prompt(40)
    async with cluster(tiny(family), host_blocks=100) as service:
        history += (await service.exact(history, 30)).tokens
        await service.until_idle()
        for server in service.servers:
            for pool in server.role.loop.scheduler._state.cache.device.values():
                for key in list(pool.ids):
                    pool.forget(key)
        fill_with_nan(service)
        assert (await service.exact(history + random_prompt(40))).cached_tokens == 64
        assert service.metric("kv_transfer_bytes_total", "prefill", kind="kv") > 0


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
@pytest.mark.sampled("deepseek_v4")
async def test_a_stream_outlives_its_worker(family):
    prompt = random_prompt(20)
    async with cluster(tiny(family), decode=2) as service:

        async def kill_once(answers):
            if len(answers[0].tokens) > 20 and len(service.servers) == 3:
                await service.kill(next(s for s in service.of("decode") if s.role.links))

        (answer,) = await service.run(job(prompt, 120), after_output=kill_once)
        assert service.fleet.retries["migration"] == 1
    assert_exact(tiny(family), prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
@pytest.mark.sampled("deepseek_v4")
async def test_the_mtp_layers_cache_is_handed_off_too(family, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    prompt, hidden = random_prompt(50), []
    for prefill in (1, 0):
        async with cluster(with_sparse_mtp(family), prefill, speculative="mtp") as service:
            fill_with_nan(service)
            (answer,) = await service.run(job(prompt, 1))
            hidden.append(engines(service)[-1].runner._draft_hidden[1:].sum(0))
        assert_exact(tiny(family), prompt, answer.tokens, answer.logprobs)
    assert hidden[0].any()
    torch.testing.assert_close(*hidden, rtol=0, atol=1e-3)
