"""Every feature through real workers: split and colocated, over HTTP and gRPC."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub
from baton.vocabulary import Vocabulary
from tests.router.cluster import MODEL, Service, Worker, wait_until
from tests.router.test_http_server import MESSAGES, complete, tokens_of
from tests.router.test_output_parser import save_tokenizer_with_tags
from tests.support.oracle import TOLERANCE, assert_exact, random_prompt, reference_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

END = 2
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["celsius", "kelvin"]}, "hourly": {"type": "boolean"}},
    "required": ["unit", "hourly"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "clock"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
THINKING_TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls | default([]) | tojson }}{% endfor %}"
    "<think>\n{% if enable_thinking is false %}</think>{% endif %}"
)


@pytest.fixture(scope="module")
def colocated(loop, folder, decode):
    service = Service(loop, folder, prefill=0)
    service.set_workers(decode)
    yield service
    service.stop()


@pytest.fixture(scope="module")
def reasoning_service(loop, folder, tmp_path_factory):
    """A service whose model reasons, and has tokens for its markers. Also that of </think>."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("reasoning_service"), dirs_exist_ok=True)
    save_tokenizer_with_tags(copy)
    (copy / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    workers = [Worker(loop, role, copy) for role in ("prefill", "decode")]
    service = Service(loop, copy)
    service.set_workers(*workers)
    yield service, Vocabulary(copy, trust_remote_code=False).added["</think>"]
    service.stop()
    for worker in workers:
        worker.stop()


def chat(service, messages=MESSAGES, **options):
    return service.openai.chat.completions.create(model=MODEL, messages=messages, **options)


def chat_streamed(service, **options):
    """Joined by the openai package."""
    with service.openai.chat.completions.stream(
        model=MODEL, messages=MESSAGES, **options
    ) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": -2, "frequency_penalty": -2, "top_k": 20},
        {"repetition_penalty": 0.2},
        {"min_p": 0.9},
        {"logit_bias": {500: 10, 501: 10}},
        {"regex": "[a-f]{20}[0-9]{20}"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_has_one_effect_split_or_colocated_over_either_api(service, colocated, fields):
    prompt = random_prompt(40)
    common = {"seed": 3, "max_tokens": 24, "n": 2}
    body = {"structured_outputs": fields} if "regex" in fields else fields
    answers = []
    for salt, each in enumerate([service, colocated]):
        choices = complete(each, prompt, body | {"cache_salt": f"{fields}{salt}"}, **common).choices
        answers.append([choice.token_ids for choice in choices])
        over_grpc = each.client.sample(prompt, ignore_eos=True, **common, **fields)
        answers.append([answer.token_ids for answer in over_grpc])
    assert answers[1:] == answers[:-1]
    without = {"top_k": fields.get("top_k")}
    assert answers[0][0] != tokens_of(service, prompt=prompt, extra=without, **common)


def test_stop_tokens_wait_for_min_tokens(service):
    eager = {"logit_bias": {500: 100}, "stop_token_ids": [500]}
    assert tokens_of(service, extra=eager) == [500]
    (choice,) = complete(service, extra=eager | {"min_tokens": 4}).choices
    assert (choice.token_ids.index(500), len(choice.token_ids)) == (4, 5)
    assert choice.finish_reason == "stop"


def test_a_character_split_across_tokens_streams_whole(service):
    text = "🦀 齉ẞ"
    options = dict(logprobs=True, extra_body={"structured_outputs": {"choice": [text]}})
    pieces = [chunk.choices[0] for chunk in chat(service, stream=True, **options)]
    entries = [entry for piece in pieces for entry in piece.logprobs.content]
    assert any(entry.token.startswith("bytes:") for entry in entries)
    assert "".join(piece.delta.content for piece in pieces) == text
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == text


@pytest.mark.parametrize("length", [1, 2, 17, 50])
def test_echo_scores_every_prompt_position_cold_and_warm(service, colocated, folder, length):
    prompt = random_prompt(length, seed="echo")
    for each in (service, service, colocated):
        (choice,) = complete(
            each, prompt, echo=True, logprobs=1, max_tokens=1, temperature=0
        ).choices
        scores = choice.logprobs
        tokens = [*prompt[1:], *choice.token_ids]
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert_exact(folder, prompt[:1], tokens, scores.token_logprobs[1:], greedy=False)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        expected = reference_logprobs(folder, prompt[:1], tokens).amax(-1).tolist()
        assert best == pytest.approx(expected, abs=TOLERANCE)
        assert best[-1] == scores.token_logprobs[-1]  # lm_eval compares these for equality.
    for answer in service.client.sample(prompt, 2, prompt_logprobs=0, max_tokens=0):
        assert (answer.token_ids, answer.finish_reason) == ([], "length")
        over_grpc = [entry.logprob for entry in answer.prompt_logprobs]
        assert over_grpc == pytest.approx(scores.token_logprobs[1:-1], abs=TOLERANCE)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_puts_the_prompt_before_the_text(service, max_tokens):
    prompt = "<|im_start|>Once upon a time"
    options = dict(prompt=prompt, echo=True, logprobs=0, temperature=0, max_tokens=max_tokens)
    answer = complete(service, **options)
    (choice,) = answer.choices
    scores = choice.logprobs
    assert choice.text.startswith(prompt)
    assert (len(scores.tokens), answer.usage.completion_tokens) == (5 + max_tokens, max_tokens)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith(token, offset)
    pieces = [chunk.choices[0] for chunk in complete(service, stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [at for piece in pieces for at in piece.logprobs.text_offset] == scores.text_offset


def test_three_choices_of_two_prompts_compute_each_prompt_once(service, prefill, decode, folder):
    prompts = [random_prompt(40, seed="n"), random_prompt(23, seed="n")]
    prefill_before, decode_before = prefill.computed(), decode.computed()
    answer = complete(service, prompts, n=3, seed=5, max_tokens=6, logprobs=0)
    # Each choice feeds the last prompt token for itself.
    assert (prefill.computed() - prefill_before, decode.computed() - decode_before) == (39 + 22, 6)
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert len({tuple(choice.token_ids) for choice in answer.choices}) == 6
    for choice in answer.choices:
        scores = choice.logprobs.token_logprobs
        assert_exact(folder, prompts[choice.index // 3], choice.token_ids, scores, greedy=False)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (63, 36)
    assert usage.prompt_tokens_details.cached_tokens == 0
    assert answer.choices[3].token_ids == tokens_of(
        service, prompt=prompts[1], seed=5, max_tokens=6
    )
    wait_until(lambda: prefill.held() + decode.held() == 0)


def test_a_stop_string_ends_only_its_own_choice(service):
    options = dict(n=2, seed=11, max_tokens=12)
    first, second = complete(service, **options).choices
    stopped, other = complete(service, stop=first.text[8:20], **options).choices
    assert (stopped.text, stopped.finish_reason) == (first.text[:8], "stop")
    assert (other.text, other.finish_reason) == (second.text, "length")


def test_cached_tokens_are_reported_within_one_salt(service):
    prompt = random_prompt(70, seed="salt")

    def over_http(salt):
        usage = complete(service, prompt, {"cache_salt": salt}, max_tokens=1, n=2).usage
        return usage.prompt_tokens_details.cached_tokens

    def over_grpc(salt):
        return service.client.generate(prompt, max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert over_http("a") == over_grpc("b") == 0
    assert 64 <= over_grpc("a") < 70
    assert 64 <= over_http("b") < 70


def test_output_fits_its_schema_regex_or_choices(service):
    class Forecast(pydantic.BaseModel):
        rain: bool
        days: int = pydantic.Field(ge=1, le=7)

    answer = service.openai.chat.completions.parse(
        model=MODEL, messages=MESSAGES, response_format=Forecast, n=2, max_tokens=100
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Forecast] * 2
    (choice,) = complete(service, extra={"response_format": FORMAT}, max_tokens=100).choices
    assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", END)  # Despite ignore_eos.
    jsonschema.validate(json.loads(choice.text), SCHEMA)
    jsonschema.validate(json.loads(service.client.generate("Hi", json_schema=SCHEMA).text), SCHEMA)
    assert re.fullmatch(r"[0-9]{3}/x", service.client.generate("Hi", regex=r"^\d{3}/x$").text)
    choices = ['a "b"', "a", "c\n"]
    assert {a.text for a in service.client.sample("Hi", 4, choices=choices)} <= set(choices)
    brace = {service.client.tokenize("}")[0]: 100}
    answer = chat(service, response_format={"type": "json_object"}, logit_bias=brace, max_tokens=1)
    assert answer.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_a_schema_that_max_tokens_cuts_short_ends_in_length(service, max_tokens):
    answer = chat(service, response_format=FORMAT, max_tokens=max_tokens)
    (choice,) = answer.choices
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("length", max_tokens)
    assert '{"unit": "'.startswith(choice.message.content[:10])


def test_an_invalid_schema_is_refused_and_its_neighbours_finish(service):
    invalid = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    with ThreadPoolExecutor() as pool:
        before, bad, after = [
            pool.submit(chat, service, response_format=each) for each in (FORMAT, invalid, FORMAT)
        ]
    with pytest.raises(openai.BadRequestError, match=r"response_format: .*colour"):
        bad.result()
    for neighbour in (before, after):
        jsonschema.validate(json.loads(neighbour.result().choices[0].message.content), SCHEMA)


def test_a_named_tool_is_called_over_either_api_and_its_result_is_taken(service):
    options = dict(tools=TOOLS, tool_choice=WEATHER, seed=1)
    (choice,) = chat(service, **options).choices
    ((name, arguments),) = calls_of(choice)
    assert (name, choice.message.content, choice.finish_reason) == ("weather", None, "tool_calls")
    jsonschema.validate(json.loads(arguments), SCHEMA)
    assert calls_of(chat_streamed(service, **options).choices[0]) == [(name, arguments)]
    answer = service.client.generate(MESSAGES, **options | {"tool_choice": "weather"})
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [(name, arguments)]

    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "Sunny"}
    options = dict(tools=TOOLS, seed=1, max_tokens=5)
    follow_up = chat(service, [*MESSAGES, choice.message, result], **options)
    history = [*MESSAGES, {"role": "assistant", "tool_calls": answer.tool_calls}, result]
    assert service.client.generate(history, **options).text == follow_up.choices[0].message.content
    prompt = service.client.detokenize(service.client.tokenize(history, tools=TOOLS))
    assert arguments in prompt
    assert "Sunny" in prompt


def test_a_stop_string_inside_a_tool_call_streams_as_it_reads_whole(service):
    options = dict(tools=TOOLS, tool_choice=WEATHER, seed=1, stop='", "hou')
    for answer in (chat(service, **options), chat_streamed(service, **options)):
        ((_, arguments),) = calls_of(answer.choices[0])
        assert arguments in ('{"unit": "celsius', '{"unit": "kelvin')
        assert answer.choices[0].finish_reason == "stop"


def test_required_calls_follow_the_reasoning_as_indexed_deltas(reasoning_service):
    service, end_of_thought = reasoning_service
    bias = {end_of_thought: 11, END: -100}
    options = dict(tools=TOOLS, tool_choice="required", seed=1, max_tokens=150, logit_bias=bias)
    (whole,) = chat(service, **options).choices
    (streamed,) = chat_streamed(service, **options).choices
    assert whole.message.reasoning == whole.message.reasoning_content == streamed.message.reasoning
    assert calls_of(whole) == calls_of(streamed)
    assert len({call.id for call in whole.message.tool_calls}) == len(calls_of(whole)) > 1
    for name, arguments in calls_of(whole)[:-1]:
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "weather" else {"const": {}})

    request = pb.GenerateRequest(
        messages=MESSAGES,
        tools=[{"name": "weather", "parameters": json.dumps(SCHEMA)}, {"name": "clock"}],
        tool_choice="required",
        parallel_tool_calls=False,
        sampling={"seed": 1, "logit_bias": bias},
    )
    responses = list(InferenceStub(service.channel).Generate(request))
    pieces = [piece for response in responses for piece in response.tool_calls]
    assert "".join(response.reasoning for response in responses) == whole.message.reasoning
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == calls_of(whole)[0]
    assert responses[-1].finish_reason == pb.FINISH_REASON_TOOL_CALLS


@pytest.mark.parametrize("thinks", [True, False])
def test_a_schema_applies_after_the_reasoning(reasoning_service, thinks):
    service, end_of_thought = reasoning_service
    answer = service.client.generate(
        MESSAGES, json_schema=SCHEMA, seed=2, logit_bias={end_of_thought: 11},
        chat_template_kwargs={"enable_thinking": thinks},
    )  # fmt: skip
    assert bool(answer.reasoning) == thinks
    jsonschema.validate(json.loads(answer.text), SCHEMA)
