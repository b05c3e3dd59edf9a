"""Deltas, written as the events of OpenAI's Responses API."""

import time
from collections import deque
from collections.abc import Iterable, Iterator

from router.api.dialects.base import Json, named_event
from router.api.dialects.blocks import AnswerBlock, BlockDialect
from router.api.dialects.responses_body import ResponsesBody
from router.api.openai_replies import error_object
from router.protocol.errors import RequestError
from router.protocol.request import Delta, Usage

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class ResponsesDialect(BlockDialect):
    body_class = ResponsesBody
    body: ResponsesBody

    def __init__(self, body: ResponsesBody, request_id: str, model: str) -> None:
        super().__init__(body, request_id, model)
        self._output: list[Json] = []
        self._count = 0
        choice = body.tool_choice.model_dump(exclude_defaults=True)
        if choice["type"] == "allowed_tools":
            choice.setdefault("mode", "auto")
        self._head = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions,
            "tools": [tool.model_dump() for tool in body.tools],
            "tool_choice": choice if len(choice) > 1 else choice["type"],
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def start(self, delta: Delta) -> Iterator[Json]:
        yield self._state("created", "in_progress")
        yield self._state("in_progress", "in_progress")

    def open(self, block: AnswerBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress", [])
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=_part(block))

    def extend(self, block: AnswerBlock, piece: str) -> Iterator[Json]:
        name = f"{_TEXT_EVENTS[block.kind]}.delta"
        yield self._within(block, name, delta=piece, **_no_logprobs(block))

    def close(self, block: AnswerBlock) -> Iterator[Json]:
        name, part = f"{_TEXT_EVENTS[block.kind]}.done", _part(block)
        if block.kind == "call":
            yield self._within(block, name, arguments=part["text"])
        else:
            yield self._within(block, name, text=part["text"], **_no_logprobs(block))
            yield self._within(block, "content_part.done", part=part)
        item = self._item(block, "incomplete" if block.cut else "completed", [part])
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def finish(self, delta: Delta) -> Iterator[Json]:
        usage = _usage(delta.usage)
        if delta.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            yield self._state("incomplete", "incomplete", usage=usage, incomplete_details=details)
            return
        if all(item["type"] == "reasoning" for item in self._output):
            # An agent that finds neither a message nor a call asks again, and gets the same.
            yield from self.open(AnswerBlock("text"))
            yield from self.close(AnswerBlock("text"))
        yield self._state("completed", "completed", usage=usage, completed_at=int(time.time()))

    def gather(self, events: Iterable[Json]) -> Json:
        return deque(events, maxlen=1)[0]["response"]

    def error_events(self, error: RequestError) -> bytes:
        """The openai package raises at an `error` key. Codex reads only `response.failed`."""
        events = [] if self.started else [self._state("created", "in_progress")]
        details = error_object(error)["error"]
        events.append(self._event("error") | details | {"type": "error", "error": details})
        code = "invalid_prompt" if error.http_status < 500 else "server_error"
        code = "rate_limit_exceeded" if error.http_status == 429 else code
        events.append(self._state("failed", "failed", error={"code": code, "message": str(error)}))
        return b"".join(map(named_event, events))

    def _event(self, name: str, **fields: object) -> Json:
        self._count += 1
        return {"type": f"response.{name}", "sequence_number": self._count - 1, **fields}

    def _state(self, name: str, status: str, **fields: object) -> Json:
        response = self._head | {"status": status, "output": self._output[:], **fields}
        return self._event(name, response=response)

    def _within(self, block: AnswerBlock, name: str, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._id(block), output_index=len(self._output), **fields)

    def _id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.request_id}_{len(self._output)}"

    def _item(self, block: AnswerBlock, status: str, content: list[Json]) -> Json:
        item = {"id": self._id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        namespace, name = self.body.locate(block.name)
        item |= {"namespace": namespace} if namespace else {}
        call = {"call_id": block.call_id, "name": name, "arguments": block.text}
        return item | {"type": "function_call", **call}


def _part(block: AnswerBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _no_logprobs(block: AnswerBlock) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
