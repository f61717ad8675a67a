"""What the OTEL_* variables turn on, and what a bad collector costs."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

from splitfire.errors import ConfigError
from splitfire.telemetry import otel, tracing
from splitfire.telemetry.logs import describe_failure
from splitfire.telemetry.setup import choose_export
from support.collector import Collector

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PROGRAM = f"""
import sys, structlog
import splitfire.services.gateway.main
from splitfire.config import Security
from splitfire.rpc.server import run_service
from splitfire.telemetry import histograms, tracing

async def main(stopping):
    for _ in range(int(sys.argv[1])):
        span = tracing.remote("00-{TRACE_ID}-00f067aa0ba902b7-01").child("work", server=True)
        span.end()
    histograms.DURATION.observe(1, {{}})
    with span.active():
        structlog.get_logger().info("done")
    if otel := sys.modules.get("splitfire.telemetry.otel"):
        otel._FLUSH_S = float(sys.argv[2])

run_service("gateway", main, Security())
print(any(name.startswith("opentelemetry") for name in sys.modules))
"""


def run_with(variables, spans=1, flush_s=60):
    command = [sys.executable, "-P", "-c", PROGRAM, str(spans), str(flush_s)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True, timeout=120)


def test_with_no_variable_the_sdk_is_not_imported_and_logs_still_carry_the_callers_trace():
    outcome = run_with({})
    assert outcome.stdout == "False\n"
    assert f"trace_id={TRACE_ID}" in outcome.stderr


def test_http_gets_the_last_spans_and_metrics_under_the_chosen_name_and_sampler():
    with Collector() as collector:
        run_with(collector.variables("http/protobuf") | {"OTEL_SERVICE_NAME": "front"})
        run_with(collector.variables("http/protobuf") | {"OTEL_TRACES_SAMPLER": "always_off"})
    assert [(span.service, span.name, span.trace_id) for span in collector.spans()] == [("front", "work", TRACE_ID)]
    assert collector.metrics()["gen_ai.server.request.duration"].histogram.data_points[0].sum == 1


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_hanging_collector_neither_holds_the_exit_nor_floods_the_log(protocol):
    with socket.create_server(("127.0.0.1", 0)) as hanging:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{hanging.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
        }
        outcome = run_with(variables, spans=4000, flush_s=0.2)
    assert len(outcome.stderr.splitlines()) == 2 and "Queue full" in outcome.stderr


def test_a_collector_that_failed_last_is_known_to_be_failing(monkeypatch):
    monkeypatch.setattr(otel, "_FLUSH_S", 0)
    exporter = SimpleNamespace(export=lambda result: result)
    watch = otel._Watch(exporter)
    for result in (SpanExportResult.SUCCESS, SpanExportResult.FAILURE, SpanExportResult.SUCCESS):
        exporter.export(result)
        assert watch.failing == (result == SpanExportResult.FAILURE)


@pytest.mark.parametrize(
    ("variables", "traces", "metrics"),
    [
        ("SERVICE_NAME=a EXPORTER_OTLP_ENDPOINT=", None, None),
        ("EXPORTER_OTLP_ENDPOINT=http://a:4318", "http/protobuf", "http/protobuf"),
        ("EXPORTER_OTLP_ENDPOINT=http://a:4317/", "grpc", "grpc"),
        ("EXPORTER_OTLP_ENDPOINT=a:1 METRICS_EXPORTER=none", "grpc", None),
        ("EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE", None, None),
        ("EXPORTER_OTLP_TRACES_ENDPOINT=http://a/v1/traces", "http/protobuf", None),
        ("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_METRICS_PROTOCOL=grpc", "http/protobuf", "grpc"),
        ("TRACES_EXPORTER=console METRICS_EXPORTER=prometheus", "console", None),
        ("TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc", "grpc", None),
    ],
)
def test_variables_choose_the_exports(monkeypatch, variables, traces, metrics):
    for pair in variables.split():
        monkeypatch.setenv(*f"OTEL_{pair}".split("="))
    assert (choose_export("TRACES"), choose_export("METRICS")) == (traces, metrics)


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_PROTOCOL"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv(name, "zipkin")
    with pytest.raises(ConfigError, match=f"{name} is 'zipkin'"):
        choose_export("TRACES")


@pytest.mark.parametrize(
    ("header", "valid"),
    [
        (f"00-{TRACE_ID}-00f067aa0ba902b7-01", True),
        (f"01-{TRACE_ID}-00f067aa0ba902b7-01-later", True),
        (f"ff-{TRACE_ID}-00f067aa0ba902b7-01", False),
        (f"00-{TRACE_ID}-{'0' * 16}-01", False),
        (f"00-{'0' * 32}-00f067aa0ba902b7-01", False),
        (f"00-{TRACE_ID.upper()}-00f067aa0ba902b7-01", False),
        (f"00-{TRACE_ID}-00f067aa0ba902b7-012", False),
    ],
)
def test_traceparent_is_checked(header, valid):
    assert tracing.remote(header).trace_id == (TRACE_ID if valid else "")


def test_a_logged_failure_has_its_place_and_type_but_not_its_message():
    prompt = "private"
    with pytest.raises(KeyError) as caught:
        {}[prompt]
    text = describe_failure(caught.value)
    assert "test_setup.py" in text and text.endswith("KeyError") and prompt not in text
