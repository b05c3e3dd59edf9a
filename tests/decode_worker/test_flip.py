"""Workers change their roles on one engine, behind the real dispatcher."""

import asyncio
from functools import partial

import pytest

from baton.worker.wire import worker_of
from router.dispatch.trial import try_workers
from router.protocol.errors import RequestError
from tests.support.fleet import cluster, job, until
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt

pytestmark = pytest.mark.anyio


async def flip(service, server, role):
    name = worker_of(server.role.context.worker_id)
    await service.fleet.flip(name, role)
    await until(lambda: name in service.fleet.serving(role))


@pytest.mark.parametrize(
    ("family", "flags"),
    [("nemotron_h", dict(speculative="ngram")), ("deepseek_v3", dict(decode_dp=2))],
)
async def test_streams_stay_exact_while_every_worker_flips(family, flags):
    folder = tiny(family)
    async with cluster(folder, prefill=1, decode=1, **flags) as service:
        prefill, decode = service.servers
        prompts = [random_prompt(40, seed) for seed in range(3)]
        flipping = []

        async def exchange_roles():
            await flip(service, prefill, "decode")
            await flip(service, decode, "prefill")

        async def begin(answers):
            if all(answer.tokens for answer in answers) and not flipping:
                flipping.append(asyncio.create_task(exchange_roles()))

        answers = await service.run(*(job(prompt, 80) for prompt in prompts), after_output=begin)
        await flipping[0]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_exact(folder, prompt, answer.tokens, answer.logprobs)
        assert service.fleet.retries["migration"] == 3

        computed, moved = (
            service.computed("decode"),
            service.metric("kv_transfer_bytes_total", "decode"),
        )
        await service.exact(random_prompt(50))
        assert service.computed("decode") - computed == 1
        assert service.metric("kv_transfer_bytes_total", "decode") > moved
        await service.until_idle()


async def test_a_trial_fails_on_a_hand_off_that_a_client_would_get_past():
    async with cluster(tiny("llama")) as service:
        prefill, _ = service.servers
        trial = partial(try_workers, service.fleet, 0, [prefill.role.context.worker_id], [5, 6], 40)
        await trial()
        assert service.computed("prefill") == 39
        prefill.role.transfers.metadata = prefill.role.transfers.metadata.replace(
            b"float32", b"other"
        )
        await service.add("decode")
        await service.kill(service.servers[1])
        await until(lambda: len(service.fleet.links) == 2)
        with pytest.raises(RequestError, match="couldn't be read"):
            await trial()
        await service.exact(random_prompt(40))


async def test_a_flip_keeps_the_cache_and_a_request_on_its_way_goes_elsewhere():
    async with cluster(tiny("llama"), prefill=1, decode=2) as service:
        prefill, *decoders = service.servers
        prompt = random_prompt(65)
        await service.exact(prompt)
        await flip(service, prefill, "decode")
        service.fleet.links_flow.clear()  # So the router hears of the next flips late.
        for server in decoders:
            await service.fleet.flip(server.role.context.worker_id, "prefill")
        await until(lambda: len(service.of("prefill")) == 2)
        answers = [asyncio.create_task(service.exact(random_prompt(9, seed))) for seed in range(3)]
        await until(lambda: sum(link.requests for link in service.fleet.links.values()) == 3)
        service.fleet.links_flow.set()
        await asyncio.gather(*answers)
        assert service.fleet.retries["migration"] == 2

        computed = service.computed()
        assert (await service.exact(prompt)).cached_tokens == 64
        assert service.computed() - computed == 1
