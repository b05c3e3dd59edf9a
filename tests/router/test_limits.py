"""One large request costs the others little, and a stopping service still describes itself."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from baton.sampling.grammar import GrammarError, Grammars
from baton.v1 import inference_pb2 as pb
from router import server
from router.api import http_server
from router.api.grpc_messages import read_generate
from router.api.openai_requests import ChatBody
from router.preparation import MAX_PROMPT_CHARS
from router.protocol.conversation import Function
from router.protocol.errors import InvalidRequest, Unavailable
from router.protocol.schema import MAX_VALUES
from router.text.constraints import build_grammar
from router.text.formats.base import OutputFormat
from router.text.tokenizer import Tokenizer
from router.text.tool_formats import TOOL_FORMATS
from tests.router.cluster import MODEL, PATIENCE_SECONDS


def error_of(service, path, body=None):
    status, text = service.http(path, body)
    return status, json.loads(text)["error"]["message"]


@pytest.mark.parametrize("piece", [b"1,", b"[", b"{"])
def test_too_many_values_are_refused_before_they_are_parsed(service, piece):
    status, message = error_of(service, "/v1/completions", b'{"prompt":[' + piece * MAX_VALUES)
    assert (status, f"more than {MAX_VALUES} values" in message) == (400, True)


def test_grpc_counts_entries_before_it_converts_them(service):
    with pytest.raises(grpc.RpcError, match="token_ids: has too many"):
        service.client.detokenize([1] * (MAX_VALUES + 1))
    calls = pb.GenerateRequest(messages=[{"tool_calls": [{}] * 1000}]).SerializeToString()
    for body, problem in [
        (pb.GenerateRequest(messages=[{}]).SerializeToString() * 20_000, "messages: has too many"),
        (pb.GenerateRequest(json_schema="," * (MAX_VALUES + 1), prompt="a"), "more than .* values"),
        (calls * 300, "messages: hold more than"),
    ]:
        with pytest.raises(InvalidRequest, match=problem):
            read_generate(body if isinstance(body, bytes) else body.SerializeToString())


def test_a_request_with_a_great_many_faults_has_few_of_them_described():
    many = dict.fromkeys(map(str, range(5000)), "a")
    for fields in [
        many,
        {"logit_bias": many},
        {"messages": [{}] * 5000},
        {"tools": [{}] * 1000},
        {"messages": [{"role": "assistant", "tool_calls": [{}] * 1000}]},
        {"structured_outputs": {"choice": [1] * 5000}},
    ]:
        with pytest.raises(ValueError, match=r"^[12] validation error"):
            ChatBody.model_validate({"messages": []} | fields)


def test_the_tokenizer_routes_refuse_what_they_cant_honour(service):
    text = "a" * (MAX_PROMPT_CHARS + 1)
    for body, problem in [
        ({"prompt": text}, "prompt: is longer"),
        ({"messages": [{"role": "user", "content": text}]}, "messages: is longer"),
        ({"prompt": "a", "tools": [{"function": {"name": "f"}}]}, "tools: goes with"),
        ({"prompt": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs: goes with"),
    ]:
        status, message = error_of(service, "/tokenize", body)
        assert (status, message[: len(problem)]) == (400, problem)


def test_the_tokenizers_queue_is_bounded(new_service, monkeypatch):
    service = new_service(max_num_queued_reqs=1)
    entered, released = threading.Event(), threading.Event()

    def held_up(self, text):
        entered.set()
        assert released.wait(PATIENCE_SECONDS)
        return [1]

    monkeypatch.setattr(Tokenizer, "encode_prompt", held_up)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(service.http, "/tokenize", {"prompt": "a" * 2000})
        assert entered.wait(PATIENCE_SECONDS)
        long, short = (service.http("/detokenize", {"tokens": [5] * n}).status for n in (2000, 2))
        released.set()
    assert (first.result().status, long, short) == (200, 429, 200)
    assert service.http("/detokenize", {"tokens": [5] * 2000}).status == 200


def test_a_large_answer_is_written_off_the_loop_choice_by_choice(service, monkeypatch):
    encode, pieces = http_server._encode, []

    def watched(content):
        text = encode(content)
        pieces.append((threading.current_thread().name, len(text)))
        return text

    monkeypatch.setattr(http_server, "_encode", watched)
    body = {"prompt": "word " * 400, "echo": True, "n": 3, "max_tokens": 1}
    _, text = service.http("/v1/completions", body)
    assert [choice["index"] for choice in json.loads(text)["choices"]] == [0, 1, 2]
    assert all(name.startswith("asyncio") and size < len(text) / 2 for name, size in pieces)
    assert pieces


def test_a_stopping_service_still_lists_its_model_and_tokenizes(service, monkeypatch):
    def stopping(_):
        raise Unavailable("the service is stopping")

    monkeypatch.setattr(service.router.fleet, "limits", stopping)
    (model,) = service.openai.models.list()
    assert (model.id, model.max_model_len, service.client.get_model().name) == (MODEL, None, MODEL)
    tokens = json.loads(service.http("/tokenize", {"prompt": "Hello"}).text)["tokens"]
    assert service.client.detokenize(tokens) == "Hello"
    assert error_of(service, "/v1/completions", {"prompt": "a"}) == (503, "the service is stopping")


def test_a_failing_admin_route_doesnt_blame_the_client(new_service, monkeypatch):
    async def fail(_):
        raise HTTPException(503, "no answer")

    monkeypatch.setattr(server, "worker_routes", lambda _: [Route("/fail", fail)])
    status, text = new_service().http("/admin/fail")
    assert (status, json.loads(text)["error"]["type"]) == (503, "server_error")


def test_a_refused_grpc_call_has_a_request_id(new_service):
    client = new_service(api_key="sesame").client
    with pytest.raises(grpc.RpcError) as caught:
        client.get_model()
    assert len(dict(caught.value.trailing_metadata())["x-request-id"]) == 32


@pytest.mark.parametrize("choices", ["yes", []])
def test_the_client_refuses_choices_that_protobuf_would_misread(service, choices):
    with pytest.raises(ValueError, match="choices must be a list"):
        service.client.generate("Hello", choices=choices, max_tokens=1)


def test_a_long_chain_of_references_overflows_no_stack(service):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 1}}
    schema = {"$defs": links, "$ref": "#/$defs/0"}
    assert service.client.generate("Hello", json_schema=schema, max_tokens=4).text == "1"


def test_a_grammar_that_is_slow_to_compile_is_refused_first(service):
    pattern = "a" * 16_385
    names = list(map(str, range(5001)))
    wide = {"properties": {name: {} for name in names}}
    for fields, problem in [
        ({"structured_outputs": {"regex": pattern}}, "of patterns"),
        ({"structured_outputs": {"json": {"anyOf": [{"pattern": pattern}]}}}, "of patterns"),
        ({"structured_outputs": {"json": {"patternProperties": {pattern: {}}}}}, "of patterns"),
        ({"structured_outputs": {"json": {"items": wide}}}, "5000 properties"),
        ({"structured_outputs": {"json": {"required": names}}}, "5000 properties"),
    ]:
        status, message = error_of(service, "/v1/completions", {"prompt": "a"} | fields)
        assert (status, message[-len(problem) :]) == (400, problem)
    function = Function(name="f", strict=True, parameters=wide)
    with pytest.raises(InvalidRequest, match="tools: has more than 5000"):
        build_grammar(None, OutputFormat("never", TOOL_FORMATS["hermes"], {"f": function}), [], {})


def test_a_grammar_that_a_worker_refuses_is_blamed_on_its_own_field(service, monkeypatch):
    def refuse(*_):
        raise GrammarError("is too costly")

    monkeypatch.setattr(Grammars, "matcher", refuse)
    body = {"prompt": "a", "structured_outputs": {"regex": "b"}}
    expected = (400, "structured_outputs.regex: is too costly")
    assert error_of(service, "/v1/completions", body) == expected
