"""The GenAI conventions' latency histograms. They count here for /metrics, which needs no SDK."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass
class Series:
    counts: list[int]  # for each bound, then for all above
    sum_s: float = 0.0


@dataclass
class Histogram:
    name: str
    meaning: str
    bounds_s: tuple[float, ...]
    series: dict[tuple[tuple[str, str], ...], Series] = field(default_factory=dict)  # by attributes
    export: Callable[[float, Mapping[str, str]], None] | None = None

    def series_for(self, attributes: Mapping[str, str]) -> Series:
        """Returns the series of these attributes, which must take few values, and none that a caller chooses."""
        key = tuple(attributes.items())
        if key not in self.series:
            self.series[key] = Series([0] * (len(self.bounds_s) + 1))
        return self.series[key]

    def observe(self, value_s: float, attributes: Mapping[str, str]) -> None:
        series = self.series_for(attributes)
        series.counts[bisect_left(self.bounds_s, value_s)] += 1
        series.sum_s += value_s
        if self.export:
            self.export(value_s, attributes)


# The conventions' bounds, with more at the ends that real requests reach.
DURATION = Histogram(
    "gen_ai.server.request.duration",
    "From a request's arrival to its last token, or to its failure.",
    tuple(0.01 * 2**power for power in range(17)),
)
FIRST_TOKEN = Histogram(
    "gen_ai.server.time_to_first_token",
    "From a successful request's arrival to its first token.",
    (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0),
)
PER_TOKEN = Histogram(
    "gen_ai.server.time_per_output_token",
    "A successful request's mean time for each token after its first.",
    (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5),
)
ALL = (DURATION, FIRST_TOKEN, PER_TOKEN)
