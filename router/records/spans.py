"""A request's trace, written from its record once it has ended, so that no token pays for it."""

import logging
import time
from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.dispatch.timeline import ChoiceMove, Stage, Timeline
from router.protocol.conversation import Chat
from router.records.record import GenerationRecord, RequestRecord

MAX_CHOICES_TRACED = 16
"""The spans of thousands would stall every stream, and overflow the exporter's queue."""

_MOVE_NAMES = {"migration": "move", "handoff": "retry"}
_PROPAGATOR = TraceContextTextMapPropagator()
# These warn of each malformed header and quote it, so any caller could write to the terminal.
logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
logging.getLogger("opentelemetry.trace.propagation").setLevel(logging.ERROR)


def caller_context(record: RequestRecord) -> Context:
    """Empty without a valid `traceparent`."""
    return _PROPAGATOR.extract(record.headers)


def write_trace(tracer: Tracer, record: RequestRecord, caller: Context, ended_at: float) -> Span:
    """Returns the request's span."""
    offset_ns = time.time_ns() - time.monotonic_ns()

    def wall_ns(at: float | None) -> int:
        """What is still open ends with the request."""
        return offset_ns + int(1e9 * (at or ended_at))

    start = wall_ns(record.arrived_at)
    root = tracer.start_span(record.route, caller, SpanKind.SERVER, start_time=start)
    if not root.is_recording():
        return root
    attributes = _request_attributes(record)
    if generation := record.generation:
        attributes |= _generation_attributes(generation)
        for index, timeline in enumerate(generation.timelines[:MAX_CHOICES_TRACED]):
            _write_choice(tracer, root, index, timeline, wall_ns)
    root.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if record.outcome == "failed":  # By OpenTelemetry's rule, a 4xx isn't the server's error.
        root.set_status(StatusCode.ERROR)
    root.end(wall_ns(ended_at))
    return root


def _write_choice(
    tracer: Tracer,
    root: Span,
    index: int,
    timeline: Timeline,
    wall_ns: Callable[[float | None], int],
) -> None:
    def write(
        name: str, part: Stage | ChoiceMove, parent: Span, attributes: dict[str, Any]
    ) -> Span:
        span = tracer.start_span(
            name,
            set_span_in_context(parent),
            attributes=attributes | {"baton.choice": index},
            start_time=wall_ns(part.started_at),
        )
        span.end(wall_ns(part.ended_at))
        return span

    moves = {
        move: write(_MOVE_NAMES[move.kind], move, root, {"baton.reason": move.reason})
        for move in timeline.moves
    }
    for stage in timeline.stages:
        attributes = {"baton.worker": stage.worker_id, "baton.attempt": stage.attempt_id}
        write(stage.name, stage, moves[stage.move] if stage.move else root, attributes)


def _request_attributes(record: RequestRecord) -> dict[str, Any]:
    attributes = {
        "baton.request_id": record.id,
        "baton.caller_id": record.caller_id,
        "baton.outcome": record.outcome,
        "error.type": record.error_type,
        "gen_ai.response.time_to_first_chunk": record.ttft_seconds,
    }
    if record.method:
        return attributes | {
            "http.request.method": record.method,
            "http.route": record.path,
            "http.response.status_code": record.sent_status,
        }
    code = record.error.grpc_status.name if record.error else record.outcome.upper()
    return attributes | {
        "rpc.system.name": "grpc",
        "rpc.method": record.route,
        "rpc.response.status_code": code,
    }


def _generation_attributes(generation: GenerationRecord) -> dict[str, Any]:
    request, usage = generation.request, generation.usage
    is_chat = isinstance(request.prompts[0], Chat)
    limit = request.sampling.max_tokens
    return {
        "gen_ai.operation.name": "chat" if is_chat else "text_completion",
        "gen_ai.provider.name": "baton",
        "gen_ai.request.model": generation.model,
        "gen_ai.request.choice.count": len(generation.timelines),
        "gen_ai.request.max_tokens": request.default_max_tokens if limit is None else limit,
        "gen_ai.request.temperature": request.sampling.temperature,
        "gen_ai.request.top_p": request.sampling.top_p,
        "gen_ai.response.finish_reasons": generation.finish_reasons[:MAX_CHOICES_TRACED] or None,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
