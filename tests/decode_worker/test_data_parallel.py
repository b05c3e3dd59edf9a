"""Workers of several attention groups: real processes, gloo and NIXL."""

import asyncio
import os
import pickle
import signal

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.engine.executor import Executor
from baton.engine.load_plan import LoadPlan
from baton.engine.rank import Rank
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.spec_decode.ngram import Drafter
from tests.support.fleet import cluster, job, until
from tests.support.models import tiny
from tests.support.mtp import with_mtp
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio


async def by_group(service, server, name):
    """A metric of each of a worker's attention groups."""
    pages = [await service.fleet.links[address].scrape() for address in server.addresses]
    return [
        sum(
            s.value
            for f in text_string_to_metric_families(page)
            for s in f.samples
            if s.name == f"baton_{name}"
        )
        for page in pages
    ]


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe", "nemotron_h", "deepseek_v4"])
@pytest.mark.sampled("nemotron_h")
async def test_hand_offs_between_any_two_layouts_are_exact(family):
    async with cluster(tiny(family), prefill=0, checksum_transfers=True) as service:
        layouts = {"tp": dict(tensor_parallel_size=2), "dp": dict(data_parallel_size=2)}
        layouts |= {"one": {}, "both": layouts["tp"] | layouts["dp"]}
        workers = {}
        for pair in [("one", "dp"), ("tp", "dp"), ("dp", "tp"), ("both", "both")]:
            keys = list(zip(("prefill", "decode"), pair, strict=True))
            for role, layout in keys:
                if (role, layout) not in workers:
                    workers[role, layout] = await service.add(role, **layouts[layout])
            prefill, decode = map(workers.get, keys)
            await service.use(prefill, decode)
            service.salt = str(pair).encode()
            before = await by_group(service, decode, "kv_transfer_checked_bytes_total")
            await asyncio.gather(
                *(service.exact(random_prompt(n), 3 + n % 5) for n in range(2, 60, 9))
            )
            await service.exact(random_prompt(70), 4)  # Alone, so that a group is idle.
            after = await by_group(service, decode, "kv_transfer_checked_bytes_total")
            assert all(now > then for now, then in zip(after, before, strict=True))
        assert not service.fleet.retries


async def test_two_groups_hold_twice_the_tokens_and_pull_one_copy():
    prompts, found = [random_prompt(65, seed) for seed in range(8)], []
    for layout in (dict(decode_tp=2), dict(decode_dp=2)):
        async with cluster(
            tiny("deepseek_v3"), decode_overrides=dict(num_blocks=21), **layout
        ) as service:
            decode = service.servers[1]
            await asyncio.gather(*(service.exact(prompt, 3) for prompt in prompts))
            pages = sum(service.fleet.links[address].worker.pages for address in decode.addresses)
            moved = sum(await by_group(service, decode, "kv_transfer_bytes_total"))
            found.append((pages, moved / decode.role.loop.engine.model.layout.entry_bytes("kv")))
            if len(decode.addresses) > 1:
                assert all(await by_group(service, decode, "expert_tokens_total"))
    assert found == [(20, 2 * 8 * 4), (40, 8 * 4)]


async def test_one_group_streams_while_the_other_only_waits_and_takes_cancels():
    prompt = random_prompt(20)
    async with cluster(tiny("deepseek_v3"), decode_dp=2) as service:
        stream = asyncio.create_task(service.run(job(prompt, 300)))
        for seed in range(200):
            other = asyncio.create_task(service.run(job(random_prompt(40, seed), 50)))
            await asyncio.sleep(seed % 5 / 1000)
            other.cancel()
            await asyncio.gather(other, return_exceptions=True)
        (answer,) = await stream
        assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)
        await asyncio.gather(*(service.exact(random_prompt(30, seed)) for seed in range(2)))
        assert not service.fleet.retries


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.sampled("3")
async def test_one_group_admits_while_the_other_verifies_drafts_or_idles(depth, monkeypatch):
    """The model is recurrent, and each slot is used again while other groups run padding."""
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    options = dict(speculative="mtp", num_speculative_tokens=depth, num_state_slots=3)
    async with cluster(with_mtp("nemotron_h", damping=0.015), decode_dp=2, **options) as service:

        async def short_requests():
            for seed in range(8):
                await service.exact(random_prompt(10 + 7 * seed, seed), 6)

        await asyncio.gather(service.exact(random_prompt(20), 200), short_requests())
        assert all(await by_group(service, service.servers[1], "accepted_draft_tokens_total"))
        assert not service.fleet.retries


async def test_an_idle_worker_spins_no_core_and_drains_as_one():
    prompt = random_prompt(20)
    async with cluster(tiny("qwen3_moe"), prefill=0, decode_dp=2) as service:
        (worker,) = service.servers
        await service.exact(prompt)
        other = psutil.Process(worker.followers[0].pid)
        rounds, seconds = worker.role.loop.engine.lockstep._joined, sum(other.cpu_times()[:2])
        await asyncio.sleep(2)
        assert worker.role.loop.engine.lockstep._joined == rounds
        assert sum(other.cpu_times()[:2]) - seconds < 0.5

        service.fleet.links[worker.address].view.tokens += 10**6  # So the other group gets it.
        stream = asyncio.create_task(service.run(job(prompt, 400)))
        await until(lambda: service.fleet.links[worker.addresses[1]].requests)
        worker.pipes[0].send(60)
        await worker.drain(60)  # This group has no request, but the other needs its experts.
        (answer,) = await asyncio.wait_for(stream, 1)
        assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.sampled("^9-1|19-0")
async def test_a_lost_group_fails_its_worker_and_the_stream_moves(blow, group):
    """The second group is lost. The stream is in that one, or in the first."""
    prompt = random_prompt(20)
    async with cluster(tiny("nemotron_h"), prefill=0) as service:
        (spare,) = service.servers
        gang = await service.add("decode", decode_dp=2, hang_seconds=2)
        await service.use(gang)
        service.fleet.links[gang.addresses[1 - group]].view.tokens += 100

        async def inject_fault(answers):
            if len(answers[0].tokens) == 5:
                os.kill(gang.followers[0].pid, blow)
                await service.use(gang, spare)

        try:
            (answer,) = await service.run(job(prompt, 200), after_output=inject_fault)
        finally:
            gang.followers[0].kill()
        assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)
        assert service.fleet.retries["migration"] == 1
        await until(lambda: gang.address not in service.fleet.links)
        with pytest.raises(RuntimeError, match="has stopped"):
            gang.check_health()


async def test_a_steps_message_does_not_grow_with_the_context(monkeypatch):
    sizes, tell_others = [], Executor.tell_others

    def measuring(executor, lane, function, *arguments):
        if function is Rank.feed_and_complete:
            sizes.append(len(pickle.dumps(arguments)))
        return tell_others(executor, lane, function, *arguments)

    monkeypatch.setattr(Executor, "tell_others", measuring)
    async with cluster(
        tiny("llama"), prefill=0, decode_tp=2, block_size=2, num_blocks=1000
    ) as service:
        await service.exact(random_prompt(10))
        short = sizes[-1]
        await service.exact(random_prompt(1500))
    assert sizes[-1] < short + 16


def test_a_layout_with_more_ranks_than_experts_is_refused():
    with pytest.raises(SetupError, match="size 2, it takes data-parallel sizes 1 to 4"):
        LoadPlan.read(tiny("qwen3_moe"), EngineConfig(ranks=2, groups=5))
