"""The gateway's latency histograms, which prometheus-client keeps for `/metrics` and OpenTelemetry may export."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import prometheus_client
from prometheus_client import values
from prometheus_client.utils import floatToGoString

if TYPE_CHECKING:
    from opentelemetry import metrics

# A gateway is one process. With the PROMETHEUS_MULTIPROC_DIR of a vLLM set-up, the counts would be kept in files.
values.ValueClass = values.MutexValue
prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

MODEL = "gen_ai.request.model"
_GEN_AI = ("gen_ai.operation.name", "gen_ai.provider.name", MODEL)
_WAITS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)


class Latency:
    """One histogram in both libraries. Prometheus's names are those that an OpenTelemetry collector would give it."""

    def __init__(self, name: str, description: str, bounds_s: Sequence[float], keys: Sequence[str] = (MODEL,)) -> None:
        self.name = name
        self.description = description
        self.bounds_s = bounds_s
        self._keys = keys
        own_name, *labels = (each.replace(".", "_") for each in (name, *keys))
        self.scraped = prometheus_client.Histogram(
            own_name, description, labels, unit="seconds", registry=None, buckets=bounds_s
        )
        self.exported: metrics.Histogram | None = None  # set if there is an exporter

    def series(self, attributes: Mapping[str, str]) -> prometheus_client.Histogram:
        """Returns the series of these attributes, which must take few values, and none that a caller chooses."""
        return self.scraped.labels(*[attributes.get(key, "") for key in self._keys])

    def observe(self, value_s: float, attributes: Mapping[str, str]) -> None:
        self.series(attributes).observe(value_s)
        if self.exported:
            self.exported.record(value_s, attributes)


# The GenAI conventions' three, with more bounds at the ends that real requests reach.
DURATION = Latency(
    "gen_ai.server.request.duration",
    "From a request's arrival to its last token, or to its failure.",
    [0.01 * 2**power for power in range(17)],
    (*_GEN_AI, "error.type"),
)
TTFT = Latency(
    "gen_ai.server.time_to_first_token",
    "From a successful request's arrival to its first token.",
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80),
    _GEN_AI,
)
TPOT = Latency(
    "gen_ai.server.time_per_output_token",
    "A successful request's mean time for each token after its first.",
    (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
    _GEN_AI,
)
QUEUE_TIME = Latency(
    "splitfire.queue_time", "How long a completion waited, in the gateway or on a worker.", _WAITS_S, (MODEL, "role")
)
HANDOVER = Latency("splitfire.handover", "From a completion's token on prefill to its first on decode.", _WAITS_S)
ABANDONED = Latency("splitfire.abandoned_wait", "How long a client waited before it left with no token.", _WAITS_S)
ALL = (DURATION, TTFT, TPOT, QUEUE_TIME, HANDOVER, ABANDONED)


class ItlCounts:
    """One model's inter-token latencies, by bucket.

    Both libraries' histograms take one value a call, and a step gives the same ITL to hundreds of streams.
    """

    name = "splitfire.inter_token_latency"
    bounds_s = (*TPOT.bounds_s, 5, 10, 20, 40, 80)

    def __init__(self) -> None:
        self.sum_s = 0.0
        self._counts = [0] * (len(self.bounds_s) + 1)

    def observe(self, value_s: float, count: int = 1) -> None:
        self._counts[bisect_left(self.bounds_s, value_s)] += count
        self.sum_s += count * value_s

    def buckets(self) -> list[tuple[str, float]]:
        """Returns the cumulative counts, as prometheus-client's `HistogramMetricFamily` takes them."""
        return list(zip(map(floatToGoString, (*self.bounds_s, float("inf"))), accumulate(self._counts), strict=True))
