import asyncio
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import baton
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.router.cluster import MAX_MODEL_LEN, MODEL, NO_PROXY, wait_until
from tests.support.oracle import assert_exact, random_prompt

GENERATE = "/baton.v1.Inference/Generate"
MESSAGES = [{"role": "user", "content": "Hello"}]


def test_a_client_that_has_only_reflection_can_generate(service):
    database = ProtoReflectionDescriptorDatabase(service.channel)
    assert {"baton.v1.Inference", "grpc.health.v1.Health"} <= set(database.get_services())
    pool = descriptor_pool.DescriptorPool(database)
    method = pool.FindServiceByName("baton.v1.Inference").methods_by_name["Generate"]
    request = json_format.Parse(
        '{"prompt":"Hello","sampling":{"max_tokens":8,"temperature":0}}',
        message_factory.GetMessageClass(method.input_type)(),
    )
    parse = message_factory.GetMessageClass(method.output_type).FromString
    *early, last = map(parse, service.channel.unary_stream(GENERATE)(request.SerializeToString()))
    assert not any(each.finish_reason or each.HasField("usage") for each in early)
    assert last.finish_reason == pb.FINISH_REASON_LENGTH
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (1, 8)
    assert sum(len(each.token_ids) for each in [*early, last]) == 8


def test_the_client_is_exact(service, folder):
    prompt = random_prompt(33)
    answer = service.client.generate(prompt, max_tokens=8, temperature=0, logprobs=2)
    assert_exact(folder, prompt, answer.token_ids, [entry.logprob for entry in answer.logprobs])
    assert [entry.top[0].token_id for entry in answer.logprobs] == answer.token_ids
    assert (answer.finish_reason, answer.usage.prompt_tokens) == ("length", 33)


def test_http_and_grpc_give_the_same_answer(service):
    options = dict(max_tokens=12, seed=-3, temperature=0.8, top_p=0.9)
    chat = service.openai.chat.completions.create(model=MODEL, messages=MESSAGES, **options)
    text = chat.choices[0].message.content
    assert service.client.generate(MESSAGES, **options).text == text
    assert "".join(piece.text for piece in service.client.stream(MESSAGES, **options)) == text
    stopped = service.client.generate(MESSAGES, stop=text[20:26], **options)
    assert (stopped.text, stopped.finish_reason) == (text[:20], "stop")


def test_the_async_client_agrees_with_the_blocking_one(service):
    async def generate_all():
        async with baton.AsyncClient(service.address) as client:
            assert await client.detokenize(await client.tokenize("Hi there")) == "Hi there"
            assert (await client.get_model()).name == MODEL
            calls = [client.generate("Hello", max_tokens=6, seed=seed) for seed in range(3)]
            return await asyncio.gather(*calls)

    expected = [service.client.generate("Hello", max_tokens=6, seed=seed) for seed in range(3)]
    assert service.loop.run(generate_all()) == expected


def test_by_default_the_output_fills_the_context(service):
    answer = service.client.generate(random_prompt(MAX_MODEL_LEN - 20), ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (20, "length")


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("prompt", {}),
        ("prompt", {"prompt": "a", "token_ids": [1]}),
        ("token_ids", {"token_ids": [2**32 - 1]}),
        ("token_ids", {"token_ids": [40_000] * 2_000_000}),
        ("messages.0.role", {"messages": [{"content": "Hello"}]}),
        ("sampling.max_tokens", {"prompt": "a", "sampling": {"max_tokens": 0}}),
        ("sampling.max_tokens", {"prompt": "a", "sampling": {"max_tokens": MAX_MODEL_LEN}}),
        ("sampling.temperature", {"prompt": "a", "sampling": {"temperature": float("nan")}}),
        ("sampling.top_p", {"prompt": "a", "sampling": {"top_p": 0}}),
        ("sampling.logprobs", {"prompt": "a", "sampling": {"logprobs": 21}}),
        ("sampling.stop.1", {"prompt": "a", "sampling": {"stop": ["a", ""]}}),
        ("sampling.n", {"prompt": "a", "sampling": {"n": 0}}),
        ("sampling.logit_bias", {"prompt": "a", "sampling": {"logit_bias": {49_280: 1}}}),
        ("sampling.min_tokens", {"prompt": "a", "sampling": {"min_tokens": 3, "max_tokens": 2}}),
        ("json_schema", {"prompt": "a", "json_schema": '{"type": "colour"}'}),
        ("json_schema", {"prompt": "a", "json_schema": "[" * 10**5}),
        ("choices", {"prompt": "a", "regex": "a", "choices": ["a"]}),
        ("tools", {"prompt": "a", "tools": [{"name": "f"}]}),
        ("tool_choice", {"messages": MESSAGES, "tools": [{"name": "f"}], "tool_choice": "g"}),
    ],
)
def test_a_bad_field_is_named(service, field, fields):
    with pytest.raises(grpc.RpcError) as caught:
        next(InferenceStub(service.channel).Generate(pb.GenerateRequest(**fields)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.details().startswith(f"{field}: ")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (b"\x0a\x01\xff", "isn't a valid GenerateRequest"),  # A prompt that isn't UTF-8.
        (b"\x0a\x01a\x22\x03\xf8\x07\x03", "sampling: field number 127"),
    ],
)
def test_a_request_that_the_server_cant_read_is_refused(service, body, problem):
    with pytest.raises(grpc.RpcError, match=problem) as caught:
        next(service.channel.unary_stream(GENERATE)(body))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_client_that_stops_reading_stalls_nobody_and_leaves_quietly(service, decode):
    tiny_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    request = pb.GenerateRequest(prompt="Hello", sampling={"ignore_eos": True, "logprobs": 20})
    with grpc.insecure_channel(service.address, [*tiny_window, NO_PROXY]) as channel:
        calls = [InferenceStub(channel).Generate(request) for _ in range(8)]
        for call in calls:
            next(call)
        assert len(service.client.generate("Hi", max_tokens=40, ignore_eos=True).token_ids) == 40
    wait_until(lambda: decode.held() == 0)


def test_an_unknown_model_is_not_found(service):
    request = pb.GenerateRequest(prompt="Hello", model="é" * 100_000)
    with pytest.raises(grpc.RpcError) as caught:
        next(InferenceStub(service.channel).Generate(request))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import baton", {"torch", "grpc", "google.protobuf", "pydantic"}),
        ("from baton import AsyncClient, Client", {"torch", "pydantic"}),
        ("import router.server", {"torch", "ray", "nixl"}),
    ],
)
def test_imports_stay_light(code, unwanted):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, text=True).split())
