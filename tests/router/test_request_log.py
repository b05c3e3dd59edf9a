"""One log line a request, and the caller's id."""

import logging
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
import pytest

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from router.records import log
from router.text.detokenizer import Detokenizer
from tests.router.cluster import MODEL, wait_until

SECRET = "swordfish"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
ROUTES = {
    "/v1/completions": {"prompt": SECRET, "max_tokens": 3, "ignore_eos": True},
    "/v1/chat/completions": CHAT | {"stream": True},
    "/v1/responses": {"model": MODEL, "input": SECRET, "max_output_tokens": 3},
    "/v1/messages": CHAT,
}
TEXT = "/v1/completions"
NO_TLS = dict(trust_env=False, verify=False)  # Loading certificates is most of a client's cost.


def post(service, path, body, headers=None):
    return httpx2.post(service.url + path, json=body, headers=headers, timeout=30, **NO_TLS)


def call_generate(service, headers, max_tokens=3, **fields):
    sampling = pb.Sampling(max_tokens=max_tokens, ignore_eos=True)
    request = pb.GenerateRequest(prompt=SECRET, sampling=sampling, **fields)
    return InferenceStub(service.channel).Generate(request, metadata=list(headers.items()))


def generate_over_grpc(service, headers):
    """Returns the trailers."""
    list(call := call_generate(service, headers))
    return dict(call.trailing_metadata())


@pytest.fixture
def lines(caplog):
    """Waits for so many, and gives the fields of each. A line comes just after its reply."""

    def logged():
        return [record.getMessage() for record in caplog.records if record.name == log.__name__]

    def parse(line):
        _, request_id, *fields = shlex.split(line)
        return {"id": request_id.rstrip(":")} | dict(field.split("=", 1) for field in fields)

    def wait(count):
        wait_until(lambda: len(logged()) >= count)
        assert len(logged()) == count
        assert SECRET not in caplog.text
        return list(map(parse, logged()))

    caplog.set_level(logging.INFO, "router")
    return wait


def outcomes(found):
    return [(line["outcome"], line.get("status"), line.get("error")) for line in found]


@pytest.mark.parametrize("path", [*ROUTES, "grpc"])
def test_a_line_has_both_ids_and_the_reply_has_the_callers(service, lines, path):
    given, trace_id = 'a" outcome=failed %s \\n', "ab" * 16
    headers = {"x-request-id": given, "traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    if path == "grpc":
        returned = generate_over_grpc(service, headers)
    else:
        returned = (reply := post(service, path, ROUTES[path], headers)).headers
        assert returned["request-id"] in reply.text
    (line,) = lines(1)
    assert (returned["x-request-id"], returned["request-id"]) == (given, line["id"])
    assert (line["caller_id"], line["trace_id"]) == (given, trace_id)
    assert line["route"] == ("baton.v1.Inference/Generate" if path == "grpc" else f"POST {path}")
    assert outcomes([line]) == [("ok", "200", None)]
    assert (line["output_tokens"], line["finish"]) == ("3", "length")
    assert int(line["prompt_tokens"]) > int(line["cached_tokens"])
    assert 0 < float(line["ttft_seconds"]) <= float(line["seconds"])


@pytest.mark.parametrize("given", [b"", b"x" * 257, b"caf\xc3\xa9", b"a\tb", b"\x9b31m"])
def test_an_id_that_is_not_plain_text_is_replaced_by_ours(service, lines, given):
    reply = post(service, "/tokenize", {"prompt": SECRET}, {"x-request-id": given})
    (line,) = lines(1)
    assert (reply.status_code, reply.headers["x-request-id"]) == (200, line["id"])
    assert "caller_id" not in line


def test_two_callers_may_send_the_same_id(service, decode, lines):
    def send(_):
        return post(service, TEXT, ROUTES[TEXT], {"x-request-id": "same"}).json()

    with ThreadPoolExecutor(2) as pool, decode.gate():
        answers = pool.map(send, range(2))
        wait_until(lambda: service.router.fleet.open_requests == 2)
    first, second = answers
    assert first["id"] != second["id"]
    assert [(line["caller_id"], line["output_tokens"]) for line in lines(2)] == [("same", "3")] * 2


def test_a_refusal_is_logged_without_its_message(service, lines):
    assert SECRET in post(service, TEXT, ROUTES[TEXT] | {SECRET: 1}).text
    lines(1)
    post(service, f"/nowhere%0A%1B[2J?key={SECRET}", {})
    lines(2)
    with pytest.raises(grpc.RpcError, match=SECRET):
        list(call := call_generate(service, {"x-request-id": "mine"}, model=SECRET))
    assert dict(call.trailing_metadata())["x-request-id"] == "mine"
    assert outcomes(found := lines(3)) == [
        ("refused", "400", "InvalidRequest"),
        ("refused", "404", None),
        ("refused", "404", "UnknownModel"),
    ]
    assert found[1]["route"] == r"POST /nowhere\n\u001b[2J"


def test_a_cancel_is_logged_with_the_tokens_so_far(service, decode, lines):
    body = ROUTES[TEXT] | {"max_tokens": 4000, "stream": True}
    with httpx2.stream("POST", service.url + TEXT, json=body, **NO_TLS) as reply:
        next(reply.iter_lines())
    lines(1)
    next(call := call_generate(service, {}, max_tokens=4000))
    call.cancel()
    assert outcomes(found := lines(2)) == [("cancelled", "200", None), ("cancelled", None, None)]
    assert all(0 < int(line["output_tokens"]) < 4000 for line in found)
    wait_until(lambda: decode.held() == 0)


def test_a_stream_that_breaks_is_logged_as_failed(service, lines, monkeypatch, caplog):
    extend = Detokenizer.extend
    monkeypatch.setattr(Detokenizer, "extend", lambda s, new: 1 / 0 if s.length else extend(s, new))
    assert post(service, TEXT, ROUTES[TEXT] | {"stream": True}).status_code == 200
    assert outcomes(lines(1)) == [("failed", "500", "RequestError")]
    caplog.get_records("call").clear()


def test_polls_are_not_logged(service, lines):
    for path in ("/health", "/-/healthz", "/metrics", "/admin/workers", "/v1/models"):
        assert service.http(path).status == 200
    assert [line["route"] for line in lines(1)] == ["GET /v1/models"]


def test_a_burst_of_refusals_is_counted_and_answers_are_still_logged(service, monkeypatch, caplog):
    def counts():
        left_out = re.findall(r"(\d+) more requests got status 400", caplog.text)
        return caplog.text.count("outcome=refused"), sum(map(int, left_out))

    caplog.set_level(logging.INFO, log.__name__)
    monkeypatch.setattr(log, "REFUSALS_PER_SECOND", 2)
    for _ in range(30):
        assert service.http(TEXT, b"{").status == 400
    assert service.http(TEXT, ROUTES[TEXT]).status == 200
    wait_until(lambda: sum(counts()) == 30 and "outcome=ok" in caplog.text)
    logged, left_out = counts()
    assert logged < left_out
    service.http(TEXT, b"{")
    wait_until(lambda: counts() == (logged + 1, left_out))
