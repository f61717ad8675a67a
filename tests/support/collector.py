"""An OTLP receiver, for gRPC and for HTTP, on OpenTelemetry's own protobuf definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass(frozen=True)
class Span:
    service: str
    name: str
    trace_id: str
    id: str
    parent: str
    attributes: dict
    start_ns: int
    end_ns: int
    kind: str
    failed: bool  # its status is ERROR
    resource: dict


def _values(attributes):
    def value(wrapped):
        inner = getattr(wrapped, wrapped.WhichOneof("value"))
        return [value(each) for each in inner.values] if wrapped.HasField("array_value") else inner

    return {each.key: value(each.value) for each in attributes}


class Collector:
    def __init__(self):
        self.exports = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                kind = {
                    "/v1/traces": trace_service_pb2.ExportTraceServiceRequest,
                    "/v1/metrics": metrics_service_pb2.ExportMetricsServiceRequest,
                }[self.path]
                collector.exports.append(kind.FromString(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(self, self._grpc)
        ports = {"grpc": self._grpc.add_insecure_port("127.0.0.1:0"), "http/protobuf": self._http.server_port}
        self._endpoints = {protocol: f"http://127.0.0.1:{port}" for protocol, port in ports.items()}

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def variables(self, protocol):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self._endpoints[protocol], "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def Export(self, request, context):
        self.exports.append(request)
        return trace_service_pb2.ExportTraceServiceResponse()  # empty, as the metrics' is

    def spans(self, trace_id=None):
        return [
            Span(
                _values(source.resource.attributes)["service.name"],
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                _values(span.attributes),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                span.status.code == span.status.STATUS_CODE_ERROR,
                _values(source.resource.attributes),
            )
            for export in list(self.exports)
            for source in getattr(export, "resource_spans", ())
            for scope in source.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]

    def metrics(self):
        """The latest of each name."""
        return {
            metric.name: metric
            for export in list(self.exports)
            for source in getattr(export, "resource_metrics", ())
            for scope in source.scope_metrics
            for metric in scope.metrics
        }
