"""The gateway's latency histograms, as bucket counts that prometheus-client exposes and OpenTelemetry may export.

Neither library's own histogram can count one step's ITL for hundreds of streams in one call, and either would have to
be imported before the first request.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry import metrics


@dataclass(eq=False)
class Histogram:
    name: str
    description: str
    bounds_s: tuple[float, ...]
    all_series: dict[tuple[tuple[str, str], ...], "Series"] = field(default_factory=dict)  # by attributes
    instrument: "metrics.Histogram | None" = None  # set once it is exported

    def series(self, attributes: Mapping[str, str]) -> "Series":
        """Returns the series of these attributes, which must take few values, and none that a caller chooses."""
        key = tuple(attributes.items())
        if key not in self.all_series:
            self.all_series[key] = Series(self, attributes, [0] * (len(self.bounds_s) + 1))
        return self.all_series[key]


@dataclass(eq=False, slots=True)
class Series:
    histogram: Histogram
    attributes: Mapping[str, str]
    counts: list[int]  # for each bound, then for all above
    sum_s: float = 0.0

    def observe(self, value_s: float, count: int = 1) -> None:
        self.counts[bisect_left(self.histogram.bounds_s, value_s)] += count
        self.sum_s += count * value_s
        if instrument := self.histogram.instrument:
            instrument.record(value_s, self.attributes)


_WAITS_S = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    20.0,
    40.0,
    80.0,
    160.0,
    320.0,
)

# The GenAI conventions' three, with more bounds at the ends that real requests reach.
DURATION = Histogram(
    "gen_ai.server.request.duration",
    "From a request's arrival to its last token, or to its failure.",
    tuple(0.01 * 2**power for power in range(17)),
)
TTFT = Histogram(
    "gen_ai.server.time_to_first_token",
    "From a successful request's arrival to its first token.",
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0),
)
TPOT = Histogram(
    "gen_ai.server.time_per_output_token",
    "A successful request's mean time for each token after its first.",
    (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
ITL = Histogram(
    "splitfire.inter_token_latency",
    "From each token of a completion to its next.",
    (*TPOT.bounds_s, 5.0, 10.0, 20.0, 40.0, 80.0),
)
QUEUE_TIME = Histogram("splitfire.queue_time", "How long a completion waited, in the gateway or on a worker.", _WAITS_S)
HANDOVER = Histogram("splitfire.handover", "From a completion's token on prefill to its first on decode.", _WAITS_S)
ABANDONED = Histogram("splitfire.abandoned_wait", "How long a client waited before it left with no token.", _WAITS_S)

# An instrument takes one value a call, which would cost too much for each token.
EXPORTED = (DURATION, TTFT, TPOT, QUEUE_TIME, HANDOVER, ABANDONED)
ALL = (*EXPORTED, ITL)
