"""OpenAI's completions and chat completions."""

from collections.abc import Sequence
from typing import ClassVar

from router.api.dialects.base import Dialect, encode
from router.api.openai_replies import ChatReply, CompletionReply, Reply, error_object
from router.api.openai_requests import ChatBody, CompletionBody
from router.protocol.errors import RequestError
from router.protocol.request import Delta
from router.text.tokenizer import Tokenizer

_DONE = b"data: [DONE]\n\n"


class CompletionDialect(Dialect):
    body_class = CompletionBody
    reply_class: ClassVar[type[Reply]] = CompletionReply

    def begin(self, tokenizer: Tokenizer) -> None:
        body, request = self.body, self.request
        self._reply = self.reply_class(body, request, self.request_id, self.model, tokenizer)

    def size(self, delta: Delta) -> int:
        return len(delta.logprobs) + (len(delta.echo.tokens) if delta.echo else 0)

    def events(self, delta: Delta) -> bytes:
        events = b"".join(map(_event, self._reply.chunks(delta)))
        return events + _DONE if delta.last else events

    def whole(self, deltas: Sequence[Delta]) -> list[bytes]:
        """Choice by choice: the encoder holds the GIL until it returns, and a join is a copy."""
        content = self._reply.whole(deltas)
        choices = content.pop("choices")
        pieces = [f'{encode(content)[:-1]},"choices":[{encode(next(choices))}'.encode()]
        pieces += (f",{encode(choice)}".encode() for choice in choices)
        pieces[-1] += b"]}"
        return pieces

    def error_events(self, error: RequestError) -> bytes:
        return _event(error_object(error)) + _DONE


class ChatDialect(CompletionDialect):
    body_class = ChatBody  # type: ignore[assignment]
    reply_class = ChatReply


def _event(content: object) -> bytes:
    return f"data: {encode(content)}\n\n".encode()
