"""Starts and stops the OpenTelemetry SDK, which reads samplers, limits and endpoints by itself."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider

# All that a collector can add to a shutdown. The SDK's own would wait for its retries.
_FLUSH_S = 0.5


def start(role: str, span_exporters: list[Any], metric_exporters: list[Any]) -> Callable[[], None]:
    """Starts the SDK with these exporters, and returns the function that stops it."""
    resource = Resource.create({"splitfire.role": role, "process.pid": os.getpid()})
    if "service.version" not in resource.attributes:
        resource = resource.merge(Resource({"service.version": version("splitfire")}))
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
    set_tracer_provider(provider)
    return [processor.shutdown for processor in processors]


def _start_metrics(resource: Resource, exporters: list[Any]) -> list[Callable[[], object]]:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    from splitfire.telemetry import histograms

    readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
    provider = MeterProvider(readers, resource, shutdown_on_exit=False)
    meter = provider.get_meter("splitfire")
    for histogram in histograms.ALL:
        histogram.exported = meter.create_histogram(
            histogram.name, "s", histogram.description, explicit_bucket_boundaries_advisory=histogram.bounds_s
        )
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
