"""Writes a line for each request as it ends, and hands it to the traces."""

import asyncio
import json
import logging
import time
from collections import Counter

from opentelemetry.trace import format_trace_id, get_current_span

from baton.settings import Settings
from router.records.otlp import start_export, stop_export
from router.records.record import GenerationRecord, RequestRecord
from router.records.spans import caller_context, write_trace

logger = logging.getLogger(__name__)

REFUSALS_PER_SECOND = 100
"""More are only counted. They would slow the streams, and rotate all else out of the log."""
_ROUTE_CHARACTERS = 200
_POLLED = ("/health", "/-/healthz", "/metrics")


class RequestLog:
    """For use on the event loop only."""

    def __init__(self, settings: Settings) -> None:
        self._provider = start_export(settings)
        self._tracer = self._provider.get_tracer("baton") if self._provider else None
        self._open: dict[str, RequestRecord] = {}
        self._refusals = 0
        """In the second that the first of them began."""
        self._left_out: Counter[int | None] = Counter()

    def begin(self, record: RequestRecord) -> RequestRecord:
        self._open[record.id] = record
        return record

    def attach(self, request_id: str, generation: GenerationRecord) -> None:
        if record := self._open.get(request_id):
            record.generation = generation

    def end(self, record: RequestRecord) -> None:
        del self._open[record.id]
        if _is_poll(record) or self._is_one_refusal_too_many(record):
            return
        ended_at, context = time.monotonic(), caller_context(record)
        span = get_current_span(context)
        if self._tracer and record.generates:
            span = write_trace(self._tracer, record, context, ended_at)
        line = _line(record, ended_at, span.get_span_context().trace_id)
        logger.info("request %s: %s", record.id, line)

    async def close(self) -> None:
        self._end_second()
        if self._provider:
            await stop_export(self._provider)

    def _is_one_refusal_too_many(self, record: RequestRecord) -> bool:
        if record.generation or not (record.outcome == "refused" or record.status == 503):
            return False
        if not self._refusals:
            asyncio.get_running_loop().call_later(1, self._end_second)
        self._refusals += 1
        if too_many := self._refusals > REFUSALS_PER_SECOND:
            self._left_out[record.status] += 1
        return too_many

    def _end_second(self) -> None:
        for status, count in self._left_out.items():
            logger.info("%d more requests got status %s in the last second", count, status)
        self._refusals = 0
        self._left_out.clear()


def _is_poll(record: RequestRecord) -> bool:
    reads_admin = record.method == "GET" and record.path.startswith("/admin/")
    return record.path in _POLLED or (reads_admin and record.outcome == "ok")


def _line(record: RequestRecord, ended_at: float, trace_id: int) -> str:
    """The caller's text is quoted, so that it can't pass for another field or line."""
    ttft = record.ttft_seconds
    fields: dict[str, object] = {
        "route": json.dumps(record.route[:_ROUTE_CHARACTERS]),
        "outcome": record.outcome,
        "status": record.status,
        "error": record.error_type,
    }
    if generation := record.generation:
        fields |= {
            "prompt_tokens": generation.usage.prompt_tokens,
            "cached_tokens": generation.usage.cached_tokens,
            "output_tokens": generation.usage.completion_tokens,
            "finish": ",".join(sorted(set(generation.finish_reasons))) or None,
            "moves": sum(len(each.moves) for each in generation.timelines) or None,
        }
    fields |= {
        "ttft_seconds": ttft and f"{ttft:.3f}",
        "seconds": f"{ended_at - record.arrived_at:.3f}",
        "trace_id": format_trace_id(trace_id) if trace_id else None,
        "caller_id": record.caller_id and json.dumps(record.caller_id),
    }
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
