"""One request's facts, gathered from its arrival to its end."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from router.dispatch.timeline import Timeline
from router.protocol.errors import RequestError
from router.protocol.request import GenerationRequest, Usage

Outcome = Literal["ok", "cancelled", "refused", "failed"]

CALLER_HEADERS = ("x-request-id", "traceparent", "tracestate")
_CALLER_ID = re.compile("[ -~]{1,256}")
"""What both an HTTP header and gRPC's metadata can carry back."""


@dataclass(frozen=True, slots=True)
class GenerationRecord:
    """The last three change while the request runs."""

    request: GenerationRequest
    model: str
    usage: Usage
    finish_reasons: Sequence[str]
    timelines: Sequence[Timeline]
    """One for each choice."""


@dataclass(slots=True)
class RequestRecord:
    id: str
    """Our own. The caller's may not be unique, so nothing is looked up by it."""
    method: str | None
    """HTTP's. A gRPC call has none."""
    path: str
    headers: dict[str, list[str]]
    """The values of those among CALLER_HEADERS that were sent."""
    generates: bool
    arrived_at: float = field(default_factory=time.monotonic)
    sent_status: int | None = None
    """A stream's is sent before its outcome is known."""
    error: RequestError | None = None
    generation: GenerationRecord | None = None

    @property
    def caller_id(self) -> str | None:
        given = self.headers.get("x-request-id", [""])[0].strip(" \t")
        return given if _CALLER_ID.fullmatch(given) else None

    @property
    def id_headers(self) -> list[tuple[str, str]]:
        """For the reply. The first name is OpenAI's, and the second Anthropic's."""
        return [("x-request-id", self.caller_id or self.id), ("request-id", self.id)]

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}" if self.method else self.path.removeprefix("/")

    @property
    def status(self) -> int | None:
        """As HTTP would put it, also for gRPC."""
        return self.error.http_status if self.error else self.sent_status

    @property
    def outcome(self) -> Outcome:
        if self.status and self.status >= 400:
            return "refused" if self.status < 500 else "failed"
        if generation := self.generation:
            whole = len(generation.finish_reasons) == len(generation.timelines)
            return "ok" if whole else "cancelled"
        return "ok" if self.status and not self.generates else "cancelled"

    @property
    def error_type(self) -> str | None:
        """All that is kept of an error: its message and its field can quote the request."""
        return type(self.error).__name__ if self.error else None

    @property
    def ttft_seconds(self) -> float | None:
        timelines = self.generation.timelines if self.generation else ()
        times = [each.first_token_at for each in timelines if each.first_token_at]
        return min(times) - self.arrived_at if times else None
