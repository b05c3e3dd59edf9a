"""Both protocols under bursts, slow uploads, silent connections and keepalives."""

import asyncio
import json
import socket
import struct
import threading
from collections import Counter

import grpc
import pytest

import baton
from router.api.grpc_backlog import favour_backlog
from tests.router.cluster import PATIENCE_SECONDS, wait_until

MIB = 2**20
GENERATE = "/baton.v1.Inference/Generate"


@pytest.fixture
def connect(cleanup):
    def connect(port, data=b""):
        connection = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        cleanup.enter_context(connection).sendall(data)
        return connection

    return connect


def head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: baton\r\nContent-Length: %d\r\n\r\n" % length


def until_closed(connection):
    return b"".join(iter(lambda: connection.recv(MIB), b""))


def test_every_call_of_a_burst_is_answered_or_refused_by_name(new_service, decode):
    service = new_service(decode, prefill=0, max_num_queued_reqs=8)

    async def call(client):
        try:
            return (await client.generate([3, 4], max_tokens=1, timeout=100)).finish_reason
        except grpc.RpcError as error:
            return error.code().name, "already waiting" in error.details()

    async def burst():
        async with baton.AsyncClient(service.address) as client:
            return await asyncio.gather(*(call(client) for _ in range(4000)))

    # On the router's own loop, so that it accepts none while they are being sent.
    outcomes = Counter(service.loop.run(burst()))
    assert outcomes.keys() - {"length", "stop"} == {("RESOURCE_EXHAUSTED", True)}


@pytest.mark.anyio
async def test_only_calls_without_a_break_hold_the_links_and_never_for_good():
    called, flow = asyncio.Event(), asyncio.Event()
    flow.set()
    watching = asyncio.create_task(favour_backlog(called, flow))
    for _ in range(30):
        called.set()
        for _ in range(10):
            await asyncio.sleep(0.001)
            assert flow.is_set()
    async with asyncio.timeout(PATIENCE_SECONDS):
        for flowing in (True, False, True):
            while flow.is_set() == flowing:
                called.set()
                await asyncio.sleep(0)
        await flow.wait()
    watching.cancel()


def test_an_idle_grpc_client_may_ping_as_often_as_it_likes(service, connect):
    def frame(kind, flags=0, payload=b""):
        return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, 0) + payload

    settings, ping, go_away = 4, 6, 7
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings) + frame(settings, 1)
    connection = connect(service.settings.grpc_port, preface)
    with connection.makefile("rb") as stream:
        for _ in range(10):
            connection.sendall(frame(ping, 0, bytes(8)))
            while (header := stream.read(9))[3:5] != bytes([ping, 1]):
                assert header[3] != go_away, stream.read()
                stream.read(int.from_bytes(header[:3]))
            stream.read(8)


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\n\r\nGET /heal", head(100) + b"{"]
)
def test_an_http_client_that_falls_silent_is_cut_off(new_service, connect, sent):
    service = new_service(keep_alive_seconds=0.3)
    answer = until_closed(connect(service.settings.port, sent))
    assert answer.startswith(b"HTTP/1.1 408") == sent.endswith(b"{")


def test_headers_without_end_are_cut_off(service, connect):
    connection = connect(service.settings.port, b"GET /health HTTP/1.1\r\nCookie: ")
    with pytest.raises(ConnectionError):
        connection.sendall(b"a" * (100 * MIB))


def test_a_grpc_client_that_falls_silent_is_cut_off(new_service, connect):
    service = new_service(keep_alive_seconds=0.5)
    until_closed(connect(service.settings.grpc_port))
    over = threading.Event()
    with pytest.raises(grpc.RpcError, match=r"didn't arrive within 0\.5 seconds"):
        next(service.channel.stream_stream(GENERATE)(iter(over.wait, True)))
    over.set()


def test_paused_uploads_take_bounded_memory_and_shut_out_no_small_request(
    new_service, decode, connect
):
    service = new_service(decode, prefill=0)
    uploads = [connect(service.settings.port, head(31 * MIB) + b" " * 30 * MIB) for _ in range(7)]
    assert [each.recv(12) for each in uploads[-2:]] == [b"HTTP/1.1 429"] * 2
    assert service.http("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
    with pytest.raises(grpc.RpcError, match="bytes of requests are already waiting"):
        service.client.tokenize(" " * 20 * MIB)
    for each in uploads:
        each.close()
    wait_until(lambda: service.http("/tokenize", b'{"prompt": "a"}' + b" " * 30 * MIB)[0] == 200)


def test_only_so_many_grpc_uploads_may_be_slow_at_once(new_service, decode):
    service = new_service(decode, prefill=0)
    over, codes = threading.Event(), []
    calls = [service.channel.stream_stream(GENERATE)(iter(over.wait, True)) for _ in range(40)]
    for call in calls:
        call.add_done_callback(lambda call: codes.append(call.code()))
    wait_until(lambda: len(codes) >= 8)
    assert service.client.generate("a", max_tokens=1).finish_reason
    assert codes == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 8
    over.set()


def test_a_stream_that_waits_sends_comments_which_clients_pass_over(new_service, decode, connect):
    service = new_service(decode, prefill=0, keep_alive_seconds=1)
    fields = dict(model="tiny", prompt="a", stream=True, max_tokens=3, temperature=0)
    body = json.dumps(fields).encode()
    with decode.gate() as gate:
        with connect(service.settings.port, head(len(body)) + body).makefile("rb") as lines:
            assert (
                next(line for line in lines if line.startswith((b":", b"data"))) == b": waiting\n"
            )
            gate.release()
            assert next(line for line in lines if line.startswith(b"data"))
            assert next(line for line in lines if line.startswith(b":"))
        messages = [{"role": "user", "content": "Hello"}]
        chunks = service.openai.chat.completions.create(
            model="tiny", messages=messages, max_tokens=3, stream=True
        )
    assert list(chunks)[-1].choices[0].finish_reason
