"""Deltas, written as the events of Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

from router.api.dialects.base import Json, named_event
from router.api.dialects.blocks import AnswerBlock, BlockDialect
from router.api.dialects.messages_body import MessagesBody, signature
from router.protocol.errors import ContextLengthExceeded, RequestError
from router.protocol.request import Delta, Usage
from router.protocol.schema import check_object

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessagesDialect(BlockDialect):
    """A call is sent once it is whole: its input must be an object, and the model's may not be."""

    body_class = MessagesBody
    body: MessagesBody

    def __init__(self, body: MessagesBody, request_id: str, model: str) -> None:
        super().__init__(body, request_id, model)
        self._index = 0
        self._called = False

    def start(self, delta: Delta) -> Iterator[Json]:
        message: Json = {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(delta.usage),
        }
        yield {"type": "message_start", "message": message}

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._start(type="thinking", thinking="", signature="")
        elif block.kind == "text":
            yield self._start(type="text", text="")

    def extend(self, block: AnswerBlock, piece: str) -> Iterator[Json]:
        if block.kind == "reasoning" and not self.body.omits_thinking:
            yield self._delta(type="thinking_delta", thinking=piece)
        elif block.kind == "text":
            yield self._delta(type="text_delta", text=piece)

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            omitted = block.text if self.body.omits_thinking else ""
            yield self._delta(type="signature_delta", signature=signature(omitted))
        elif block.kind == "call":
            yield from self._call(block)
        yield {"type": "content_block_stop", "index": self._index}
        self._index += 1

    def finish(self, delta: Delta) -> Iterator[Json]:
        ending = {"stop_reason": self._stop_reason(delta), "stop_sequence": delta.stop_string}
        yield {"type": "message_delta", "delta": ending, "usage": _usage(delta.usage)}
        yield {"type": "message_stop"}

    def gather(self, events: Iterable[Json]) -> Json:
        message: Json = {}
        pieces = defaultdict[tuple[int, str], list[str]](list)
        for event in events:
            match event["type"]:
                case "message_start":
                    message = event["message"]
                case "content_block_start":
                    message["content"].append(event["content_block"])
                case "content_block_delta":
                    (key,) = event["delta"].keys() - {"type"}
                    pieces[event["index"], key].append(event["delta"][key])
                case "message_delta":
                    message |= event["delta"] | {"usage": event["usage"]}
        for (index, key), texts in pieces.items():
            text = "".join(texts)
            field = {"input": json.loads(text)} if key == "partial_json" else {key: text}
            message["content"][index] |= field
        return message

    def error_events(self, error: RequestError) -> bytes:
        return named_event(error_response(error, self.request_id))

    def _call(self, block: AnswerBlock) -> Iterator[Json]:
        try:
            arguments = check_object(block.text or ("" if block.cut else "{}"))
        except ValueError:
            yield self._start(type="text", text="")
            yield self._delta(type="text_delta", text=f"{block.name} {block.text}")
        else:
            self._called = True
            yield self._start(type="tool_use", id=block.call_id, name=block.name, input={})
            text = json.dumps(arguments, ensure_ascii=False)
            yield self._delta(type="input_json_delta", partial_json=text)

    def _stop_reason(self, delta: Delta) -> str:
        if delta.finish_reason == "length":
            at_limit = delta.usage.completion_tokens == self.body.max_tokens
            return "max_tokens" if at_limit else "model_context_window_exceeded"
        if delta.stop_string:
            return "stop_sequence"
        return "tool_use" if self._called else "end_turn"

    def _start(self, **block: object) -> Json:
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def error_response(error: RequestError, request_id: str) -> Json:
    otherwise = "invalid_request_error" if error.http_status < 500 else "api_error"
    # Clients look for these words, and then compact their history.
    cue = "prompt is too long: " if isinstance(error, ContextLengthExceeded) else ""
    details = {"type": _ERROR_TYPES.get(error.http_status, otherwise), "message": f"{cue}{error}"}
    return {"type": "error", "error": details, "request_id": request_id}


def _usage(usage: Usage) -> Json:
    """Here the input leaves out what was cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
