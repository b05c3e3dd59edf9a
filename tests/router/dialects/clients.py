"""One question in each dialect, through its SDK. Every reply must fit the SDK's types strictly."""

import json
from typing import NamedTuple

import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.router.cluster import MODEL

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SYSTEM, QUESTION = "Be brief.", "Is it warm in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Tromsø"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_ABOUT = {"name": "weather", "description": "Today's weather."}
CHAT_TOOL = {"type": "function", "function": _ABOUT | {"parameters": CITY}}
RESPONSES_TOOL = {"type": "function", "parameters": CITY} | _ABOUT
MESSAGES_TOOL = _ABOUT | {"input_schema": CITY}
BODIES = {
    RESPONSES: {"input": QUESTION, "max_output_tokens": 200},
    MESSAGES: {"messages": ASKED, "max_tokens": 200},
}
_ECHOED = {"store", "namespace"}
"""Fields of a request, or of its choice of tool, that the types of a reply lack."""
_WHOLE = {RESPONSES: Response, MESSAGES: Message}
_EVENTS = {
    RESPONSES: pydantic.TypeAdapter(ResponseStreamEvent),
    MESSAGES: pydantic.TypeAdapter(RawMessageStreamEvent),
}


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list
    prompt_tokens: int
    output_tokens: int


def ask_chat(service, streamed, limit=200):
    options = dict(model=MODEL, temperature=0, max_tokens=limit, tools=[CHAT_TOOL])
    options["messages"] = [{"role": "system", "content": SYSTEM}, *ASKED]
    completions = service.openai.chat.completions
    if streamed:
        with completions.stream(stream_options={"include_usage": True}, **options) as stream:
            list(stream)
            reply = stream.current_completion_snapshot
    else:
        reply = completions.create(**options)
    message, usage = reply.choices[0].message, reply.usage
    functions = [call.function for call in message.tool_calls or []]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    texts = getattr(message, "reasoning", ""), message.content or ""
    return Answer(*texts, calls, usage.prompt_tokens, usage.completion_tokens)


def ask_responses(service, streamed, limit=200):
    options = dict(model=MODEL, temperature=0, max_output_tokens=limit, tools=[RESPONSES_TOOL])
    options |= dict(instructions=SYSTEM, input=QUESTION)
    if streamed:
        with service.openai.responses.stream(**options) as stream:
            events = list(stream)
        reply = events[-1].response
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    else:
        reply = service.openai.responses.create(**options)
    items, usage = reply.output, reply.usage
    reasoning = "".join(item.content[0].text for item in items if item.type == "reasoning")
    calls = [(i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"]
    return Answer(reasoning, reply.output_text, calls, usage.input_tokens, usage.output_tokens)


def ask_messages(service, streamed, limit=200):
    options = dict(model=MODEL, max_tokens=limit, tools=[MESSAGES_TOOL])
    options |= dict(system=SYSTEM, messages=ASKED, extra_body={"temperature": 0})
    if streamed:
        with service.anthropic.messages.stream(**options) as stream:
            reply = stream.get_final_message()
    else:
        reply = service.anthropic.messages.create(**options)
    blocks, usage = reply.content, reply.usage
    return Answer(
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, block.input) for block in blocks if block.type == "tool_use"],
        usage.input_tokens + usage.cache_read_input_tokens,
        usage.output_tokens,
    )


def post(service, path, **fields):
    """The whole reply, as JSON."""
    status, text = service.http(path, BODIES[path] | fields)
    assert status == 200, text
    _check_known(_WHOLE[path].model_validate_json(text, strict=True))
    return json.loads(text)


def read_events(text):
    events = []
    for record in text.removesuffix("\n\n").split("\n\n"):
        if not record.startswith(":"):
            name, data = record.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def stream(service, path, **fields):
    """Its events, as JSON."""
    status, text = service.http(path, BODIES[path] | fields | {"stream": True})
    assert status == 200, text
    events = read_events(text)
    for event in events:
        _check_known(_EVENTS[path].validate_json(json.dumps(event), strict=True))
    return events


def refusal(service, path, **fields):
    """The message of a 400."""
    status, text = service.http(path, BODIES[path] | fields)
    assert status == 400, text
    return json.loads(text)["error"]["message"]


def _check_known(value):
    """The SDKs keep fields that they don't know, such as one that we misspell."""
    if isinstance(value, pydantic.BaseModel):
        assert value.model_extra.keys() <= _ECHOED, value
        value = [getattr(value, name) for name in type(value).model_fields]
    if isinstance(value, list):
        for each in value:
            _check_known(each)
