"""How many of each stream's guesses are worth a row."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from math import log

from splitfire.engine.spec_decode.costs import StepCosts

_LEAST_GAIN = 0.01  # below this, the estimate's own error is larger


@dataclass(frozen=True, slots=True)
class Choice:
    lengths: list[int]
    gain: float  # the mean logarithm of each stream's expected speed-up over a step with no drafts


def choose_lengths(
    chances: Sequence[Sequence[float]], costs: StepCosts, spare_rows: int, overhead: float = 0
) -> Choice:
    """Maximises the product of the streams' speeds: their sum would let one stream's long drafts slow all the others.

    `chances[stream][index]` is the chance that a guess and all before it are right. `overhead` is the time that
    guessing takes, in steps of one row.
    """
    streams = len(chances)
    plain = costs.log_cost(streams)
    offers = [(-log(1 + own[0]), stream, 0, 1 + own[0]) for stream, own in enumerate(chances) if own]
    heapq.heapify(offers)
    taken: list[int] = []
    idle = plain - log(costs.cost(streams) + overhead)
    benefit, best_gain, best_rows = 0.0, idle, 0
    while offers and len(taken) < spare_rows:
        loss, stream, index, tokens = heapq.heappop(offers)
        benefit -= loss
        taken.append(stream)
        gain = benefit / streams + plain - log(costs.cost(streams + len(taken)) + overhead)
        if gain > max(best_gain, idle + _LEAST_GAIN):
            best_gain, best_rows = gain, len(taken)
        if index + 1 < len(chances[stream]):
            more = tokens + chances[stream][index + 1]
            heapq.heappush(offers, (log(tokens / more), stream, index + 1, more))
    lengths = [0] * streams
    for stream in taken[:best_rows]:
        lengths[stream] += 1
    return Choice(lengths, best_gain)
