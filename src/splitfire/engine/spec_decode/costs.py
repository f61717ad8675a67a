"""The cost model of speculation: what more rows add to a step's time, on this machine and under this load.

Only the ratios of consecutive steps are learned from, so longer contexts and a busier host leave the curve as it is.
"""

from bisect import bisect_right
from itertools import accumulate, pairwise
from math import exp, log

# Kernels work in tiles of a few rows, so the curve starts with stairs.
_KNOTS = [log(rows) for rows in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)]
_SPANS = [high - low for low, high in pairwise(_KNOTS)]
# Until it is measured, reading the weights is taken to cost as much as this many rows. Both err towards short drafts.
CPU_WEIGHTS_ROWS, GPU_WEIGHTS_ROWS = 3, 64
_STEEPEST = 1.5
_LEARNING_RATE = 0.25
_NOISE = 0.1  # steps of nearly the same size say little about the slope between them
_LARGEST_SURPRISE = 0.4  # a step that was interrupted counts for no more than this
_FORGETTING = 0.002  # so that sizes which once measured badly are tried again


class StepCosts:
    """The logarithm of a step's time, as a piecewise linear function of the logarithm of its rows."""

    def __init__(self, weights_rows: int = CPU_WEIGHTS_ROWS) -> None:
        self.one_row_s = 0.0  # of late; 0 until a step has been measured
        # The second row is taken to be free, or a draft model might never be tried, and its cost never be measured.
        heights = [log(weights_rows + max(exp(knot), 2)) for knot in _KNOTS]
        self._priors = [(high - low) / span for (low, high), span in zip(pairwise(heights), _SPANS, strict=True)]
        self._slopes = self._priors
        self._heights = self._integrate()
        self._last: tuple[int, float] | None = None

    def log_cost(self, rows: int) -> float:
        at = log(rows)
        span = min(bisect_right(_KNOTS, at), len(_SPANS)) - 1
        return self._heights[span] + self._slopes[span] * (at - _KNOTS[span])

    def cost(self, rows: int) -> float:
        """Returns the time of a step with `rows` rows, as a multiple of a step with one."""
        return exp(self.log_cost(rows))

    def record(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        if self._last and self._last[0] != rows:
            self._learn(*self._last, rows, seconds)
        self._last = rows, seconds
        one_row_s = seconds / self.cost(rows)
        self.one_row_s += _LEARNING_RATE * (one_row_s - self.one_row_s) if self.one_row_s else one_row_s

    def interrupt(self) -> None:
        """Forgets the last step, so that the next is not compared with it."""
        self._last = None

    def _learn(self, last_rows: int, last_s: float, rows: int, seconds: float) -> None:
        """Updates the slopes between two steps' sizes, by normalised least mean squares."""
        surprise = log(seconds / last_s) - (self.log_cost(rows) - self.log_cost(last_rows))
        surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        start, end = log(last_rows), log(rows)
        crossed = [min(max(end, low), high) - min(max(start, low), high) for low, high in pairwise(_KNOTS)]
        rate = _LEARNING_RATE * surprise / (sum(part * part for part in crossed) + _NOISE)
        self._slopes = [
            max(0, min(slope + rate * part + _FORGETTING * (prior - slope), _STEEPEST))
            for slope, part, prior in zip(self._slopes, crossed, self._priors, strict=True)
        ]
        self._heights = self._integrate()

    def _integrate(self) -> list[float]:
        return [0.0, *accumulate(slope * span for slope, span in zip(self._slopes, _SPANS, strict=True))]
