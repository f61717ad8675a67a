"""The OpenTelemetry SDK behind `tracing` and `histograms`. It reads samplers, limits and endpoints by itself."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitfire.telemetry import histograms, tracing
from splitfire.telemetry.tracing import Attributes, Span

# All that a collector can add to a shutdown. The SDK's own would wait for its retries.
_FLUSH_S = 0.5
_SCOPE = "splitfire"
_PROPAGATOR = TraceContextTextMapPropagator()


def start(role: str, span_exporters: list[Any], metric_exporters: list[Any]) -> Callable[[], None]:
    """Starts the SDK with these exporters, and returns the function that stops it."""
    resource = Resource.create({"splitfire.role": role, "process.pid": os.getpid()})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": f"splitfire-{role}"}))
    watches = [_Watch(exporter) for exporter in (*span_exporters, *metric_exporters)]
    shutdowns = _start_traces(resource, span_exporters) if span_exporters else []
    shutdowns += _start_metrics(resource, metric_exporters) if metric_exporters else []
    return partial(_stop, list(zip(watches, shutdowns, strict=True)))


def _start_traces(resource: Resource, exporters: list[Any]) -> list[Callable[[], object]]:
    """Starts tracing, and returns each exporter's shutdown. Each has its own queue, so none holds up another."""
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    processors = [BatchSpanProcessor(exporter) for exporter in exporters]
    for processor in processors:
        provider.add_span_processor(processor)
    tracing.record_with(partial(_RecordedSpan, provider.get_tracer(_SCOPE)))
    return [processor.shutdown for processor in processors]


def _start_metrics(resource: Resource, exporters: list[Any]) -> list[Callable[[], object]]:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
    provider = MeterProvider(readers, resource, shutdown_on_exit=False)
    meter = provider.get_meter(_SCOPE)
    for histogram in histograms.ALL:
        histogram.export = meter.create_histogram(
            histogram.name, "s", histogram.meaning, explicit_bucket_boundaries_advisory=histogram.bounds_s
        ).record
    return [reader.shutdown for reader in readers]


def _stop(pipelines: list[tuple["_Watch", Callable[[], object]]]) -> None:
    flushes = [threading.Thread(target=shutdown, daemon=True) for watch, shutdown in pipelines if not watch.failing]
    for thread in flushes:
        thread.start()
    deadline_s = time.monotonic() + _FLUSH_S
    for thread in flushes:
        thread.join(deadline_s - time.monotonic())


class _Watch:
    """Follows an exporter's calls, so that a shutdown does not wait for a collector that is known to be away."""

    def __init__(self, exporter: Any) -> None:
        self._unanswered_since_s: float | None = None
        exporter.export = partial(self._export, exporter.export)

    @property
    def failing(self) -> bool:
        since_s = self._unanswered_since_s
        return since_s is not None and time.monotonic() - since_s > _FLUSH_S

    def _export(self, export: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._unanswered_since_s = self._unanswered_since_s or time.monotonic()
        result = export(*arguments, **options)
        if result.name == "SUCCESS":
            self._unanswered_since_s = None
        return result


class _RecordedSpan(Span):
    def __init__(
        self, tracer: trace.Tracer, parent: Span, name: str, attributes: Attributes | None, server: bool
    ) -> None:
        if isinstance(parent, _RecordedSpan):
            context = trace.set_span_in_context(parent._span, Context())
        else:
            context = _PROPAGATOR.extract({"traceparent": parent.traceparent, "tracestate": parent.tracestate or []})
        kind = trace.SpanKind.SERVER if server else trace.SpanKind.INTERNAL
        self._span: trace.Span = tracer.start_span(name, context, kind, attributes)
        ids = self._span.get_span_context()
        super().__init__(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}")

    def set(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.set_attributes(attributes)

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        if self._span.is_recording():
            self._span.add_event(name, attributes)

    def end(self, error_type: str | None = None) -> None:
        if self._span.is_recording():
            if error_type:
                self._span.set_attribute("error.type", error_type)
                self._span.set_status(trace.StatusCode.ERROR)
            self._span.end()
