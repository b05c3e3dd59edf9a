"""The gRPC API's messages, checked by the same rules as HTTP bodies."""

from collections.abc import Iterable, Sized
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from pydantic import Field

from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import Logprobs
from router.protocol.conversation import MAX_MESSAGES, Chat, ChatFields
from router.protocol.errors import InvalidRequest
from router.protocol.request import (
    CandidateCount,
    Constraint,
    Delta,
    GenerationRequest,
    Regex,
    Salt,
    Sampling,
)
from router.protocol.schema import MAX_VALUES, JsonObject, Schema

M = TypeVar("M", bound=Message)

_CHAT_FIELDS = tuple(ChatFields.model_fields)
_CONSTRAINTS: dict[str, Any] = {
    "json_schema": "json",
    "regex": "regex",
    "choices": "choice",
    "grammar": "grammar",
}


class _Sampling(Sampling):
    logprobs: CandidateCount | None = None
    prompt_logprobs: CandidateCount | None = None


class _Fields(Schema):
    """The parts of a request that protobuf's types don't check."""

    sampling: _Sampling
    json_schema: JsonObject = None
    regex: Regex | None = None
    grammar: Regex | None = None
    choices: list[str] = Field(default_factory=list)
    cache_salt: Salt = ""


def decode(kind: type[M], body: bytes) -> M:
    try:
        message = kind.FromString(body)
    except DecodeError:
        raise InvalidRequest("request", f"isn't a valid {kind.DESCRIPTOR.name}") from None
    _given(message, "request")
    return message


def read_generate(body: bytes) -> GenerationRequest:
    message = decode(pb.GenerateRequest, body)
    given = _given(message, "request")
    names = given.keys() & {"prompt", "token_ids", "messages"}
    if len(names) != 1:
        raise InvalidRequest("prompt", "give exactly one of prompt, token_ids and messages")
    (name,) = names
    sampling = _given(message.sampling, "sampling") | {
        "stop": list(message.sampling.stop),
        "stop_token_ids": list(message.sampling.stop_token_ids),
        "logit_bias": dict(message.sampling.logit_bias),
        "bad_words": list(message.sampling.bad_words),
        "allowed_token_ids": list(message.sampling.allowed_token_ids) or None,
    }
    fields = _Fields.parse(
        {field: given.get(field) for field in _Fields.model_fields}
        | {"sampling": sampling, "choices": list(message.choices)}
    )
    constraints = [
        Constraint(field, kind, getattr(fields, field))
        for field, kind in _CONSTRAINTS.items()
        if field in given
    ]
    if len(constraints) > 1:
        raise InvalidRequest(constraints[1].field, f"can't be given with {constraints[0].field}")
    return GenerationRequest(
        model=message.model,
        prompts=[_chat(given) or given[name]],
        sampling=fields.sampling,
        logprobs=fields.sampling.logprobs,
        prompt_logprobs=fields.sampling.prompt_logprobs,
        echo=fields.sampling.prompt_logprobs is not None,
        constraint=constraints[0] if constraints else None,
        cache_salt=fields.cache_salt,
        prompt_field=name,
        sampling_prefix="sampling.",
    )


def read_tokenize(body: bytes) -> tuple[str | Chat, bool]:
    """What to tokenize, and whether to add special tokens."""
    given = _given(decode(pb.TokenizeRequest, body), "request")
    if ("prompt" in given) == ("messages" in given):
        raise InvalidRequest("prompt", "give exactly one of prompt and messages")
    special = given.pop("add_special_tokens", True) if "prompt" in given else False
    return _chat(given) or given["prompt"], special


def write_delta(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids, index=delta.index)
    if delta.reasoning:
        response.reasoning = delta.reasoning
    for call in delta.calls:
        response.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments=call.arguments
        )
    if delta.logprobs:
        _write_logprobs(delta.logprobs, response.logprobs)
    if delta.echo:
        _write_logprobs(delta.echo.logprobs, response.prompt_logprobs)
    if delta.finish_reason:
        response.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.upper()}")
    if delta.last:
        response.usage.prompt_tokens = delta.usage.prompt_tokens
        response.usage.completion_tokens = delta.usage.completion_tokens
        response.usage.cached_tokens = delta.usage.cached_tokens
    return response


def _write_logprobs(entries: Iterable[Logprobs], target: Any) -> None:
    for entry in entries:
        top = target.add(logprob=entry.logprob).top
        for token, logprob in zip(entry.top_token_ids, entry.top_logprobs, strict=True):
            top.add(token_id=token, logprob=logprob)


def _chat(given: dict[str, Any]) -> Chat | None:
    fields = {name: given[name] for name in _CHAT_FIELDS if name in given}
    if "messages" not in fields:
        if fields:
            raise InvalidRequest(min(fields), "goes with messages")
        return None
    if sum(len(message.tool_calls) for message in fields["messages"]) > MAX_VALUES // 8:
        raise InvalidRequest("messages", f"hold more than {MAX_VALUES // 8} tool calls")
    fields["messages"] = list(map(_turn, fields["messages"]))
    fields["tools"] = [{"function": _given(tool, "tools")} for tool in fields.get("tools", ())]
    if (choice := fields.get("tool_choice", "auto")) not in ("auto", "none", "required"):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
    return ChatFields.parse(fields).to_chat()


def _turn(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [_given(call, "messages") for call in message.tool_calls]
    tool_calls = [
        {"id": call.get("id"), "function": {key: call.get(key) for key in ("name", "arguments")}}
        for call in calls
    ]
    return _given(message, "messages") | {"content": message.content, "tool_calls": tool_calls}


def _given(message: Message, name: str) -> dict[str, Any]:
    if unknown := UnknownFieldSet(message):
        raise InvalidRequest(name, f"field number {unknown[0].field_number} isn't supported")
    fields = message.ListFields()
    for field, value in fields:  # Two bytes can become a Python object, so count them first.
        most = MAX_MESSAGES if field.message_type else MAX_VALUES
        if isinstance(value, Sized) and not isinstance(value, str) and len(value) > most:
            raise InvalidRequest(field.name, "has too many entries")
    return {field.name: value for field, value in fields}
