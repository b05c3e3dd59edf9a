import json

import pydantic
import pytest

from tests.router.cluster import MODEL
from tests.router.dialects.clients import (
    ASKED,
    RESPONSES,
    RESPONSES_TOOL,
    post,
    refusal,
    stream,
)
from tests.router.dialects.scripted import call, thought

FIND = {"type": "function", "name": "find"}
SPACES = [
    {"type": "namespace", "name": "mail", "description": "The inbox.", "tools": [FIND]},
    {"type": "namespace", "name": "files", "description": "", "tools": [FIND, RESPONSES_TOOL]},
]
BRIEF = {"reasoning": {"effort": "none"}}


def test_events_come_in_order_and_add_up_to_the_whole_reply(service, script):
    script.answer = thought("Look.") + "One moment.\n" + call("weather", city="Oslo")
    events = stream(service, RESPONSES, tools=[RESPONSES_TOOL])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    assert [name for name in names if not name.endswith(".delta")] == [
        "created", "in_progress",
        "output_item.added", "content_part.added", "reasoning_text.done", "content_part.done",
        "output_item.done",
        "output_item.added", "content_part.added", "output_text.done", "content_part.done",
        "output_item.done",
        "output_item.added", "function_call_arguments.done", "output_item.done",
        "completed",
    ]  # fmt: skip
    final = events[-1]["response"]
    texts = ["Look.", "One moment.", '{"city": "Oslo"}']
    for index, (item, text) in enumerate(zip(final["output"], texts, strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == text
        assert own[-1]["item"] == item
    encode, usage = script.tokenizer.encode, final["usage"]
    assert usage["output_tokens"] == len(encode(script.answer)) + 1
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(encode("<think>\nLook."))
    assert usage["total_tokens"] == len(script.jobs[0].prompt) + usage["output_tokens"]


def test_a_reply_sent_back_continues_the_tokens_of_its_turn(service, script):
    script.answer = thought("Look.") + "One moment.\n" + call("weather", city="Oslo")
    options = dict(model=MODEL, tools=[RESPONSES_TOOL], include=["reasoning.encrypted_content"])
    output = service.openai.responses.create(input=ASKED, **options).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Mild"}
    reply = service.openai.responses.create(input=[*ASKED, *output, result], **options)
    first, second = script.prompts
    assert second.startswith(first + script.answer)
    assert "<tool_response>\nMild\n</tool_response>" in second
    assert reply.usage.input_tokens_details.cached_tokens > len(script.jobs[0].prompt)


def test_two_namespaces_can_share_a_functions_name(service, script):
    script.answer = "\n".join([call("files__find"), call("mail__find"), call("weather")])
    output = post(service, RESPONSES, tools=SPACES)["output"]
    called = [(item["namespace"], item["name"]) for item in output]
    assert called == [("files", "find"), ("mail", "find"), ("files", "weather")]
    for listed in ('"name": "mail__find"', '"name": "files__find"', "The inbox."):
        assert listed in script.prompts[0]
    post(service, RESPONSES, tools=SPACES, input=[*ASKED, *output[:2]])
    assert f"{call('files__find')}\n{call('mail__find')}" in script.prompts[1]


def test_a_choice_can_name_a_namespaces_function(service):
    named = FIND | {"namespace": "files"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    for choice in (named, allowed):
        options = dict(tools=SPACES, tool_choice=choice, parallel_tool_calls=False)
        (item,) = post(service, RESPONSES, **options, **BRIEF)["output"]
        assert (item["namespace"], item["name"]) == ("files", "find")
    assert "exactly one" in refusal(service, RESPONSES, tools=SPACES, tool_choice=FIND)


def test_the_sdk_parses_structured_output(service):
    class Verdict(pydantic.BaseModel):
        warm: bool

    reply = service.openai.responses.parse(model=MODEL, input=ASKED, text_format=Verdict, **BRIEF)
    assert isinstance(reply.output_parsed, Verdict)


def test_a_cut_answer_is_incomplete_and_can_be_sent_back(service, script):
    script.answer = thought("Look.") + call("weather", city="Oslo")
    length = len(script.tokenizer.encode(script.answer))
    for limit in range(1, length, 4):
        options = dict(tools=[RESPONSES_TOOL], max_output_tokens=limit)
        last = stream(service, RESPONSES, **options)[-1]
        reply = last["response"]
        assert (last["type"], reply["status"]) == ("response.incomplete", "incomplete")
        assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
        assert [item["status"] for item in reply["output"][-1:]] in ([], ["incomplete"])
        options["max_output_tokens"] = 1
        post(service, RESPONSES, input=[*ASKED, *reply["output"], *ASKED], **options)


def test_an_answer_of_nothing_is_an_empty_message(service, script):
    script.answer = thought("Nothing to add.")
    reasoning, message = post(service, RESPONSES)["output"]
    assert (reasoning["type"], message["content"][0]["text"]) == ("reasoning", "")


def parts(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("fields", "start", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0", "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "'web_search'"),
        ({"tools": [SPACES[0] | {"tools": [{"type": "custom"}]}]}, "tools.0", "'custom'"),
        ({"tools": [FIND | {"allowed_callers": ["programmatic"]}]}, "tools.0", "direct"),
        ({"tools": [SPACES[0] | {"tools": [FIND] * 600}] * 2}, "tools", "more than 1024"),
        ({"tools": [FIND, FIND]}, "tools", "same name"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "no hosted tools"),
        ({"input": parts({"type": "input_image"})}, "input.0", "only the model's text"),
        ({"input": [ASKED[0] | {"tool_calls": [{}]}]}, "input.0", "function_call item"),
        ({"input": []}, "input", "empty"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm", "support"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"n": 2}, "n", "1"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_what_cant_be_done_is_refused_by_name(service, fields, start, cause):
    message = refusal(service, RESPONSES, **fields)
    assert message.startswith(start)
    assert cause in message
