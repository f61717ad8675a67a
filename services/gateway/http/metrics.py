"""The services' status counters, for Prometheus."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from splitfire.v1.status_pb2 import ServiceStatus

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_LABELS = ("role", "address")
_GAUGES = {
    "requests": "Requests in flight.",
    "blocks_in_use": "KV blocks that requests or leases hold.",
    "blocks_cached": "KV blocks kept for later requests.",
    "weight_bytes": "The size of a worker's weights in memory.",
    "kv_bytes": "The size of a worker's KV pool, or of a store's memory.",
}
_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens run through the model, recomputed ones too.",
    "tokens_generated": "Tokens sampled.",
    "kv_tokens_received": "Tokens whose KV was read from the store.",
    "kv_tokens_sent": "Tokens whose KV was written to the store.",
    "preemptions": "Times that a request lost its blocks for lack of room.",
}


class _Snapshot(Collector):
    def __init__(self, services: Sequence[ServiceStatus]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("splitfire_ready", "1 if the service is ready, else 0.", labels=_LABELS)
        for service in self._services:
            ready.add_metric((service.role, service.address), service.state == "ready")
        yield ready
        # A service that did not answer has no values: zeros would look like a restart.
        answered = [service for service in self._services if service.state != "unreachable"]
        for name, meaning in (_GAUGES | _COUNTERS).items():
            kind = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            family = kind(f"splitfire_{name}", meaning, labels=_LABELS)
            for service in answered:
                family.add_metric((service.role, service.address), getattr(service, name))
            yield family


def render_metrics(services: Sequence[ServiceStatus]) -> bytes:
    return generate_latest(_Snapshot(services))
