"""Turns OpenTelemetry's SDK on, if a flag or its variables ask. It sends from its own thread."""

import asyncio
import logging
import os
import threading

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from baton.settings import Settings

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 2
"""At a stop, how long the receiver has to take the last spans."""


def start_export(settings: Settings) -> TracerProvider | None:
    """None if traces are off. The variables may be meant for another program, so none is fatal."""
    flag, exporters = settings.otlp_traces_endpoint, _variable("OTEL_TRACES_EXPORTER")
    if _variable("OTEL_SDK_DISABLED") == "true" or exporters == "none":
        return None
    if not (flag or exporters or _otlp_variable("ENDPOINT")):
        return None
    try:
        if exporters and "otlp" not in exporters.replace(",", " ").split():
            raise ValueError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporters!r}")
        provider = TracerProvider(resource=_resource(settings.name), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_exporter(flag)))
    except Exception as error:  # The SDK's have no common base.
        logger.warning("traces are off: %s", error)
        return None
    # It would warn of every retry. A batch that it gives up is still reported.
    logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)
    return provider


async def stop_export(provider: TracerProvider) -> None:
    """The SDK would wait half a minute for a receiver, and takes no shorter limit."""
    flush = threading.Thread(target=provider.shutdown, daemon=True)
    flush.start()
    await asyncio.to_thread(flush.join, FLUSH_SECONDS)


def _exporter(flag: str | None) -> SpanExporter:
    """Each reads the other variables itself: headers, TLS, compression and timeout."""
    has_http_path = (flag or _otlp_variable("ENDPOINT")).endswith("/v1/traces")
    protocol = _otlp_variable("PROTOCOL") or ("http/protobuf" if has_http_path else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(flag)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(flag)
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")


def _resource(service: str) -> Resource:
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: service}))
    return resource


def _otlp_variable(suffix: str) -> str:
    own = _variable(f"OTEL_EXPORTER_OTLP_TRACES_{suffix}")
    return own or _variable(f"OTEL_EXPORTER_OTLP_{suffix}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
