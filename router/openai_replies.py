"""Deltas, written as OpenAI's completion and chat objects."""

import dataclasses
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from baton.v1.worker_pb2 import Logprobs
from router.errors import RequestError
from router.openai_requests import Body
from router.pipeline import Pipeline
from router.request import Delta

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Reply(ABC):
    """One request's answer: call `chunks` for each delta, or `whole` once."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, request_id: str, pipeline: Pipeline) -> None:
        self._body = body
        self._tokenizer = pipeline.tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": pipeline.model_name,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        joined = dataclasses.replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            logprobs=[entry for delta in deltas for entry in delta.logprobs],
        )
        return self._head | {"choices": [self._choice(joined)], "usage": _usage(joined)}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        options = self._body.stream_options
        chunk: Json = self._head | {"choices": [self._choice(delta)]}
        if options.include_usage:
            chunk["usage"] = _usage(delta) if options.continuous_usage_stats else None
        yield chunk
        if options.include_usage and delta.finish_reason:
            yield self._head | {"choices": [], "usage": _usage(delta)}

    def _choice(self, delta: Delta) -> Json:
        choice = {
            "index": 0,
            **self._text(delta.text),
            "logprobs": self._logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _text_offset = 0

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        label = self._tokenizer.label
        offsets, tops = [], []
        for token, entry in zip(delta.token_ids, delta.logprobs, strict=True):
            offsets.append(self._text_offset)
            # Each character has one byte that isn't a continuation byte, 10xxxxxx.
            self._text_offset += sum(byte >> 6 != 2 for byte in self._tokenizer.text_bytes(token))
            # As in OpenAI's, the chosen token is always among the candidates.
            candidates = [*_top(entry), (token, entry.logprob)]
            tops.append({label(other): _finite(logprob) for other, logprob in candidates})
        return {
            "tokens": [label(token) for token in delta.token_ids],
            "token_logprobs": [_finite(entry.logprob) for entry in delta.logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_sent = False

    def _text(self, text: str) -> Json:
        # Clients join the chunks field by field, so the role is sent once.
        role = {} if self._role_sent else {"role": "assistant"}
        self._role_sent = True
        return {"delta" if self._body.stream else "message": role | {"content": text}}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                self._candidate(token, entry.logprob)
                | {"top_logprobs": [self._candidate(*pair) for pair in _top(entry)]}
                for token, entry in zip(delta.token_ids, delta.logprobs, strict=True)
            ]
        }

    def _candidate(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.label(token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.text_bytes(token)),
        }


def error_object(error: RequestError) -> Json:
    return {
        "error": {
            "message": str(error),
            "type": error.openai_type,
            "param": error.field,
            "code": error.grpc_status.name.lower(),
        }
    }


def _top(entry: Logprobs) -> Iterator[tuple[int, float]]:
    return zip(entry.top_token_ids, entry.top_logprobs, strict=True)


def _finite(logprob: float) -> float:
    return max(LOWEST_LOGPROB, logprob)


def _usage(delta: Delta) -> Json:
    return {
        "prompt_tokens": delta.prompt_tokens,
        "completion_tokens": delta.completion_tokens,
        "total_tokens": delta.prompt_tokens + delta.completion_tokens,
    }
