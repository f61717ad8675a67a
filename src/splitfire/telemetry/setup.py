"""Decides from the standard OTEL_* variables what is exported, and how."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import structlog

from splitfire.telemetry.variables import CONSOLE, GRPC, HTTP, OTLP, clean_variables

log = structlog.get_logger()

# By name, so that a process loads only the exporters that it uses.
_EXPORTERS = {
    ("TRACES", GRPC): ("exporter.otlp.proto.grpc.trace_exporter", "OTLPSpanExporter"),
    ("TRACES", HTTP): ("exporter.otlp.proto.http.trace_exporter", "OTLPSpanExporter"),
    ("TRACES", CONSOLE): ("sdk.trace.export", "ConsoleSpanExporter"),
    ("METRICS", GRPC): ("exporter.otlp.proto.grpc.metric_exporter", "OTLPMetricExporter"),
    ("METRICS", HTTP): ("exporter.otlp.proto.http.metric_exporter", "OTLPMetricExporter"),
    ("METRICS", CONSOLE): ("sdk.metrics.export", "ConsoleMetricExporter"),
}


@contextmanager
def exporting(role: str) -> Iterator[None]:
    """Exports for as long as it is open. What cannot be set up is left out, with a warning."""
    clean_variables()
    traces = choose_exports("TRACES")
    metrics = choose_exports("METRICS") if role == "gateway" else []
    with ExitStack() as running:
        if traces or metrics:
            with _optional("OpenTelemetry"):
                from splitfire.telemetry import otel

                running.callback(otel.start(role, _exporters("TRACES", traces), _exporters("METRICS", metrics)))
        yield


def choose_exports(signal: str) -> list[str]:
    """Lists the ways to export a signal. Unlike the SDK, which would send to localhost, it has none by default."""
    endpoint = _otlp_setting(signal, "ENDPOINT")
    exporters = os.environ.get(f"OTEL_{signal}_EXPORTER", OTLP if endpoint else "none").split(",")
    if os.environ.get("OTEL_SDK_DISABLED") == "true" or "none" in exporters:
        return []
    # SDKs differ in their default protocol, so users often leave it to the endpoint to say.
    looks_like_grpc = endpoint and ("://" not in endpoint or endpoint.rstrip("/").endswith(":4317"))
    ways = {OTLP: _otlp_setting(signal, "PROTOCOL") or (GRPC if looks_like_grpc else HTTP), CONSOLE: CONSOLE}
    return [ways[exporter] for exporter in exporters if exporter in ways]


def _exporters(signal: str, ways: list[str]) -> list[Any]:
    exporters = []
    for way in ways:
        module, name = _EXPORTERS[signal, way]
        with _optional(f"the {way} exporter of {signal.lower()}"):
            kind = getattr(import_module(f"opentelemetry.{module}"), name)
            exporters.append(kind(out=sys.stdout) if way == CONSOLE else kind())
    return exporters


@contextmanager
def _optional(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the SDK has no common type for a missing certificate, a bad URL or an absent plug-in
        log.warning(f"{part} is off, since an OTEL_* variable is wrong", cause=f"{type(error).__name__}: {error}")


def _otlp_setting(signal: str, setting: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{setting}", general)
