"""No OTEL_* variable stops a service. As the specification says, a bad one is ignored with a warning."""

import pytest

from support.collector import Collector
from support.pipes import full_pipe
from support.traced import run_with

DURATION = "gen_ai.server.request.duration"
MALFORMED = {
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
    "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "-1",
    "OTEL_BSP_SCHEDULE_DELAY": "5s",
    "OTEL_BSP_EXPORT_TIMEOUT": "-1",
    "OTEL_METRIC_EXPORT_INTERVAL": "0",
    "OTEL_EXPORTER_OTLP_TIMEOUT": "nan",
    "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
    "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": "udp",
    "OTEL_METRICS_EXEMPLAR_FILTER": "all",
    "OTEL_METRICS_EXPORTER": "statsd",
    "OTEL_SDK_DISABLED": "0",
    "OTEL_BSP_MAX_QUEUE_SIZE": "100",  # below the default size of a batch
}
ODD = {
    "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION": "NONE",
    "OTEL_SPAN_EVENT_COUNT_LIMIT": "",
    "OTEL_TRACES_SAMPLER": "TraceIdRatio",
    "OTEL_TRACES_SAMPLER_ARG": "2",
    "OTEL_PROPAGATORS": "b3",
    "OTEL_PYTHON_METER_PROVIDER": "absent",
    "OTEL_RESOURCE_ATTRIBUTES": "team",
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "absent",
    "OTEL_EXPORTER_OTLP_HEADERS": "Bearer sesame",
}


def test_a_list_gives_each_exporter_and_json_falls_back_to_protobuf():
    variables = {"OTEL_TRACES_EXPORTER": "otlp,console", "OTEL_METRICS_EXPORTER": "Console, OTLP"}
    with Collector() as collector:
        outcome = run_with(
            collector.variables("http/protobuf") | variables | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
        )
    assert [span.name for span in collector.spans()] == ["work"] and DURATION in collector.metrics()
    assert '"name": "work"' in outcome.stdout and DURATION in outcome.stdout
    assert "OTEL_EXPORTER_OTLP_PROTOCOL is http/json" in outcome.stderr


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_malformed_values_are_named_and_the_export_goes_on(protocol):
    with Collector() as collector:
        outcome = run_with(collector.variables(protocol) | MALFORMED | ODD)
    assert [span.name for span in collector.spans()] == ["work"] and DURATION in collector.metrics(), outcome.stderr
    assert [name for name in MALFORMED if name not in outcome.stderr] == []
    assert "sesame" not in outcome.stderr


def test_an_exporter_that_cannot_be_made_is_left_out():
    variables = {"OTEL_TRACES_EXPORTER": "otlp,console", "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "absent"}
    with Collector() as collector:
        outcome = run_with(collector.variables("http/protobuf") | variables)
    assert "exporter of traces is off" in outcome.stderr and '"name": "work"' in outcome.stdout


def test_a_blocked_console_holds_up_neither_the_collector_nor_the_exit():
    with Collector() as collector, full_pipe() as (_, blocked):
        variables = collector.variables("http/protobuf") | {"OTEL_TRACES_EXPORTER": "console,otlp"}
        run_with(variables, spans=200, stdout=blocked)
    assert len(collector.spans()) == 200
