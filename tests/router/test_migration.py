"""Streams outlive their workers. These faults are made in one process, without signals."""

import asyncio
import contextlib
import threading

import grpc
import pytest

from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerStub
from baton.worker.wire import credentials, open_channel
from router.dispatch import dispatcher
from router.dispatch.attempt import Retryable
from router.dispatch.link import Crash
from router.protocol.errors import RequestError
from tests.support.fleet import Answer, cluster, job, until
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio

BOTH = pytest.mark.parametrize("family", ["deepseek_v3", "nemotron_h"])
PENALIZED = dict(temperature=1, frequency_penalty=0.5, repetition_penalty=1.2, logit_bias={5: 9.0})


@pytest.fixture(autouse=True)
def no_logged_errors():
    """Here workers are made to fail, and say so."""


def busy(service, role):
    return next(server for server in service.of(role) if server.role.links)


@pytest.mark.parametrize("fate", ["killed", "killed and replaced", "drained"])
@BOTH
@pytest.mark.sampled("v3-killed and|nemotron_h")
async def test_streams_go_on_as_if_undisturbed(family, fate):
    jobs = [job(random_prompt(40), 300, seed=seed, **PENALIZED) for seed in range(2)]
    async with cluster(tiny(family), decode=1 if "replaced" in fate else 2) as service:
        expected = await service.run(*jobs)
        disturbed = []

        async def disturb(answers):
            if len(answers[1].tokens) == 5 and not disturbed:
                server = busy(service, "decode")
                disturbed.append(server)
                if fate == "drained":
                    await server.drain(seconds=60)
                    assert not server.role.links
                await service.kill(server)
                if "replaced" in fate:
                    await service.add("decode")

        answers = await service.run(*jobs, after_output=disturb)
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
        assert_exact(tiny(family), jobs[0].prompt, answers[0].tokens, answers[0].logprobs, False)
        assert service.fleet.retries["migration"] == 2
        await service.until_idle()


async def test_the_last_decode_worker_keeps_its_streams_while_it_drains():
    async with cluster(tiny("llama")) as service:
        (decode,) = service.of("decode")
        await decode.drain(seconds=0)
        await until(lambda: not all(link.in_service for link in service.fleet.links.values()))
        await service.exact(random_prompt(20), 20)


@pytest.mark.parametrize(("prefills", "on_decode"), [(2, 2), (1, 201)])
async def test_a_lost_prefill_is_redone_on_another_or_else_on_decode(prefills, on_decode):
    prompt = random_prompt(200)
    async with cluster(tiny("nemotron_h"), prefills, max_num_batched_tokens=20) as service:
        first = service.of("prefill")[0]
        first.role.loop.engine.model.forward = None  # Its first step fails.
        for answer in await service.run(*[job(prompt, prompt_logprobs=0)] * 2):
            assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)
            assert len(answer.scores) == 199
        assert service.computed("decode") == on_decode
        await service.kill(first)
        await service.until_idle()


@contextlib.asynccontextmanager
async def poisoned(prefill):
    """The token 2 kills any worker, which is then replaced. Also yields the list of the dead."""

    async def replace_the_dead(server):
        while True:
            model = server.role.loop.engine.model

            def embed(tokens, sound=model._embed):
                assert 2 not in tokens
                return sound(tokens)

            model._embed = embed
            await asyncio.wait([server._stepping])
            crashes.append(server)
            await service.kill(server)
            server = await service.add(server.role.name)

    crashes = []
    async with cluster(tiny("llama"), prefill, enforce_eager=True) as service:
        replacing = [asyncio.create_task(replace_the_dead(each)) for each in service.servers]
        yield service, crashes
        await until(lambda: len(crashes) >= 2 and len(service.fleet.links) == 1 + prefill)
        for task in replacing:
            task.cancel()


HARMLESS = job([4, 5], 200, logit_bias={2: -100.0})
POISONS_ITSELF = job([3, 4], logit_bias={2: 100.0})


@pytest.mark.parametrize(
    ("prefill", "poisonous", "neighbours"),
    [(0, [job([3, 2, 3])], 1), (1, [job([3, 2, 3])], 1), (0, [POISONS_ITSELF] * 2, 0)],
    ids=["in its prompt", "on two roles", "in its output"],
)
async def test_a_request_kills_two_workers_and_its_neighbour_lives(prefill, poisonous, neighbours):
    async with poisoned(prefill) as (service, crashes):
        others = [asyncio.create_task(service.run(HARMLESS)) for _ in range(neighbours)]
        with pytest.raises(RequestError, match="won't be tried again"):
            await service.run(*poisonous)
        assert [len((await other)[0].tokens) for other in others] == [200] * neighbours
    assert len(crashes) == 2


async def test_a_newcomer_is_not_blamed_for_a_stream_that_kills_workers():
    async with poisoned(prefill=0) as (service, crashes):
        runner, gate = service.servers[0].role.loop.engine.runner, threading.Semaphore(1)
        runner.run = lambda *batch, run=runner.run: gate.acquire() and run(*batch)
        poisonous = asyncio.create_task(service.run(POISONS_ITSELF))
        await until(lambda: service.servers[0].status().generated_tokens)
        newcomer = asyncio.create_task(service.run(HARMLESS))
        await until(lambda: len(service.servers[0].role.links) == 2)
        gate.release(100)
        with pytest.raises(RequestError, match="won't be tried again"):
            await poisonous
        assert len((await newcomer)[0].tokens) == 200
    assert len(crashes) == 3


async def test_the_requests_that_only_waited_on_a_lost_worker_resume_together():
    async with cluster(tiny("llama"), prefill=0, max_num_seqs=2) as service:
        (first,) = service.servers
        first.role.loop.scheduler._state.free_req_indices.take(2)
        answers = [asyncio.create_task(service.exact(random_prompt(9, n))) for n in range(6)]
        await until(lambda: len(first.role.links) == 6)
        await service.add("decode")
        async with service.fleet.isolation_lock:  # The two that may have run wait for this.
            await service.kill(first)
            await asyncio.gather(*answers[2:])
            assert not any(answer.done() for answer in answers[:2])
        await asyncio.gather(*answers)


async def test_a_fork_that_fails_before_any_token_takes_its_leader_along():
    prompt = random_prompt(20)
    async with cluster(tiny("llama"), prefill=0) as service:
        both = service.dispatcher(job(prompt, 20), job(prompt, 20))

        def lose_the_fork_first():
            both._choices[1].fail(
                Retryable("migration", "a worker", "was lost", Crash(False, True))
            )

        asyncio.get_running_loop().call_soon(lose_the_fork_first)
        answers = Answer(), Answer()
        async for index, output in both.outputs():
            answers[index].add(output)
        for answer in answers:
            assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)
        await service.until_idle()


async def test_retries_do_not_each_wait_out_a_role_that_is_gone():
    async with cluster(tiny("llama"), recovery_seconds=1) as service:
        await service.kill(*service.of("prefill"))
        await until(lambda: not service.fleet.is_whole("prefill"))
        async with asyncio.timeout(30):
            for _ in range(100):
                await service.fleet.until(lambda: service.fleet.is_whole("prefill"))


async def test_a_slow_reader_frees_its_worker_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_UNREAD", 10)
    prompt = random_prompt(20)
    answer = Answer()
    async with cluster(tiny("nemotron_h")) as service:
        async with contextlib.aclosing(service.dispatcher(job(prompt, 100)).outputs()) as outputs:
            _, first = await anext(outputs)
            answer.add(first)
            await service.until_idle()
            assert service.of("decode")[0].status().generated_tokens < 100
            async for _, output in outputs:
                answer.add(output)
        assert len(answer.tokens) == 100
        assert_exact(service.folder, prompt, answer.tokens, answer.logprobs)


async def test_a_lease_is_renewed_for_as_long_as_its_reader_waits(monkeypatch):
    async with cluster(tiny("llama"), lease_seconds=1, max_num_batched_tokens=32) as service:
        (prefill,) = service.of("prefill")
        gate = threading.Semaphore(1)
        runner, leases = prefill.role.loop.engine.runner, prefill.role.transfers.leases
        run = runner.run
        monkeypatch.setattr(runner, "run", lambda *batch: gate.acquire() and run(*batch))
        answer = asyncio.create_task(service.exact(random_prompt(60)))
        try:
            await until(lambda: len(leases) == 1)
            ends = []
            leases.grant(ends.append)  # A later one that nobody renews isn't held up by it.
            await until(lambda: ends == [True] and leases.oldest_seconds > 2.5)
        finally:
            gate.release()
        await answer
        assert service.computed("decode") == 1


@pytest.mark.parametrize(
    ("other", "field"),
    [
        (dict(folder=dict(seed=1)), "weights' fingerprint"),
        (dict(kv_cache_dtype="float16"), "cache's dtype"),
        (dict(block_size=32), "cache layout"),
    ],
)
async def test_workers_that_disagree_do_not_pair_even_if_told_to(other, field, caplog):
    async with cluster(tiny("llama"), prefill=0) as service:
        if "folder" in other:
            other = dict(folder=tiny("llama", **other["folder"]))
        await service.add("prefill", **other)
        decode, prefill = service.fleet.links.values()
        prefill.worker.identity = decode.worker.identity
        await service.exact(random_prompt(50))
        assert f"differ in their {field}" in caplog.text
        assert service.metric("kv_transfer_bytes_total") == 0


async def test_checksums_catch_a_transfer_that_went_wrong(monkeypatch, caplog):
    async with cluster(tiny("nemotron_h"), checksum_transfers=True) as service:
        await service.exact(random_prompt(50))
        moved = service.metric("kv_transfer_bytes_total")
        assert service.metric("kv_transfer_checked_bytes_total") == moved > 0
        monkeypatch.setattr("kv_transfer.agent.Agent._complete", lambda *_: None)
        await service.exact(random_prompt(51))
        assert "checksums at the two ends differ" in caplog.text


async def test_a_worker_answers_nobody_without_the_secret():
    async with cluster(tiny("llama"), prefill=0) as service:
        async with open_channel(service.servers[0].address) as channel:
            stub = WorkerStub(channel)
            for metadata in (None, credentials("another")):
                for call in (
                    stub.Handshake(pb.Empty(), metadata=metadata),
                    stub.Exchange(metadata=metadata).read(),
                ):
                    with pytest.raises(grpc.RpcError) as caught:
                        await call
                    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        await service.exact([3, 4])


@pytest.mark.parametrize("fault", ["stuck in a step", "admits nothing", "a long step"])
async def test_a_stuck_worker_is_unhealthy_and_a_busy_one_is_not(fault, monkeypatch):
    async with cluster(tiny("llama"), prefill=0) as service:
        # Only the worker's own patience is short: its router still hears it.
        server = await service.add("decode", hang_seconds=1)
        over = threading.Event()
        runner = server.role.loop.engine.runner
        run = runner.run

        def slow(*batch):
            while not over.wait(0.001 if fault == "a long step" else None):
                pass
            return run(*batch)

        if fault == "admits nothing":
            server.role.loop.scheduler._state.free_req_indices.take(20)
        else:
            monkeypatch.setattr(runner, "run", slow)
        service.servers[0].role.draining = True  # So that it is the last resort.
        await until(lambda: sum(link.in_service for link in service.fleet.links.values()) == 1)
        if fault == "a long step":
            asyncio.get_running_loop().call_later(3, over.set)
        try:
            await service.exact(random_prompt(20))
        finally:
            over.set()
        assert service.fleet.retries["migration"] == (fault != "a long step")
        with contextlib.nullcontext() if fault == "a long step" else pytest.raises(RuntimeError):
            server.check_health()


@pytest.mark.parametrize(("allowed", "named"), [("all", "local"), ("tcp", "tcp")])
async def test_status_names_a_links_transport(allowed, named, monkeypatch):
    monkeypatch.setenv("UCX_TLS", allowed)
    async with cluster(tiny("nemotron_h")) as service:
        await service.exact(random_prompt(40))
        (link,) = service.of("decode")[0].status().peers
        assert (link.transport, link.bytes) == (named, service.metric("kv_transfer_bytes_total"))
        links = service.metric("kv_transfer_links", transport=named)
        assert (links, service.metric("kv_transfer_links"), service.metric("on_gpu")) == (1, 1, 0)
