"""Gives streams the drafts that their next step will check.

Nothing here can change a reply: a step draws its own token at every drafted position, and a guess counts only if it
is that token.
"""

from dataclasses import dataclass, field
from typing import Protocol

from splitfire.engine.plan import StepPlan
from splitfire.engine.reply import Reply
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.lengths import choose_lengths


@dataclass(frozen=True, slots=True)
class Guess:
    token_ids: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token and all before it are right

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token_id: int, chance: float) -> None:
        """`chance` is given that those before it are right."""
        self.chances.append(self.chance * chance)
        self.token_ids.append(token_id)


class Proposer(Protocol):
    def propose(self, replies: list[Reply], costs: StepCosts, spare_rows: int) -> list[Guess]:
        """One for each of the streams of a step, no longer than its `draft_room`."""

    def forget(self, reply: Reply) -> None:
        """It has stopped running, for now or for good."""


class Speculator:
    def __init__(self, proposer: Proposer, costs: StepCosts, max_outputs: int) -> None:
        self.max_outputs = max_outputs  # the rows of logits that a step can have
        self._costs = costs
        self._proposer = proposer

    def measure(self, plan: StepPlan, seconds: float) -> None:
        if plan.has_prompts:
            self._costs.interrupt()
        else:
            self._costs.record(len(plan.token_ids), seconds)

    def draft(self, replies: list[Reply]) -> None:
        """For streams that have just been given a token."""
        spare_rows = self.max_outputs - len(replies)
        if not replies or spare_rows <= 0:
            return
        guesses = self._proposer.propose(replies, self._costs, spare_rows)
        lengths = choose_lengths([guess.chances for guess in guesses], self._costs, spare_rows).lengths
        for reply, guess, length in zip(replies, guesses, lengths, strict=True):
            if draft := guess.token_ids[:length]:
                reply.sequence.draft = draft[: reply.viable(draft)]

    def forget(self, reply: Reply) -> None:
        self._proposer.forget(reply)
