"""Steps of every size, which a GPU worker runs before it is ready: they compile kernels, and connect NCCL."""

from collections.abc import Iterator
from itertools import accumulate, cycle, islice

import numpy as np

from splitfire.engine.plan import StepPlan
from splitfire.kernels.sampling import Draw, LogitEdits
from splitfire.kv.keys import blocks_for
from splitfire.planning.memory import StepLimits

_EDITS = LogitEdits(np.zeros(1, np.int32), np.full(1, 2, np.float32), np.ones(1, np.float32))
_DRAWS = (Draw(), Draw(1.0, uniform=0.5), Draw(top_logprobs=2, edits=_EDITS), Draw(0.5, 2, 0.9, 0.1, 0.5, 2, _EDITS))


def warm_up_steps(limits: StepLimits, groups: int) -> Iterator[tuple[StepPlan, list[Draw]]]:
    """The same on every rank. Each block is page 0, which they leave holding nonsense."""
    for streams in _doubling(limits.sequences):
        yield _step([1] * streams, groups)
    for tokens in _doubling(limits.tokens)[1:]:
        whole, rest = divmod(tokens, limits.context_tokens)
        yield _step(([limits.context_tokens] * whole + [rest] * bool(rest))[: limits.sequences], groups)


def _doubling(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _step(lengths: list[int], groups: int) -> tuple[StepPlan, list[Draw]]:
    page_counts = [blocks_for(length) for length in lengths for _ in range(groups)]
    plan = StepPlan(
        token_ids=[0] * sum(lengths),
        starts=[0] * len(lengths),
        lengths=lengths,
        page_ids=[0] * sum(page_counts),
        page_counts=page_counts,
        output_rows=[end - 1 for end in accumulate(lengths)],
    )
    return plan, list(islice(cycle(_DRAWS), len(lengths)))
