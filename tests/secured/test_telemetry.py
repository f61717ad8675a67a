"""Traces and metrics of a real stack."""

import fnmatch
import json
import os
import re
import secrets
import signal
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from splitfire.v1 import gateway_pb2, gateway_pb2_grpc
from support.stack import wait_for

ROOT = Path(__file__).parents[2]
CALLER = "00f067aa0ba902b7"
ROLES = {"gateway", "prefill", "decode", "kvstore"}


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{CALLER}-{flags}"


def new_prompt():
    return [100 + secrets.randbelow(10_000) for _ in range(70)]


def generate(channel, secured, traceparent, max_tokens):
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    metadata = [("authorization", f"Bearer {secured.keys[0]}"), ("traceparent", traceparent)]
    request = gateway_pb2.GenerateRequest(token_ids=new_prompt(), sampling=sampling)
    return gateway_pb2_grpc.GatewayServiceStub(channel).Generate(request, metadata=metadata, timeout=200)


def paths(collector, trace_id):
    """Each span that is connected to the caller's, by the names that lead to it."""
    spans, found = collector.spans(trace_id), {}

    def descend(parent, path):
        for span in spans:
            if span.parent == parent:
                step = f"{span.service.removeprefix('splitfire-')}: {span.name.rpartition('Service/')[2]}"
                found.setdefault((*path, step), []).append(span)
                descend(span.id, (*path, step))

    descend(CALLER, ())
    return found


def scrape(secured):
    families = text_string_to_metric_families(secured.fetch("/metrics", key=None)[1].decode())
    return [sample for family in families for sample in family.samples]


def samples(secured):
    """A scrape that every service answered in time."""

    def complete():
        scraped = scrape(secured)
        return all(each.value for each in scraped if each.name == "splitfire_ready") and scraped

    return wait_for(complete, 120)


def total(samples, name, **labels):
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.mark.parametrize("api", ["POST /v1/completions", "Generate"])
def test_one_connected_trace_has_all_four_services(secured, collector, api):
    trace_id, traceparent = new_trace()
    if api == "Generate":
        with secured.channel() as channel:
            list(generate(channel, secured, traceparent, 20))
    else:
        secured.complete(new_prompt(), max_tokens=20, traceparent=traceparent)

    request = (f"gateway: {api}", f"gateway: text_completion {secured.model}")
    prefill, decode = ((*request, f"gateway: run on {role}", f"{role}: {role}") for role in ("prefill", "decode"))
    expected = {
        (*request, "gateway: Lookup", "kvstore: Lookup"),
        (*prefill, "prefill: queue"),
        (*prefill, "prefill: compute"),
        (*prefill, "prefill: kv write", "kvstore: Reserve"),
        (*decode, "decode: queue"),
        (*decode, "decode: kv read", "kvstore: Acquire"),
        (*decode, "decode: compute"),
    }
    wait_for(lambda: expected <= set(paths(collector, trace_id)))
    wait_for(lambda: sum(map(len, paths(collector, trace_id).values())) == len(collector.spans(trace_id)))
    found = paths(collector, trace_id)
    assert len(found[*decode, "decode: compute"]) == 1  # not one for each token
    compute = found[*decode, "decode: compute"][0]
    assert compute.attributes["splitfire.steps"] >= 19  # the first token is prefill's
    assert compute.attributes["splitfire.batch_size.mean"] == compute.attributes["splitfire.batch_size.max"] == 1
    assert 0 < compute.attributes["splitfire.longest_itl"] < (compute.end_ns - compute.start_ns) / 1e9
    spans = {span.id: span for span in collector.spans(trace_id)}
    for span in spans.values():
        assert span.resource["service.version"] == version("splitfire") and not span.failed
        if (parent := spans.get(span.parent)) and parent.service != span.service:
            assert (parent.kind, span.kind) == ("CLIENT", "SERVER")
    assert found[*decode, "decode: kv read"][0].attributes["splitfire.blocks_arrived"] == 3
    [span] = found[request]
    assert (
        span.attributes.items()
        >= {
            "gen_ai.operation.name": "text_completion",
            "gen_ai.request.model": secured.model,
            "gen_ai.request.max_tokens": 20,
            "gen_ai.usage.input_tokens": 70,
            "gen_ai.usage.output_tokens": 20,
            "gen_ai.response.finish_reasons": ["length"],
        }.items()
    )
    assert 0 < span.attributes["gen_ai.response.time_to_first_chunk"] < (span.end_ns - span.start_ns) / 1e9
    lines = [json.loads(line) for line in secured.log().splitlines() if trace_id in line]
    assert {line["service"] for line in lines if line["trace_id"] == trace_id} >= {"gateway", "prefill", "decode"}


def test_an_unsampled_caller_is_obeyed_and_a_malformed_one_gets_a_new_trace(secured, collector):
    unsampled, traceparent = new_trace("00")
    secured.complete(new_prompt(), traceparent=traceparent)
    secured.complete(new_prompt(), traceparent="00-nonsense", **{"x-request-id": "malformed"})
    [span] = wait_for(lambda: [s for s in collector.spans() if s.attributes.get("splitfire.request_id") == "malformed"])
    wait_for(lambda: len({each.service for each in collector.spans(span.trace_id)}) == len(ROLES))
    assert collector.spans(unsampled) == []
    roots = {each.name for each in collector.spans() if not each.parent and "Service/" in each.name}
    assert [name for name in roots if not name.startswith("splitfire.v1.GatewayService/")] == []


def test_metrics_count_what_happened(secured, collector):
    before, prompt = samples(secured), new_prompt()
    for _ in range(2):
        secured.complete(prompt, max_tokens=4)
    assert secured.fetch("/v1/completions", {"prompt": "a", "max_tokens": 5000})[0] == 400
    after = samples(secured)

    def growth(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    assert growth("splitfire_prompt_tokens_total") == 140
    assert 64 <= growth("splitfire_prompt_tokens_cached_total") < 70
    assert growth("splitfire_tokens_generated_total") == 8
    assert growth("splitfire_stage_busy_seconds_total", role="prefill", stage="0") > 0
    assert growth("gen_ai_server_request_duration_seconds_count") == 3
    assert growth("gen_ai_server_request_duration_seconds_count", error_type="INVALID_ARGUMENT") == 1
    assert growth("splitfire_inter_token_latency_seconds_count") == 6
    assert (
        growth("splitfire_handover_seconds_count") == growth("splitfire_queue_time_seconds_count", role="prefill") == 1
    )
    assert growth("splitfire_queue_time_seconds_sum", role="decode") > 0
    first, later = (f"gen_ai_server_{name}_seconds" for name in ("time_to_first_token", "time_per_output_token"))
    assert growth(f"{first}_bucket", le="+Inf") == growth(f"{later}_count") == 2
    assert (
        0 < growth(f"{first}_sum") + 3 * growth(f"{later}_sum") <= growth("gen_ai_server_request_duration_seconds_sum")
    )

    def exported_count():
        metric = collector.metrics().get("gen_ai.server.time_to_first_token")
        return metric and sum(point.count for point in metric.histogram.data_points)

    wait_for(lambda: exported_count() == total(after, f"{first}_count"))


def test_alerts_dashboard_and_docs_name_only_metrics_that_are_served(secured):
    served = {sample.name for sample in samples(secured)}
    [group] = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"]
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    pattern = re.compile(r"\b(?:splitfire_|gen_ai_server_|vllm:)\w+")
    for queries in (group["rules"], [target for panel in panels for target in panel["targets"]]):
        named = {name for query in queries for name in pattern.findall(query["expr"])}
        assert named and named <= served
    mentioned = set(re.findall(pattern.pattern + r"\*?", (ROOT / "docs/observability.md").read_text()))
    wildcards = {name for name in mentioned if name.endswith("*")}
    assert all(fnmatch.filter(served, wildcard) for wildcard in wildcards)
    assert mentioned - wildcards == {re.sub("_(bucket|count|sum)$", "", name) for name in served}


def labels_by_name(samples):
    """Each metric's labels, with the values of those that no deployment chooses. An empty label is none."""
    found, fixed = {}, ("role", "le", "gen_ai_operation_name", "gen_ai_provider_name", "error_type")
    for name, labels, *_ in samples:
        own = (f"{key}={value}" if key in fixed else key for key, value in labels.items() if value)
        found.setdefault(name, set()).update(own)
    return found


def test_the_releases_metrics_are_served_with_their_labels_and_buckets(secured):
    """The file has `labels_by_name` of a scrape of release 0.1.0."""
    released, served = json.loads((ROOT / "tests/release/metrics.json").read_text()), labels_by_name(samples(secured))
    assert released.keys() <= served.keys() and "splitfire_ready" in released
    for name, labels in released.items():
        assert set(labels) <= served[name], name


def test_a_stopped_worker_is_left_out_of_a_scrape(secured):
    prefill = secured.service("prefill")
    os.kill(prefill["pid"], signal.SIGSTOP)
    try:
        scraped = scrape(secured)
    finally:
        os.kill(prefill["pid"], signal.SIGCONT)
    own = [each for each in scraped if each.labels.get("role") == "prefill" and "address" in each.labels]
    assert [(each.name, each.value) for each in own] == [("splitfire_ready", 0)]
    wait_for(lambda: secured.service("prefill")["state"] == "ready", 120)


@pytest.mark.full
def test_a_failover_shows_in_the_trace_and_the_metrics(secured, collector):
    trace_id, traceparent = new_trace()
    before = total(samples(secured), "splitfire_failovers_total")
    with secured.channel() as channel:
        call = generate(channel, secured, traceparent, 200)
        for _ in range(3):
            next(call)
        [victim] = [each for each in secured.status()["services"] if each["role"] == "decode" and each["requests"]]
        os.kill(victim["pid"], signal.SIGKILL)
        assert list(call)[-1].usage.completion_tokens == 200
    assert total(scrape(secured), "splitfire_failovers_total") == before + 1

    request = ("gateway: Generate", f"gateway: text_completion {secured.model}")
    wait_for(lambda: (*request, "gateway: run on decode", "decode: decode") in paths(collector, trace_id))
    found = paths(collector, trace_id)
    lost, second = sorted(found[*request, "gateway: run on decode"], key=lambda span: span.start_ns)
    [failover] = found[*request, "gateway: failover"]
    assert (lost.attributes["error.type"], lost.attributes["splitfire.worker"]) == ("WORKER_LOST", victim["address"])
    assert lost.end_ns <= failover.start_ns <= second.start_ns < failover.end_ns < second.end_ns
    assert "error.type" not in found[request][0].attributes
    wait_for(lambda: all(each["state"] == "ready" for each in secured.status()["services"]), 120)
