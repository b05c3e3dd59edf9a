"""An OTLP receiver, on gRPC and on HTTP, that keeps the spans it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as rpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span


def plain(value):
    if value.HasField("array_value"):
        return [plain(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def by_key(attributes):
    return {each.key: plain(each.value) for each in attributes}


@dataclass
class Received:
    span: Span
    service: str
    protocol: str

    def __getattr__(self, name):
        return getattr(self.span, name)

    def __getitem__(self, key):
        return by_key(self.span.attributes).get(key)

    @property
    def seconds(self):
        return (self.end_time_unix_nano - self.start_time_unix_nano) / 1e9


class Receiver(rpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.called = threading.Event()
        self.answering = threading.Event()
        """Clear it to make every call hang."""
        self.answering.set()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        rpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver._keep(pb.ExportTraceServiceRequest.FromString(body), "http")
                self.send_response(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()

    def Export(self, request, _):
        self._keep(request, "grpc")
        return pb.ExportTraceServiceResponse()

    def children(self, parent):
        found = [span for span in self.spans if span.parent_span_id == parent.span_id]
        return sorted(found, key=lambda span: span.start_time_unix_nano)

    def close(self):
        self.answering.set()
        self._grpc.stop(1).wait()
        self._http.shutdown()
        self._http.server_close()

    def _keep(self, request, protocol):
        self.called.set()
        self.answering.wait()
        for batch in request.resource_spans:
            service = by_key(batch.resource.attributes)["service.name"]
            spans = [span for scope in batch.scope_spans for span in scope.spans]
            self.spans += [Received(span, service, protocol) for span in spans]
