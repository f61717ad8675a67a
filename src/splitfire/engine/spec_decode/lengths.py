"""Chooses each sequence's draft length: how many of its draft tokens are worth a row of the step."""

import heapq
from dataclasses import dataclass
from math import log

from splitfire.engine.spec_decode.costs import StepCosts

_LEAST_GAIN = 0.01  # below this, the estimate's own error is larger


@dataclass(frozen=True, slots=True)
class Choice:
    lengths: list[int]
    gain: float  # the mean logarithm of each sequence's expected speed-up over a step with no drafts


def choose_lengths(chances: list[list[float]], costs: StepCosts, spare_rows: int, overhead: float = 0) -> Choice:
    """Maximises the product of the sequences' speeds: their sum would let one's long drafts slow all the others.

    `chances[sequence][index]` is the chance that a draft token and all before it are right. `overhead` is the time that
    drafting takes, in steps of one row.
    """
    sequences = len(chances)
    plain = costs.log_cost(sequences)
    offers = [(-log(1 + own[0]), sequence, 0, 1 + own[0]) for sequence, own in enumerate(chances) if own]
    heapq.heapify(offers)
    taken: list[int] = []
    idle = plain - log(costs.cost(sequences) + overhead)
    benefit, best_gain, best_rows = 0.0, idle, 0
    while offers and len(taken) < spare_rows:
        loss, sequence, index, tokens = heapq.heappop(offers)
        benefit -= loss
        taken.append(sequence)
        gain = benefit / sequences + plain - log(costs.cost(sequences + len(taken)) + overhead)
        if gain > max(best_gain, idle + _LEAST_GAIN):
            best_gain, best_rows = gain, len(taken)
        if index + 1 < len(chances[sequence]):
            more = tokens + chances[sequence][index + 1]
            heapq.heappush(offers, (log(tokens / more), sequence, index + 1, more))
    lengths = [0] * sequences
    for sequence in taken[:best_rows]:
        lengths[sequence] += 1
    return Choice(lengths, best_gain)
