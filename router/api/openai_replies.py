"""Deltas, written as OpenAI's completion and chat objects."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from baton.v1.worker_pb2 import Logprobs
from router.api.openai_requests import ChatBody, CompletionBody, GenerationBody
from router.protocol.errors import ContextLengthExceeded, RequestError
from router.protocol.request import CallDelta, Delta, GenerationRequest, Usage
from router.text.tokenizer import Tokenizer

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0
"""JSON has no infinity."""
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Reply(ABC):
    """One request's answer: call `chunks` for each delta, or `whole` once."""

    body_class: type[GenerationBody]
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        body: GenerationBody,
        request: GenerationRequest,
        request_id: str,
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._body, self._request = body, request
        self._tokenizer = tokenizer
        self._label = "token_id:{}".format if body.return_tokens_as_token_ids else tokenizer.label
        self._text_bytes = tokenizer.text_bytes if body.skip_special_tokens else tokenizer.spell
        self._head = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._offsets = Counter[int]()

    def whole(self, deltas: Sequence[Delta]) -> Json:
        """Its choices are an iterator, since one can take hundreds of megabytes as objects."""
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        choices = (self._choice(_join(by_choice[index])) for index in sorted(by_choice))
        head = self._head | self._beside_choices(by_choice[0][0])
        return head | {"choices": choices, "usage": _usage(deltas[-1].usage)}

    def chunks(self, delta: Delta) -> Iterator[Json]:
        options = self._body.stream_options
        chunk: Json = self._head | self._beside_choices(delta) | {"choices": [self._choice(delta)]}
        if options.include_usage:
            chunk["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
        yield chunk
        if options.include_usage and delta.last:
            yield self._head | {"choices": [], "usage": _usage(delta.usage)}

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, "finish_reason": delta.finish_reason} | self._output(delta)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _beside_choices(self, delta: Delta) -> Json:
        return {}

    def _prompt_logprobs(self, delta: Delta) -> Json:
        """In vLLM's shape. A rank is known only for a token among the candidates."""
        if not delta.echo or (count := self._body.prompt_logprobs) is None:
            return {}
        positions: list[Json | None] = [None]
        for token, entry in zip(delta.echo.tokens[1:], delta.echo.logprobs, strict=True):
            ranked = [(t, p, rank) for rank, (t, p) in enumerate(_top(entry, count), start=1)]
            positions.append(
                {
                    str(t): {"logprob": _finite(p), "rank": rank, "decoded_token": self._label(t)}
                    for t, p, rank in [(token, entry.logprob, None), *ranked]
                }
            )
        return {"prompt_logprobs": positions}

    @abstractmethod
    def _output(self, delta: Delta) -> Json: ...


class CompletionReply(Reply):
    body_class = CompletionBody
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _output(self, delta: Delta) -> Json:
        echoed = ""
        if delta.echo and self._body.echo:
            given = self._request.prompts[delta.index // self._body.n]
            if isinstance(given, str) and self._body.truncate_prompt_tokens is None:
                echoed = given
            else:
                echoed = self._tokenizer.decode(delta.echo.tokens)
        logprobs = None if self._request.logprobs is None else self._logprobs(delta, len(echoed))
        return {"text": echoed + delta.text, "logprobs": logprobs} | self._prompt_logprobs(delta)

    def _logprobs(self, delta: Delta, echoed_chars: int) -> Json:
        tokenizer, label, count = self._tokenizer, self._label, self._request.logprobs
        tokens: Sequence[int] = delta.token_ids
        entries: Sequence[Logprobs | None] = delta.logprobs
        offsets = []
        if delta.echo and self._body.echo:
            tokens = [*delta.echo.tokens, *tokens]
            entries = [None, *delta.echo.logprobs, *entries]
            # From the end, since a start token that the tokenizer added isn't in the text.
            offset = self._offsets[delta.index] = echoed_chars
            for token in reversed(delta.echo.tokens):
                offset = max(0, offset - _characters(tokenizer.spell(token)))
                offsets.append(offset)
            offsets.reverse()
        for token in delta.token_ids:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += _characters(self._text_bytes(token))
        return {
            "tokens": [label(token) for token in tokens],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in entries],
            # As in OpenAI's, the chosen token is always among the candidates.
            "top_logprobs": [
                entry
                and {label(t): _finite(p) for t, p in [*_top(entry, count), (token, entry.logprob)]}
                for token, entry in zip(tokens, entries, strict=True)
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    body_class = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def _beside_choices(self, delta: Delta) -> Json:
        return self._prompt_logprobs(delta) if delta.index == 0 else {}

    def _output(self, delta: Delta) -> Json:
        body, text = self._body, delta.text
        message = Json()
        if delta.index not in self._begun:  # Clients join the chunks field by field.
            self._begun.add(delta.index)
            message["role"] = "assistant"
            text = body.echoed + text
        message["content"] = text or (None if delta.calls or delta.reasoning else "")
        if delta.reasoning and body.include_reasoning:
            # Some clients read vLLM's name, and some DeepSeek's.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls and body.functions:
            message["function_call"] = _function_call(delta.calls)
        elif delta.calls:
            message["tool_calls"] = [_call(call, body.stream) for call in delta.calls]
        logprobs = self._logprobs(delta) if delta.logprobs else None
        output: Json = {"delta" if body.stream else "message": message, "logprobs": logprobs}
        if body.functions and delta.finish_reason == "tool_calls":
            output["finish_reason"] = "function_call"
        return output

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "content": [
                self._candidate(token, entry.logprob)
                | {"top_logprobs": [self._candidate(t, p) for t, p in _top(entry)]}
                for token, entry in zip(delta.token_ids, delta.logprobs, strict=True)
            ]
        }

    def _candidate(self, token: int, logprob: float) -> Json:
        return {
            "token": self._label(token),
            "logprob": _finite(logprob),
            "bytes": list(self._text_bytes(token)),
        }


def error_object(error: RequestError) -> Json:
    otherwise = "invalid_request_error" if error.http_status < 500 else "server_error"
    too_long = isinstance(error, ContextLengthExceeded)  # Clients trim their history on this code.
    return {
        "error": {
            "message": str(error),
            "type": _ERROR_TYPES.get(error.http_status, otherwise),
            "param": error.field,
            "code": "context_length_exceeded" if too_long else error.grpc_status.name.lower(),
        }
    }


def _join(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        finish_reason=deltas[-1].finish_reason,
        index=deltas[0].index,
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=_join_calls(piece for delta in deltas for piece in delta.calls),
        echo=deltas[0].echo,
    )


def _join_calls(pieces: Iterable[CallDelta]) -> list[CallDelta]:
    calls: list[CallDelta] = []
    for piece in pieces:
        if piece.id:
            calls.append(CallDelta(piece.index, piece.id, piece.name))
        calls[-1].arguments += piece.arguments
    return calls


def _call(call: CallDelta, streamed: bool) -> Json:
    index = {"index": call.index} if streamed else {}
    if not call.id:
        return index | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return index | {"id": call.id, "type": "function", "function": function}


def _function_call(pieces: Sequence[CallDelta]) -> Json:
    """OpenAI's older form, in which an answer has one call."""
    name = {"name": pieces[0].name} if pieces[0].id else {}
    return name | {"arguments": "".join(piece.arguments for piece in pieces)}


def _characters(spelling: bytes) -> int:
    """Each has one byte that isn't a continuation byte, 10xxxxxx."""
    return sum(byte >> 6 != 2 for byte in spelling)


def _top(entry: Logprobs, count: int | None = None) -> Iterator[tuple[int, float]]:
    return itertools.islice(zip(entry.top_token_ids, entry.top_logprobs, strict=True), count)


def _finite(logprob: float) -> float:
    return max(LOWEST_LOGPROB, logprob)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
