"""Acceptance rates: how often draft tokens of each kind have been accepted."""

from collections.abc import Iterable


class AcceptanceRates:
    """Running means, which start from priors that weigh as `weight` tokens, and follow the last `memory` or so."""

    def __init__(self, priors: Iterable[float], weight: float, memory: float) -> None:
        self.chances = list(priors)
        self._weights = [weight] * len(self.chances)
        self._memory = memory

    def count(self, kind: int, right: bool) -> None:
        self._weights[kind] = weight = min(self._weights[kind] + 1, self._memory)
        self.chances[kind] += (right - self.chances[kind]) / weight
