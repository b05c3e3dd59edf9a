"""What the HTTP server needs of an API."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from router.api.openai_requests import Body
from router.protocol.errors import RequestError
from router.protocol.request import Delta, GenerationRequest
from router.text.tokenizer import Tokenizer

Json = dict[str, Any]

BYTES_PER_SIZE = 50
"""Reading or writing so many bytes of JSON takes about as long as tokenizing one."""

# ASCII only: some clients split an event stream at U+2028 and its kin.
encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Dialect(ABC):
    """One request and its answer: call `events` for each delta, or `whole` once."""

    body_class: ClassVar[type[Body]]

    def __init__(self, body: Any, request_id: str, model: str) -> None:
        """Raises InvalidRequest."""
        self.request: GenerationRequest = body.to_request()
        self.stream: bool = body.stream
        self.body, self.request_id, self.model = body, request_id, model
        self.body_bytes = 0

    @classmethod
    def read(cls, content: bytes, request_id: str, model: str) -> "Dialect":
        """Raises InvalidRequest. Blocks."""
        dialect = cls(cls.body_class.from_json(content), request_id, model)
        dialect.body_bytes = len(content)
        return dialect

    def begin(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Before the first delta, with the tokenizer whose ids they hold."""

    @abstractmethod
    def size(self, delta: Delta) -> int:
        """The work of writing it, for `offload`."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """Server-sent events. There may be none, except for the last delta."""

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> list[bytes]:
        """The pieces of one JSON object."""

    @abstractmethod
    def error_events(self, error: RequestError) -> bytes:
        """What ends a stream whose status has been sent, with or without any delta."""


def named_event(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {encode(event)}\n\n".encode()
