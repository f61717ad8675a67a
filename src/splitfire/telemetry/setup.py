"""Decides from the standard OTEL_* variables what is exported, and how."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from splitfire.errors import ConfigError

GRPC, HTTP, CONSOLE = "grpc", "http/protobuf", "console"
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
    traces = choose_export("TRACES")
    metrics = choose_export("METRICS") if role == "gateway" else None
    if not (traces or metrics):
        yield
        return
    from splitfire.telemetry import otel

    try:
        stop = otel.start(role, _exporter("TRACES", traces), _exporter("METRICS", metrics))
    except (ValueError, OSError) as error:
        raise ConfigError(f"an OTEL_* variable is wrong: {error}") from None
    try:
        yield
    finally:
        stop()


def choose_export(signal: str) -> str | None:
    """Unlike the SDK, which would send to localhost, this exports nothing unless a variable asks for it."""
    exporter = _variable(f"OTEL_{signal}_EXPORTER")
    _, endpoint = _otlp_setting(signal, "ENDPOINT")
    if _variable("OTEL_SDK_DISABLED") == "true" or exporter == "none" or not (exporter or endpoint):
        return None
    if exporter == "console":
        return CONSOLE
    if exporter == "prometheus" and signal == "METRICS":  # /metrics is always there
        return None
    if exporter not in ("", "otlp"):
        raise ConfigError(f"OTEL_{signal}_EXPORTER is {exporter!r}, but must be otlp, console or none")
    name, protocol = _otlp_setting(signal, "PROTOCOL")
    if not protocol:  # SDKs differ in their default, so users often leave it to the endpoint to say
        looks_like_grpc = endpoint and ("://" not in endpoint or endpoint.rstrip("/").endswith(":4317"))
        return GRPC if looks_like_grpc else HTTP
    if protocol not in (GRPC, HTTP):
        raise ConfigError(f"{name} is {protocol!r}, but must be {GRPC} or {HTTP}")
    return protocol


def _exporter(signal: str, way: str | None) -> Any:
    if not way:
        return None
    module, name = _EXPORTERS[signal, way]
    return getattr(import_module(f"opentelemetry.{module}"), name)()


def _otlp_setting(signal: str, setting: str) -> tuple[str, str]:
    """The variable that decides it, and its value."""
    name = f"OTEL_EXPORTER_OTLP_{signal}_{setting}"
    name = name if _variable(name) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, _variable(name)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
