"""What an operator learns about requests from a gateway's metrics, log and spans."""

import json
import time
from types import SimpleNamespace

import grpc
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.worker_pb2 import JobError
from support.collector import Collector
from support.fake_worker import FakeStore, FakeWorker, gateway_for
from support.stack import MODEL, fetch, wait_for

FREEZE_S = 0.2
LONG_PROMPT = list(range(100, 200))


@pytest.fixture(scope="module")
def _cluster():
    with Collector() as collector, FakeWorker("prefill") as prefill, FakeWorker() as decode, FakeStore() as store:
        env = collector.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        flags = ("--api-key", "first", "second", "--min-prefill-tokens=64")
        with (
            gateway_for(prefill, decode, store, flags=flags, env=env) as gateway,
            openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="second", max_retries=0, timeout=60) as client,
            grpc.insecure_channel(gateway.grpc_address) as channel,
        ):
            stub = GatewayServiceStub(channel)
            yield SimpleNamespace(
                collector=collector, prefill=prefill, decode=decode, gateway=gateway, client=client, stub=stub
            )


@pytest.fixture
def cluster(_cluster):
    _cluster.prefill.script, _cluster.decode.script = [5], [5] * 10
    yield _cluster
    wait_for(lambda: not _cluster.decode.running)
    assert "Traceback" not in _cluster.gateway.log()


def metric(gateway, name, **labels):
    families = text_string_to_metric_families(fetch(f"{gateway.url}/metrics")[1].decode())
    samples = [each for family in families for each in family.samples if each.name == name]
    assert samples, name
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def log_line(gateway, request_id):
    def find():
        lines = (json.loads(line) for line in gateway.log().splitlines() if "duration_s" in line and line.endswith("}"))
        return next((line for line in lines if line["request_id"] == request_id), None)

    return wait_for(find)


def generate(cluster, request_id, timeout_s=60, **fields):
    metadata = [("x-api-key", "first"), ("x-request-id", request_id)]
    return cluster.stub.Generate(GenerateRequest(**fields), metadata=metadata, timeout=timeout_s)


def spans_of(cluster, request_id):
    """A request's spans by name, once the outermost has arrived."""
    trace_id = wait_for(
        lambda: [
            s.trace_id for s in cluster.collector.spans() if s.attributes.get("splitfire.request_id") == request_id
        ]
    )[0]
    wait_for(lambda: any(not span.parent for span in cluster.collector.spans(trace_id)))
    return {span.name: span for span in cluster.collector.spans(trace_id)}


def test_a_freeze_after_the_first_token_shows_in_the_metrics_and_the_log_line(cluster):
    gateway, decode = cluster.gateway, cluster.decode
    names = [
        f"splitfire_{name}_seconds_{part}" for name in ("handover", "inter_token_latency") for part in ("count", "sum")
    ]
    before = [metric(gateway, name) for name in names]
    queued_before_s = metric(gateway, "splitfire_queue_time_seconds_sum", role="decode")
    decode.script, decode.queue_seconds = [], 7
    call = generate(cluster, "frozen", token_ids=LONG_PROMPT, sampling={"max_tokens": 10})
    next(call)
    wait_for(lambda: decode.running)
    assert (metric(gateway, "vllm:num_requests_waiting"), metric(gateway, "vllm:num_requests_running")) == (1, 0)
    time.sleep(FREEZE_S)
    decode.script = [5] * 4
    for _ in range(3):
        next(call)
    assert (metric(gateway, "vllm:num_requests_waiting"), metric(gateway, "vllm:num_requests_running")) == (0, 1)
    decode.script, decode.queue_seconds = [5] * 10, 0
    assert len(list(call)) == 6

    handovers, handover_s, itls, itl_s = (metric(gateway, name) - old for name, old in zip(names, before, strict=True))
    assert (handovers, itls) == (1, 9) and FREEZE_S <= handover_s <= itl_s
    assert metric(gateway, "splitfire_queue_time_seconds_sum", role="decode") - queued_before_s == 7
    line = log_line(gateway, "frozen")
    assert (line["event"], line["tenant"], line["finish_reason"]) == ("request finished", "key-1", "length")
    assert line["workers"] == f"prefill@{cluster.prefill.address},decode@{decode.address}"
    assert (line["failovers"], line["queue_s"]) == (0, 7)
    assert line["longest_itl_s"] >= FREEZE_S and line["ttft_s"] < line["duration_s"]
    assert line["trace_id"] == spans_of(cluster, "frozen")["run on decode"].trace_id


def test_a_client_that_leaves_before_its_first_token_is_counted_and_is_no_server_error(cluster):
    before = metric(cluster.gateway, "splitfire_abandoned_wait_seconds_count")
    for request_id, script in (("no-token", []), ("one-token", [5])):
        cluster.decode.script = script
        call = generate(cluster, request_id, prompt="a")
        wait_for(lambda: cluster.decode.running)
        for _ in script:
            next(call)
        call.cancel()
        line = log_line(cluster.gateway, request_id)
        assert (line["event"], line["finish_reason"]) == ("request cut short", "CANCELLED")
        assert (line["ttft_s"] is None) == (not script)
        assert not any(span.failed for span in spans_of(cluster, request_id).values())
        wait_for(lambda: not cluster.decode.running)
    assert metric(cluster.gateway, "splitfire_abandoned_wait_seconds_count") == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_http_spans_follow_the_conventions(cluster, stream):
    request_id, messages = f"http-{stream}", [{"role": "user", "content": "Hi"}]
    response = cluster.client.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=3, stream=stream, extra_headers={"x-request-id": request_id}
    )
    response_id = {chunk.id for chunk in response}.pop() if stream else response.id
    spans = spans_of(cluster, request_id)
    server, chat, hop = (spans[name] for name in ("POST /v1/chat/completions", f"chat {MODEL}", "run on decode"))
    assert (server.attributes["url.path"], server.attributes["url.scheme"]) == ("/v1/chat/completions", "http")
    assert (chat.attributes["gen_ai.response.id"], chat.attributes["gen_ai.request.stream"]) == (response_id, stream)
    assert (server.kind, hop.kind, hop.attributes["server.port"]) == ("SERVER", "CLIENT", cluster.decode.port)
    assert log_line(cluster.gateway, request_id)["tenant"] == chat.attributes["splitfire.tenant"] == "key-2"


def test_only_the_servers_own_failure_makes_a_span_an_error(cluster):
    cluster.decode.script = [JobError(code=grpc.StatusCode.INTERNAL.value[0])]
    for code, sampling in (("INVALID_ARGUMENT", {"temperature": -1}), ("INTERNAL", {})):
        with pytest.raises(grpc.RpcError):
            list(generate(cluster, code, prompt="a", sampling=sampling))
        spans = spans_of(cluster, code)
        server, request = spans["splitfire.v1.GatewayService/Generate"], spans[f"text_completion {MODEL}"]
        assert server.attributes["rpc.response.status_code"] == request.attributes["error.type"] == code
        assert server.failed == request.failed == (code == "INTERNAL")


@pytest.mark.parametrize(("route", "field"), [("completions", "prompt"), ("responses", "input")])
def test_the_request_id_in_a_large_body_is_on_its_log_lines(gateway, route, field):
    """Such a body is parsed in a thread."""
    body = {field: "word " * 100_000, "request_id": f"large-{route}"}
    assert fetch(f"{gateway.url}/v1/{route}", body)[0] == 400
    wait_for(lambda: any("request failed" in each and f"large-{route}" in each for each in gateway.log().splitlines()))


def test_http_callers_with_a_wrong_key_are_logged_in_sum(cluster):
    for _ in range(3):
        assert fetch(f"{cluster.gateway.url}/v1/models", None, {"x-api-key": "a-guess"})[0] == 401
    log = wait_for(lambda: "refused a call" in (text := cluster.gateway.log()) and text)
    assert log.count("refused a call") == 1 and "the API key is wrong" in log and "a-guess" not in log
