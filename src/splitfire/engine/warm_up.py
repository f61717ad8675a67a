"""Steps of every size, which a GPU worker runs before it is ready: they compile kernels, and connect NCCL."""

from collections.abc import Iterator

import numpy as np

from splitfire.engine.sampler import Constraints, SlotParams
from splitfire.engine.step import StepPlan
from splitfire.kernels.sampler import LOGIT_EDIT
from splitfire.planning.memory import StepLimits


def warm_up_steps(limits: StepLimits) -> Iterator[tuple[StepPlan, Constraints]]:
    """Yields the same steps on every rank. A new batch's tables all name page 0, which is left holding nonsense."""
    for sequences in _doubling(limits.sequences):
        yield _step([1] * sequences)
    for tokens in _doubling(limits.tokens)[1:]:
        whole, rest = divmod(tokens, limits.context_tokens)
        yield _step(([limits.context_tokens] * whole + [rest] * bool(rest))[: limits.sequences])


def _doubling(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _step(lengths: list[int]) -> tuple[StepPlan, Constraints]:
    plan = StepPlan(decodes=lengths.count(1) if max(lengths) == 1 else 0)
    for slot, length in enumerate(lengths):
        plan.add_run(slot, 0, [0] * length, 1)
        plan.new_slots.append(SlotParams(slot, 0.5 * (slot % 2), 2, 0.9, 0.1, 2, 0))
    return plan, Constraints(edits={0: np.array([(0, 2, 1)], LOGIT_EDIT)})
