"""Placement, aborts and lost workers."""

import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from baton.v1 import inference_pb2, inference_pb2_grpc
from tests.router.cluster import MODEL, wait_until
from tests.support.oracle import assert_exact, random_prompt

# The openai package marks its method for /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

PROMPT = random_prompt(40, seed="dispatcher")  # Of which no other file leaves a fork cached.
ENDLESS = dict(max_tokens=4000, ignore_eos=True)


def generate_exactly(service, folder, prompt=None):
    prompt = prompt or random_prompt(40, seed=uuid.uuid4())  # Which no worker has cached.
    answer = service.client.generate(prompt, max_tokens=4, temperature=0, logprobs=0, timeout=60)
    assert_exact(folder, prompt, answer.token_ids, [entry.logprob for entry in answer.logprobs])


def computed_during(action, *workers):
    before = [worker.computed() for worker in workers]
    action()
    return [worker.computed() - start for worker, start in zip(workers, before, strict=True)]


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.mark.parametrize(
    ("local_tokens", "length", "expected"),
    [(0, 1, [0, 1]), (0, 2, [1, 1]), (8, 9, [0, 9]), (8, 10, [9, 1])],
)
def test_the_first_request_is_split_if_it_is_long_enough(
    new_service, new_worker, prefill, folder, local_tokens, length, expected
):
    decode = new_worker("decode", local_prefill_tokens=local_tokens)
    service = new_service(prefill, decode)
    prompt = random_prompt(length)
    computed = computed_during(lambda: generate_exactly(service, folder, prompt), prefill, decode)
    assert computed == expected


def test_requests_go_where_the_load_is_least(
    new_service, new_worker, new_wire, prefill, decode, folder, pool
):
    other_prefill, other_decode = new_worker("prefill"), new_worker("decode")
    wire = new_wire(prefill)
    service = new_service(wire, decode, prefill=2, decode=2)
    assert not service.router.fleet.ready

    def four_requests():
        for _ in range(4):
            generate_exactly(service, folder)

    wire.stall()
    stuck = pool.submit(generate_exactly, service, folder)
    wait_until(lambda: prefill.total("baton_leases_held") == 1)
    service.set_workers(wire, decode, other_prefill, other_decode)
    assert service.router.fleet.ready
    workers = [prefill, other_prefill, decode, other_decode]
    assert computed_during(four_requests, *workers) == [0, 4 * 39, 0, 4]

    wire.resume()
    stuck.result()
    # Among idle workers, those that have done less catch up.
    assert computed_during(four_requests, *workers) == [4 * 39, 0, 4, 0]


def start_over_http(service, stream):
    body = json.dumps({"prompt": PROMPT, "stream": stream, **ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: baton\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", service.settings.port))
    connection.sendall((head + body).encode())
    return connection.close


def start_over_grpc(service):
    request = inference_pb2.GenerateRequest(token_ids=PROMPT, sampling=ENDLESS)
    return inference_pb2_grpc.InferenceStub(service.channel).Generate(request).cancel


@pytest.mark.parametrize("stage", ["reserving", "prefilling", "decoding"])
@pytest.mark.parametrize("protocol", ["http", "http stream", "grpc"])
def test_a_client_that_leaves_frees_both_workers(
    new_service, new_wire, prefill, decode, folder, protocol, stage
):
    prefill_wire, decode_wire = new_wire(prefill), new_wire(decode)
    service = new_service(prefill_wire, decode_wire)
    steps = decode.total("baton_decode_steps_total")
    if stage != "decoding":
        (decode_wire if stage == "reserving" else prefill_wire).stall()
    leave = (
        start_over_grpc(service)
        if protocol == "grpc"
        else start_over_http(service, protocol != "http")
    )
    reached = {
        "reserving": decode.held,
        "prefilling": lambda: prefill.total("baton_leases_held"),
        "decoding": lambda: decode.total("baton_decode_steps_total") > steps + 2,
    }
    wait_until(reached[stage])
    leave()
    wait_until(lambda: prefill.held() + decode.held() == 0)
    assert decode.total("baton_decode_steps_total") - steps < ENDLESS["max_tokens"] / 2
    prefill_wire.resume()
    decode_wire.resume()
    generate_exactly(service, folder)


def test_cancels_at_swept_delays_leave_nothing_behind(service, prefill, decode, folder):
    for step in range(40):
        with pytest.raises(grpc.RpcError) as caught:
            service.client.generate(PROMPT, timeout=0.001 * step, **ENDLESS)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    generate_exactly(service, folder)
    wait_until(lambda: prefill.held() + decode.held() == 0)


def test_closing_a_clients_stream_frees_the_request(service, decode):
    steps = decode.total("baton_decode_steps_total")
    stream = service.client.stream(PROMPT, **ENDLESS)
    next(stream)
    assert decode.held()
    stream.close()
    wait_until(lambda: decode.held() == 0)
    assert decode.total("baton_decode_steps_total") - steps < ENDLESS["max_tokens"] / 2


def test_without_its_prefill_worker_decode_computes_the_prompt(
    new_service, new_wire, prefill, decode, folder, pool
):
    wire = new_wire(prefill)
    service = new_service(wire, decode)

    def lose_it_under_a_request():
        wire.stall()
        request = pool.submit(generate_exactly, service, folder)
        wait_until(lambda: prefill.total("baton_leases_held") == 1)
        wire.cut()
        request.result()

    def one_request():
        generate_exactly(service, folder)

    assert computed_during(lose_it_under_a_request, decode) == [40]
    assert [worker["role"] for worker in service.workers()] == ["decode"]
    assert service.http("/health").status == 200
    assert computed_during(one_request, prefill, decode) == [0, 40]
    wait_until(lambda: prefill.held() == 0)
    service.set_workers(prefill, decode)
    assert computed_during(one_request, prefill, decode) == [39, 1]


def test_decode_computes_a_prompt_that_prefill_refuses(new_service, new_worker, decode, folder):
    service = new_service(new_worker("prefill", max_model_len=32), decode)
    assert computed_during(lambda: generate_exactly(service, folder), decode) == [40]


def test_with_no_decode_worker_left_clients_get_a_clear_error(
    new_service, new_wire, prefill, decode, folder, pool
):
    prefill_wire, decode_wire = new_wire(prefill), new_wire(decode)
    service = new_service(prefill_wire, decode_wire, recovery_seconds=0.2)
    endless = dict(model=MODEL, prompt=PROMPT, extra_body=ENDLESS)
    over_grpc = service.client.stream(PROMPT, **ENDLESS)
    over_http = service.openai.completions.create(stream=True, **endless)
    next(over_grpc), next(over_http)
    prefill_wire.stall()
    prefilling = pool.submit(service.openai.completions.create, **endless)
    wait_until(lambda: prefill.total("baton_leases_held") == 1)
    decode_wire.cut()

    with pytest.raises(grpc.RpcError, match="no decode worker") as caught:
        list(over_grpc)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(openai.APIError, match="no decode worker"):
        list(over_http)
    assert prefilling.exception().status_code == 503
    with pytest.raises(openai.InternalServerError, match=r"503.*no decode worker"):
        service.openai.completions.create(stream=True, **endless)
    wait_until(lambda: prefill.held() + decode.held() == 0)

    service.set_workers(prefill, decode)
    generate_exactly(service, folder)


def test_an_unlisted_worker_finishes_its_requests(
    new_service, new_wire, prefill, decode, folder, pool
):
    wire = new_wire(prefill)
    service = new_service(wire, decode)
    wire.stall()
    request = pool.submit(generate_exactly, service, folder)
    wait_until(lambda: prefill.total("baton_leases_held") == 1)
    service.set_workers(wire)
    assert [worker["state"] for worker in service.workers()] == ["ready", "draining"]
    assert service.http("/v1/completions", {"prompt": PROMPT}).status == 503
    wire.resume()
    request.result()
    service.set_workers(wire)
    assert [worker["role"] for worker in service.workers()] == ["prefill"]


def test_a_worker_that_falls_silent_is_given_up(
    new_service, new_wire, prefill, decode, folder, pool
):
    wire = new_wire(prefill)
    service = new_service(wire, decode, hang_seconds=2)
    wire.stall()
    request = pool.submit(generate_exactly, service, folder)
    wait_until(lambda: prefill.total("baton_leases_held") == 1)
    request.result()
    assert [worker["role"] for worker in service.workers()] == ["decode"]
