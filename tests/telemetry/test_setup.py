"""What the OTEL_* variables turn on, and what a bad collector costs."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.trace import get_current_span

from splitfire.telemetry import otel, tracing
from splitfire.telemetry.logs import describe_failure
from splitfire.telemetry.setup import choose_exports
from splitfire.telemetry.variables import clean_variables
from support.collector import Collector
from support.traced import TRACE_ID, run_with


def test_with_no_variable_the_sdk_is_not_imported_and_logs_still_carry_the_callers_trace():
    outcome = run_with({})
    assert outcome.stdout == "False\n"
    assert f"trace_id={TRACE_ID}" in outcome.stderr


def test_the_multiprocess_folder_of_another_servers_set_up_is_not_used(tmp_path):
    run_with({"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())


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
        ("SERVICE_NAME=a EXPORTER_OTLP_ENDPOINT=", "", ""),
        ("EXPORTER_OTLP_ENDPOINT=http://a:4318", "http/protobuf", "http/protobuf"),
        ("EXPORTER_OTLP_ENDPOINT=http://a:4317/", "grpc", "grpc"),
        ("EXPORTER_OTLP_ENDPOINT=a:1 METRICS_EXPORTER=None", "grpc", ""),
        ("EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE", "", ""),
        ("EXPORTER_OTLP_TRACES_ENDPOINT=http://a/v1/traces", "http/protobuf", ""),
        ("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_METRICS_PROTOCOL=gRPC", "http/protobuf", "grpc"),
        ("TRACES_EXPORTER=console METRICS_EXPORTER=prometheus", "console", ""),
        ("TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc", "grpc", ""),
        ("TRACES_EXPORTER=zipkin METRICS_EXPORTER=prometheus,OTLP,otlp,", "", "http/protobuf"),
        ("EXPORTER_OTLP_ENDPOINT=a:1 EXPORTER_OTLP_PROTOCOL=udp TRACES_EXPORTER=jaeger", "grpc", "grpc"),
    ],
)
def test_variables_choose_the_exports(variables, traces, metrics):
    with mock.patch.dict(os.environ, [f"OTEL_{pair}".split("=") for pair in variables.split()]):
        clean_variables()
        assert (choose_exports("TRACES"), choose_exports("METRICS")) == (traces.split(), metrics.split())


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
    assert tracing.trace_id(get_current_span(tracing.caller_context(header))) == (TRACE_ID if valid else "")


def test_a_logged_failure_has_its_place_and_type_but_not_its_message():
    prompt = "private"
    with pytest.raises(KeyError) as caught:
        {}[prompt]
    text = describe_failure(caught.value)
    assert "test_setup.py" in text and text.endswith("KeyError") and prompt not in text
