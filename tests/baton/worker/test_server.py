import asyncio

import pytest

from baton.v1 import worker_pb2 as pb
from tests.support.models import tiny
from tests.support.oracle import random_prompt
from tests.support.pair import worker_pair
from tests.support.workers import WorkerClient

pytestmark = pytest.mark.anyio


async def test_a_refused_request_leaves_the_link_working():
    refused = {
        "vocabulary": pb.Generate(prompt=[1000], max_tokens=1),
        "exceed": pb.Generate(prompt=[1], max_tokens=10**6),
        "no token to compute": pb.Generate(max_tokens=1),
        "no token to generate": pb.Generate(prompt=[1]),
    }
    async with worker_pair(tiny("llama")) as pair:
        for reason, request in refused.items():
            await pair.decode.send(reason, generate=request)
            assert reason in (await pair.decode.expect(reason, "failure")).message
        await pair.prefill.send("role", generate=pb.Generate(prompt=[1, 2], max_tokens=1))
        assert "prefill worker" in (await pair.prefill.expect("role", "failure")).message
        tokens, _ = await pair.generate(random_prompt(5), 3)
        assert len(tokens) == 3


async def test_a_stop_token_ends_the_stream_though_the_next_step_is_under_way():
    prompt = random_prompt(5)
    async with worker_pair(tiny("nemotron_h")) as pair:
        tokens, _ = await pair.generate(prompt, 4)
        request = pb.Generate(prompt=prompt, max_tokens=100, stop_token_ids=tokens[-1:])
        await pair.decode.send("a", generate=request)
        assert (await pair.decode.outputs("a"))[0] == tokens[: tokens.index(tokens[-1]) + 1]
        await pair.until_idle()


async def test_a_closed_link_frees_its_requests_and_no_others():
    prompt = random_prompt(5)
    async with worker_pair(tiny("llama")) as pair:
        kept = await pair.reserve(prompt, 3)
        other = WorkerClient(pair.decode.server)
        await other.send("lost", generate=pb.Generate(prompt=prompt, max_tokens=3, receive=True))
        await other.expect("lost", "reserved")
        await other.close()
        assert len((await pair.resume(kept, await pair.compute(kept, prompt)))[0]) == 3
        await pair.until_idle()


async def test_a_failed_step_closes_the_links_and_fails_the_health_check(monkeypatch):
    async with worker_pair(tiny("llama")) as pair:
        server = pair.decode.server
        server.check_health()
        monkeypatch.setattr(server.role.loop.engine.model, "forward", None)
        await pair.decode.send("a", generate=pb.Generate(prompt=[1], max_tokens=1))
        await asyncio.wait([pair.decode._reader, server._stepping], timeout=10)
        assert pair.decode._reader.done()
        with pytest.raises(RuntimeError, match="step loop"):
            server.check_health()
