"""The draft-model proposer: a small model that samples with the target's own parameters and random numbers.

Times here are in steps of one row of the target.
"""

from dataclasses import dataclass, field
from math import exp

import numpy as np

from splitfire.engine.interfaces import ModelRunner
from splitfire.engine.sampler import Constraints, SlotParams
from splitfire.engine.sequence import Sequence
from splitfire.engine.spec_decode.acceptance import AcceptanceRates
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.draft_cache import DraftCache, DraftSequence
from splitfire.engine.spec_decode.lengths import Choice, choose_lengths
from splitfire.engine.spec_decode.speculator import Draft
from splitfire.engine.step import StepPlan
from splitfire.kernels.sampler import LogitEdits, TokenMask
from splitfire.planning.draft import DRAFT_SEQUENCES, DRAFT_STEP_TOKENS

MAX_ROUNDS = 8
CATCH_UP_TOKENS = (32, 64, DRAFT_STEP_TOKENS)  # between two steps: the most of these that takes no longer than a step
_IN_STEP_TOKENS = 2  # after a draft that was all right, the model has seen neither its last token nor the next
_HORIZON_TOKENS = 256  # a sequence is expected to go on for this long, or for as long as it has, if it may

_PRIOR = 0.7  # the acceptance rate assumed at first, and that estimates return to while they are not tested
_SEQUENCE_RECOVERY, _WORKER_RECOVERY = 1 / 128, 1 / 2048  # a step
_CONFIDENCES = 5  # kinds of draft token, by the draft model's own probability
_SMOOTHING = 0.1


@dataclass(eq=False, slots=True)
class _Drafting:
    sequence: Sequence
    own: DraftSequence
    acceptance: AcceptanceRates  # of one kind
    draft: Draft = field(default_factory=Draft)
    confidences: list[int] = field(default_factory=list)  # of each token of the draft
    position: int = 0  # of its first token


class DraftModel:
    uses_device = True

    def __init__(self, runner: ModelRunner, vocab_size: int, relative_cost: float) -> None:
        """`relative_cost` is a first estimate of its steps' time over the target's."""
        self.cache = DraftCache(runner.cache_groups, runner.pool_pages)
        self._runner = runner
        self._vocab_size = vocab_size
        self._relative_cost = self._first_cost = relative_cost
        self._states: dict[Sequence, _Drafting] = {}
        self._acceptance = AcceptanceRates([_PRIOR], 8, 64)
        self._by_confidence = AcceptanceRates(
            [(kind + 1) / (_CONFIDENCES + 0.5) for kind in range(_CONFIDENCES)], 8, 64
        )

    def propose(self, sequences: list[Sequence], costs: StepCosts, spare_rows: int) -> list[Draft]:
        states = [self._follow(sequence) for sequence in sequences]
        self._acceptance.chances[0] += _WORKER_RECOVERY * max(_PRIOR - self._acceptance.chances[0], 0)
        self._relative_cost -= _WORKER_RECOVERY * max(self._relative_cost - self._first_cost, 0)
        self._catch_up(states, costs, spare_rows)
        going, spent = [state for state in states if state.own.behind <= _IN_STEP_TOKENS], 0.0
        for _ in range(MAX_ROUNDS):
            if not (going := self._worth_a_round(states, going, costs, spare_rows, spent)):
                break
            spent += self._relative_cost * costs.cost(len(going))
            going = self._draft_next(going, costs)
        return [state.draft for state in states]

    def forget(self, sequence: Sequence) -> None:
        if state := self._states.pop(sequence, None):
            self.cache.close(state.own)

    def _follow(self, sequence: Sequence) -> _Drafting:
        """Learns from the tokens that the sequence has been given since its last draft."""
        if (state := self._states.get(sequence)) is None:
            acceptance = AcceptanceRates(self._acceptance.chances, 8, 24)
            state = self._states[sequence] = _Drafting(sequence, self.cache.open(sequence.cache), acceptance)
        token_ids, own = sequence.token_ids, state.acceptance.chances
        for drafted, kind, real in zip(
            state.draft.token_ids, state.confidences, token_ids[state.position :], strict=False
        ):
            self._by_confidence.count(kind, drafted == real)
            self._acceptance.count(0, drafted == real)
            state.acceptance.count(0, drafted == real)
            if drafted != real:
                break
        if not state.confidences:
            own[0] += _SEQUENCE_RECOVERY * (self._acceptance.chances[0] - own[0])
        state.draft, state.confidences, state.position = Draft(), [], len(token_ids)
        self.cache.settle(state.own)
        return state

    def _catch_up(self, states: list[_Drafting], costs: StepCosts, spare_rows: int) -> None:
        """Prefills one chunk of one sequence, if the rest of its completion is expected to repay all of its chunks."""
        late = [state for state in states if state.own.behind > _IN_STEP_TOKENS and self._room(state)]
        if not late or (gain := self._best_gain(states, costs, spare_rows)) <= 0:
            return
        step = costs.cost(len(states))
        saving = (1 - exp(-gain)) * step / len(states)  # for each token of each sequence
        sizes = [size for size in CATCH_UP_TOKENS if self._relative_cost * costs.cost(size) <= step]
        chunk = max(sizes, default=CATCH_UP_TOKENS[0])
        for state in sorted(late, key=lambda state: state.own.behind):
            own, owed = state.own, state.own.behind - 1
            tokens, start = min(owed, chunk), own.computed
            price = self._relative_cost * costs.cost(tokens) * owed / tokens
            if saving * _horizon(state.sequence, owed // chunk) > price and self.cache.reach(own, start + tokens):
                plan = StepPlan()
                self._add_run(plan, state, start, own.cache.token_ids[start : start + tokens], 0)
                self._runner.execute(plan)
                self._runner.sample(Constraints()).result()
                self.cache.advance(own, tokens)
                return

    def _best_gain(self, states: list[_Drafting], costs: StepCosts, spare_rows: int) -> float:
        """Returns what drafting would bring if the model had caught up with every sequence."""
        best, round_cost = 0.0, self._relative_cost * costs.cost(len(states))
        for rounds in range(1, MAX_ROUNDS + 1):
            chances = [[state.acceptance.chances[0] ** (index + 1) for index in range(rounds)] for state in states]
            if (gain := choose_lengths(chances, costs, spare_rows, rounds * round_cost).gain) <= best:
                break
            best = gain
        return best

    def _worth_a_round(
        self, states: list[_Drafting], going: list[_Drafting], costs: StepCosts, spare_rows: int, spent: float
    ) -> list[_Drafting]:
        """Lists those whose next draft token would be verified, unless the step is better off without the round."""
        if not (able := {state for state in going if len(state.draft.token_ids) < self._room(state)}):
            return []

        def choose(hopeful: set[_Drafting]) -> Choice:
            chances = [
                [*each.draft.chances, each.draft.chance * each.acceptance.chances[0]]
                if each in hopeful
                else each.draft.chances
                for each in states
            ]
            round_cost = self._relative_cost * costs.cost(len(hopeful)) if hopeful else 0
            return choose_lengths(chances, costs, spare_rows, spent + round_cost)

        if (more := choose(able)).gain <= choose(set()).gain:
            return []
        return [each for each, length in zip(states, more.lengths, strict=True) if length > len(each.draft.token_ids)]

    def _draft_next(self, states: list[_Drafting], costs: StepCosts) -> list[_Drafting]:
        """Runs one step of the draft model, and returns the sequences that can go on."""
        plan, running = StepPlan(), list[_Drafting]()
        for state in states:
            own, drafted = state.own, state.draft.token_ids
            end, run = state.position + len(drafted), drafted[-1:] or own.cache.token_ids[own.computed :]
            if len(running) < DRAFT_SEQUENCES and self.cache.reach(own, end):
                self._add_run(plan, state, end - len(run), run, 1)
                running.append(state)
        if not running:
            return []
        self._runner.execute(plan)
        constraints = Constraints()
        for row, state in enumerate(running):
            constraints.add(row, *self._for_own_vocabulary(*state.sequence.constraints_after(state.draft.token_ids)))
        output = self._runner.sample(constraints).result()
        if costs.one_row_s:
            measured = output.seconds / (costs.one_row_s * costs.cost(len(plan.token_ids)))
            self._relative_cost += _SMOOTHING * (min(measured, 2 * self._relative_cost) - self._relative_cost)
        tokens = zip(running, output.sampled["token_id"].tolist(), output.sampled["logprob"].tolist(), strict=True)
        return [state for state, token_id, logprob in tokens if self._take(state, token_id, logprob)]

    def _take(self, state: _Drafting, token_id: int, logprob: float) -> bool:
        own, draft = state.own, state.draft
        if draft.token_ids:
            own.ahead.append(draft.token_ids[-1])
        else:
            self.cache.advance(own, own.behind)
        if not 0 <= token_id < self._vocab_size:
            return False
        state.confidences.append(kind := min(int(exp(logprob) * _CONFIDENCES), _CONFIDENCES - 1))
        draft.add(token_id, self._by_confidence.chances[kind])
        return state.sequence.viable_length(draft.token_ids) == len(draft.token_ids)

    def _room(self, state: _Drafting) -> int:
        return max(min(state.sequence.max_draft_tokens, self._runner.max_model_len - state.position), 0)

    def _add_run(self, plan: StepPlan, state: _Drafting, start: int, token_ids: list[int], outputs: int) -> None:
        """Adds a sequence's tokens to the draft model's step.

        Any number of sequences may have pages here, so each takes a slot for one step only.
        """
        slot, last = len(plan.slots), self._runner.vocab_size - 1  # the target may pad its vocabulary further
        plan.add_run(slot, start, [min(token_id, last) for token_id in token_ids], outputs)
        plan.decodes += 1
        plan.new_slots.append(SlotParams.of(slot, state.sequence.job.sampling)._replace(top_logprobs=0))
        for group, table in enumerate(state.own.cache.tables):
            for index, page in enumerate(table.pages, table.first):
                plan.table_entries += group, slot, index, page

    def _for_own_vocabulary(
        self, edits: LogitEdits | None, mask: TokenMask | None
    ) -> tuple[LogitEdits | None, TokenMask | None]:
        if (columns := self._runner.vocab_size) != self._vocab_size:
            words = -(-columns // 32)
            edits = None if edits is None else edits[edits["token_id"] < columns]
            if mask is not None:
                mask = np.pad(mask[:words], (0, max(words - len(mask), 0)))
                mask[-1] &= 0xFFFFFFFF >> -columns % 32
                mask = mask if mask.any() else None  # the request allows only tokens that the draft model lacks
        return edits, mask


def _horizon(sequence: Sequence, wait_tokens: int) -> int:
    """Returns how many tokens a sequence is expected to have left after so many more."""
    length = len(sequence.token_ids)
    return (
        min(sequence.cache.max_kv_tokens - length, max(length - sequence.job.prompt_tokens, _HORIZON_TOKENS))
        - wait_tokens
    )
