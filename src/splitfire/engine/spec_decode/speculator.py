"""Speculative decoding: chooses the draft tokens that each sequence's next step will verify.

Nothing here can change a completion. A step samples its own token at every drafted position, and a draft token counts
only if it is that token.
"""

from dataclasses import dataclass, field
from typing import Protocol

from splitfire.engine.sequence import Sequence
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.lengths import choose_lengths
from splitfire.engine.step import StepPlan


@dataclass(frozen=True, slots=True)
class Draft:
    token_ids: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token and all before it are accepted

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token_id: int, chance: float) -> None:
        """Appends a token, whose `chance` is that of its acceptance if those before it are accepted."""
        self.chances.append(self.chance * chance)
        self.token_ids.append(token_id)


class Proposer(Protocol):
    uses_device: bool  # then it would only wait behind a step that was launched ahead, so none is

    def propose(self, sequences: list[Sequence], costs: StepCosts, spare_rows: int) -> list[Draft]:
        """Returns a draft for each sequence, no longer than its `max_draft_tokens`."""

    def forget(self, sequence: Sequence) -> None:
        """Drops what it keeps for a sequence that has stopped running, for now or for good."""


class Speculator:
    def __init__(self, proposer: Proposer, costs: StepCosts, max_outputs: int) -> None:
        self.max_outputs = max_outputs  # the rows of logits that a step can have
        self.uses_device = proposer.uses_device
        self._costs = costs
        self._proposer = proposer

    def measure(self, plan: StepPlan, seconds: float) -> None:
        if plan.has_prefill:
            self._costs.interrupt()
        else:
            self._costs.record(len(plan.token_ids), seconds)

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Returns the drafts that are worth their rows, for sequences that have just been given a token."""
        spare_rows = self.max_outputs - len(sequences)
        if not sequences or spare_rows <= 0:
            return {}
        drafts = self._proposer.propose(sequences, self._costs, spare_rows)
        lengths = choose_lengths([draft.chances for draft in drafts], self._costs, spare_rows).lengths
        chosen = {}
        for sequence, draft, length in zip(sequences, drafts, lengths, strict=True):
            if length and (viable := sequence.viable_length(draft.token_ids[:length])):
                chosen[sequence] = draft.token_ids[:viable]
        return chosen

    def forget(self, sequence: Sequence) -> None:
        self._proposer.forget(sequence)
