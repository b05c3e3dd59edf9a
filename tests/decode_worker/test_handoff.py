"""A prefill and a decode worker, joined by real gRPC and NIXL."""

import asyncio
import weakref

import pytest

from baton.scheduler import planner
from baton.scheduler.state import SchedulerState
from baton.v1 import worker_pb2 as pb
from baton.worker.peers import PeerClient
from tests.support.models import tiny
from tests.support.oracle import TOLERANCE, assert_exact, random_prompt, reference_logprobs
from tests.support.pair import worker_pair

pytestmark = pytest.mark.anyio

FAMILIES = ["deepseek_v3", "nemotron_h"]


async def check(pair, folder, prompts, count):
    results = await asyncio.gather(*(pair.generate(prompt, count) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_exact(folder, prompt, *result)


@pytest.mark.parametrize(
    ("family", "page_bytes", "slot_bytes"),
    [
        ("llama", 3 * 2 * 2 * 16 * 64 * 4, 0),
        ("deepseek_v3", 3 * 16 * (512 + 64) * 4, 0),
        ("nemotron_h", 2 * 2 * 16 * 128 * 4, 3 * (8 * 64 * 128 + 3 * 1024) * 4),
        ("kimi_linear", 16 * (512 + 64) * 4, 3 * (4 * 128 * 128 + 3 * 1536) * 4),
    ],
)
async def test_a_cold_prompt_moves_its_cache_and_decode_computes_one_token(
    family, page_bytes, slot_bytes
):
    async with worker_pair(tiny(family)) as pair:
        await check(pair, tiny(family), [random_prompt(49)], 5)
        assert await pair.prefill.metric("prompt_tokens_computed_total") == 48
        assert await pair.decode.metric("prompt_tokens_computed_total") == 1
        assert await pair.decode.metric("kv_transfer_bytes_total", kind="kv") == 3 * page_bytes
        assert await pair.decode.metric("kv_transfer_bytes_total", kind="state") == slot_bytes
        assert await pair.decode.metric("decode_steps_total", mode="static") == 5
        assert await pair.decode.metric("decode_steps_total", mode="eager") == 0
        await pair.until_idle()


async def test_shipping_the_state_after_n_tokens_is_caught(monkeypatch):
    folder = tiny("nemotron_h")
    prompt = random_prompt(20)
    async with worker_pair(folder) as pair:
        await check(pair, folder, [prompt], 8)
        # The prefill worker now runs the last token too, but publishes the same extent.
        monkeypatch.setattr(planner.Planner, "_prefill_end", lambda _, request: len(request.tokens))
        settle = SchedulerState.settle
        monkeypatch.setattr(
            SchedulerState, "settle", lambda *place: settle(*place[:3], min(place[3], 19))
        )
        monkeypatch.setattr(
            pair.prefill.server.role.loop.engine, "launch", without_sampling(pair.prefill)
        )
        result = await pair.generate(prompt, 8)
        assert await pair.decode.metric("kv_transfer_failures_total") == 0
    with pytest.raises(AssertionError, match="log-probabilities are off"):
        assert_exact(folder, prompt, *result)


def without_sampling(client):
    launch = client.server.role.loop.engine.launch

    def launch_without_sampling(plan, requests):
        for row in plan.rows:
            row.produces = 0
        return launch(plan, requests)

    return launch_without_sampling


@pytest.mark.parametrize("family", FAMILIES)
async def test_short_prompts_in_dirty_slots_beside_running_decodes(family):
    folder = tiny(family)
    async with worker_pair(folder, num_state_slots=6) as pair:
        for client in (pair.prefill, pair.decode):
            for pool in client.server.role.loop.engine.pools.tensors.values():
                pool.fill_(3.0)
        prompts = [random_prompt(30, seed) for seed in range(3)]
        running = [await pair.reserve(prompt, 2000) for prompt in prompts]
        for request_id, prompt in zip(running, prompts, strict=True):
            await pair.decode.send(request_id, pull=await pair.compute(request_id, prompt))
            await pair.decode.expect(request_id, "output")
        await check(pair, folder, [random_prompt(1 + seed % 2, seed) for seed in range(8)], 6)
        assert await pair.decode.metric("decode_steps_total", mode="eager") > 0
        assert max(pair.decode.message_sizes) > 2  # A step's tokens travel together.


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_length_to_two_chunks_and_two(family):
    async with worker_pair(tiny(family), max_num_batched_tokens=20) as pair:
        for length in range(1, 43):  # Alone, so that the chunks end where the budget does.
            await check(pair, tiny(family), [random_prompt(length)], 3)


async def test_every_length_to_two_scan_chunks_and_two():
    folder = tiny("nemotron_h")
    text = random_prompt(259)
    expected = reference_logprobs(folder, text[:1], text[1:])  # After each prefix, in one pass.
    async with worker_pair(folder, max_num_batched_tokens=4096) as pair:
        results = await asyncio.gather(*(pair.generate(text[:n], 1) for n in range(1, 259)))
    for table, ([token], [logprob]) in zip(expected, results, strict=True):
        assert logprob == pytest.approx(table[token].item(), abs=TOLERANCE)
        assert logprob == pytest.approx(table.max().item(), abs=TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_small_pool_with_mixed_dtypes_is_reused_many_times(family):
    async with worker_pair(
        tiny(family), num_blocks=10, num_state_slots=3, kv_cache_dtype="bfloat16"
    ) as pair:
        first = await pair.generate(random_prompt(70), 10)
        await asyncio.gather(*(pair.generate(random_prompt(20 + n * 3), 20) for n in range(30)))
        assert await pair.generate(random_prompt(70), 10) == first
        assert await pair.decode.metric("kv_transfer_failures_total") == 0
        await pair.until_idle()


async def test_the_first_token_waits_for_a_release_only_if_the_board_lacks_the_lease(monkeypatch):
    folder = tiny("nemotron_h")
    gate, release = asyncio.Event(), PeerClient.release
    asked = asyncio.Event()

    async def late_release(client, lease_id):
        asked.set()
        await gate.wait()
        return await release(client, lease_id)

    monkeypatch.setattr(PeerClient, "release", late_release)
    async with worker_pair(folder) as pair:
        prompt = random_prompt(40)
        for on_board in (True, False):
            request_id = await pair.reserve(prompt, 5)
            handoff = await pair.compute(request_id, prompt)
            if not on_board:
                pair.prefill.server.role.transfers.agents.board.erase_all()
            answer = asyncio.create_task(pair.resume(request_id, handoff))
            await asyncio.wait_for(asked.wait(), 30)
            await asyncio.wait([answer], timeout=30 if on_board else 0.3)
            assert answer.done() == on_board
            assert await pair.prefill.metric("leases_held") == 1
            gate.set()
            assert_exact(folder, prompt, *await answer)
            await pair.until_idle()
            gate.clear()
            asked.clear()


async def test_a_lease_that_ends_during_the_read_fails_the_pull(monkeypatch):
    prompt = random_prompt(40)
    async with worker_pair(tiny("nemotron_h")) as pair:
        request_id = await pair.reserve(prompt, 5)
        handoff = await pair.compute(request_id, prompt)
        agents, loop = pair.decode.server.role.transfers.agents, asyncio.get_running_loop()
        read = agents.read

        async def abort():
            pair.prefill.server.role.abort(request_id)

        def read_then_abort(*arguments):
            transport = read(*arguments)
            asyncio.run_coroutine_threadsafe(abort(), loop).result()
            return transport

        monkeypatch.setattr(agents, "read", read_then_abort)
        assert "the lease ended" in await pair.refusal(request_id, handoff)
        await pair.until_idle()


async def test_a_stopped_worker_shows_no_lease_and_frees_its_agent():
    async with worker_pair(tiny("llama")) as pair:
        role = pair.prefill.server.role
        agent = weakref.ref(role.loop.engine.executor.first.agent)
        role.transfers.leases.grant()
        assert role.transfers.agents.board.memory.any()
    assert not role.transfers.agents.board.memory.any()
    assert agent() is None


async def test_pages_read_after_the_lease_ended_are_discarded():
    folder = tiny("nemotron_h")
    prompt = random_prompt(40)
    async with worker_pair(
        folder, lease_seconds=0.05, num_blocks=5, enable_prefix_caching=True
    ) as pair:
        request_id = await pair.reserve(prompt, 5)
        handoff = await pair.compute(request_id, prompt)
        await pair.prefill.until_idle()
        foreign = await pair.compute("other", random_prompt(40, seed=1))
        assert set(foreign.pages) & set(handoff.pages)
        assert "the lease ended" in await pair.refusal(request_id, handoff)
        assert await pair.decode.metric("kv_transfer_failures_total") == 1
        assert await pair.decode.metric("pages_cached") == 0
        await pair.until_idle()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(computed_tokens=40), "40 tokens in 3 pages, not 39"),
        (dict(state_slot=9999), "has no entry 9999"),
    ],
)
async def test_a_hand_off_that_is_not_the_expected_one_is_refused(change, reason):
    folder = tiny("nemotron_h")
    prompt = random_prompt(40)
    async with worker_pair(folder) as pair:
        request_id = await pair.reserve(prompt, 5)
        handoff = await pair.compute(request_id, prompt)
        handoff.MergeFrom(pb.Handoff(**change))
        assert reason in await pair.refusal(request_id, handoff)
        await check(pair, folder, [prompt], 5)
        assert await pair.decode.metric("kv_transfer_failures_total") == 1


async def test_a_prefill_worker_lost_before_the_pull_is_reported():
    folder = tiny("deepseek_v3")
    prompt = random_prompt(40)
    async with worker_pair(folder) as pair:
        request_id = await pair.reserve(prompt, 5)
        handoff = await pair.compute(request_id, prompt)
        await pair.prefill.server.stop()
        assert "UNAVAILABLE" in await pair.refusal(request_id, handoff)
        await pair.decode.until_idle()


@pytest.mark.parametrize("stage", ["reserved", "computing", "held", "pulling", "decoding"])
async def test_an_abort_at_any_stage_frees_both_workers(stage):
    folder = tiny("nemotron_h")
    prompt = random_prompt(300)
    async with worker_pair(folder, max_num_batched_tokens=32) as pair:
        request_id = await pair.reserve(prompt, 5000)
        if stage == "computing":
            await pair.prefill.send(request_id, prefill=pb.Prefill(prompt=prompt))
        elif stage != "reserved":
            handoff = await pair.compute(request_id, prompt)
            assert await pair.prefill.metric("leases_held") == 1
            if stage != "held":
                await pair.decode.send(request_id, pull=handoff)
            if stage == "decoding":
                await pair.decode.expect(request_id, "output")
        for client in (pair.decode, pair.prefill):
            await client.send(request_id, abort=pb.Empty())
        await pair.until_idle()
        assert await pair.decode.metric("decode_steps_total", mode="static") < 5000
        await check(pair, folder, [random_prompt(20)], 3)
