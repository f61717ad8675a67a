"""Guesses with a small model, which draws with the target's own settings and random numbers.

Times here are in steps of one row of the target.
"""

from dataclasses import dataclass, field, replace
from math import exp

import numpy as np

from splitfire.engine.interfaces import DraftRunner
from splitfire.engine.plan import StepPlan
from splitfire.engine.reply import Reply
from splitfire.engine.spec_decode.costs import StepCosts
from splitfire.engine.spec_decode.draft_cache import DraftCache, Shadow
from splitfire.engine.spec_decode.lengths import Choice, choose_lengths
from splitfire.engine.spec_decode.odds import Odds
from splitfire.engine.spec_decode.speculator import Guess
from splitfire.kernels.sampling import Draw, Drawn, LogitEdits
from splitfire.planning.draft import DRAFT_STEP_TOKENS, DRAFT_STREAMS

MAX_ROUNDS = 8
CATCH_UP_TOKENS = (32, 64, DRAFT_STEP_TOKENS)  # between two steps: the most of these that takes no longer than a step
_IN_STEP_TOKENS = 2  # after a draft that was all right, the model has seen neither its last token nor the next
_HORIZON_TOKENS = 256  # a reply is expected to go on for this long, or for as long as it has, if it may

_HOPE = 0.7  # the acceptance that is assumed at first, and that estimates return to while they are not tested
_REPLY_RECOVERY, _WORKER_RECOVERY = 1 / 128, 1 / 2048  # a step
_CONFIDENCES = 5  # kinds of guess, by the draft model's own probability
_SMOOTHING = 0.1


@dataclass(eq=False, slots=True)
class _Stream:
    reply: Reply
    shadow: Shadow
    acceptance: Odds  # of one kind
    guess: Guess = field(default_factory=Guess)
    confidences: list[int] = field(default_factory=list)  # of each token of the guess
    position: int = 0  # of its first token


class DraftModel:
    def __init__(self, runner: DraftRunner, vocab_size: int, relative_cost: float) -> None:
        """`relative_cost` is a first estimate of its steps' time over the target's."""
        self.cache = DraftCache(runner.num_pages, runner.cache_groups)
        self._runner = runner
        self._vocab_size = vocab_size
        self._relative_cost = self._first_cost = relative_cost
        self._streams: dict[Reply, _Stream] = {}
        self._acceptance = Odds([_HOPE], 8, 64)
        self._by_confidence = Odds([(kind + 1) / (_CONFIDENCES + 0.5) for kind in range(_CONFIDENCES)], 8, 64)

    def propose(self, replies: list[Reply], costs: StepCosts, spare_rows: int) -> list[Guess]:
        streams = [self._follow(reply) for reply in replies]
        self._acceptance.chances[0] += _WORKER_RECOVERY * max(_HOPE - self._acceptance.chances[0], 0)
        self._relative_cost -= _WORKER_RECOVERY * max(self._relative_cost - self._first_cost, 0)
        self._catch_up(streams, costs, spare_rows)
        going, spent = [stream for stream in streams if stream.shadow.behind <= _IN_STEP_TOKENS], 0.0
        for _ in range(MAX_ROUNDS):
            if not (going := self._worth_a_round(streams, going, costs, spare_rows, spent)):
                break
            spent += self._relative_cost * costs.cost(len(going))
            going = self._guess_next(going, costs)
        return [stream.guess for stream in streams]

    def forget(self, reply: Reply) -> None:
        if stream := self._streams.pop(reply, None):
            self.cache.close(stream.shadow)

    def _follow(self, reply: Reply) -> _Stream:
        """Learns from the tokens that the reply has been given since its last guess."""
        if (stream := self._streams.get(reply)) is None:
            acceptance = Odds(self._acceptance.chances, 8, 24)
            stream = self._streams[reply] = _Stream(reply, self.cache.open(reply.sequence), acceptance)
        token_ids, own = reply.sequence.token_ids, stream.acceptance.chances
        for guessed, kind, real in zip(
            stream.guess.token_ids, stream.confidences, token_ids[stream.position :], strict=False
        ):
            self._by_confidence.count(kind, guessed == real)
            self._acceptance.count(0, guessed == real)
            stream.acceptance.count(0, guessed == real)
            if guessed != real:
                break
        if not stream.confidences:
            own[0] += _REPLY_RECOVERY * (self._acceptance.chances[0] - own[0])
        stream.guess, stream.confidences, stream.position = Guess(), [], len(token_ids)
        self.cache.settle(stream.shadow)
        return stream

    def _catch_up(self, streams: list[_Stream], costs: StepCosts, spare_rows: int) -> None:
        """Reads one chunk of one reply's tokens, if the rest of that reply is expected to repay reading them all."""
        late = [stream for stream in streams if stream.shadow.behind > _IN_STEP_TOKENS and self._room(stream)]
        if not late or (gain := self._best_gain(streams, costs, spare_rows)) <= 0:
            return
        step = costs.cost(len(streams))
        saving = (1 - exp(-gain)) * step / len(streams)  # for each token of each stream
        sizes = [size for size in CATCH_UP_TOKENS if self._relative_cost * costs.cost(size) <= step]
        chunk = max(sizes, default=CATCH_UP_TOKENS[0])
        for stream in sorted(late, key=lambda stream: stream.shadow.behind):
            sequence, owed = stream.shadow.sequence, stream.shadow.behind - 1
            tokens, start = min(owed, chunk), sequence.computed
            price = self._relative_cost * costs.cost(tokens) * owed / tokens
            if saving * _horizon(stream.reply, owed // chunk) > price and self.cache.reach(sequence, start + tokens):
                plan = StepPlan()
                self._add_run(plan, stream, start, sequence.token_ids[start : start + tokens], 0)
                self._runner.step(plan, [])
                self.cache.advance(sequence, tokens)
                return

    def _best_gain(self, streams: list[_Stream], costs: StepCosts, spare_rows: int) -> float:
        """What drafting would bring if the model had caught up with every stream."""
        best, round_cost = 0.0, self._relative_cost * costs.cost(len(streams))
        for rounds in range(1, MAX_ROUNDS + 1):
            chances = [[stream.acceptance.chances[0] ** (index + 1) for index in range(rounds)] for stream in streams]
            if (gain := choose_lengths(chances, costs, spare_rows, rounds * round_cost).gain) <= best:
                break
            best = gain
        return best

    def _worth_a_round(
        self, streams: list[_Stream], going: list[_Stream], costs: StepCosts, spare_rows: int, spent: float
    ) -> list[_Stream]:
        """Those whose next guess would be checked, unless the step would do better without the round."""
        if not (able := {stream for stream in going if len(stream.guess.token_ids) < self._room(stream)}):
            return []

        def choose(hopeful: set[_Stream]) -> Choice:
            chances = [
                [*each.guess.chances, each.guess.chance * each.acceptance.chances[0]]
                if each in hopeful
                else each.guess.chances
                for each in streams
            ]
            round_cost = self._relative_cost * costs.cost(len(hopeful)) if hopeful else 0
            return choose_lengths(chances, costs, spare_rows, spent + round_cost)

        if (more := choose(able)).gain <= choose(set()).gain:
            return []
        return [each for each, length in zip(streams, more.lengths, strict=True) if length > len(each.guess.token_ids)]

    def _guess_next(self, streams: list[_Stream], costs: StepCosts) -> list[_Stream]:
        """One step of the draft model. Returns those that can go on."""
        plan, running = StepPlan(), list[_Stream]()
        for stream in streams:
            sequence, guessed = stream.shadow.sequence, stream.guess.token_ids
            end, run = stream.position + len(guessed), guessed[-1:] or sequence.token_ids[sequence.computed :]
            if len(running) < DRAFT_STREAMS and self.cache.reach(sequence, end):
                self._add_run(plan, stream, end - len(run), run, 1)
                running.append(stream)
        if not running:
            return []
        draws = [self._own_draw(stream.reply.draw_after(stream.guess.token_ids)) for stream in running]
        busy_s = self._runner.busy_s
        drawn = self._runner.step(plan, draws)
        if costs.one_row_s:
            measured = (self._runner.busy_s - busy_s) / (costs.one_row_s * costs.cost(len(plan.token_ids)))
            self._relative_cost += _SMOOTHING * (min(measured, 2 * self._relative_cost) - self._relative_cost)
        return [stream for stream, each in zip(running, drawn, strict=True) if self._take(stream, each)]

    def _take(self, stream: _Stream, drawn: Drawn) -> bool:
        shadow, guess = stream.shadow, stream.guess
        if guess.token_ids:
            shadow.ahead.append(guess.token_ids[-1])
        else:
            self.cache.advance(shadow.sequence, shadow.behind)
        if not 0 <= drawn.token_id < self._vocab_size:
            return False
        stream.confidences.append(kind := min(int(exp(drawn.logprob) * _CONFIDENCES), _CONFIDENCES - 1))
        guess.add(drawn.token_id, self._by_confidence.chances[kind])
        return stream.reply.viable(guess.token_ids) == len(guess.token_ids)

    def _room(self, stream: _Stream) -> int:
        return max(min(stream.reply.draft_room, self._runner.max_model_len - stream.position), 0)

    def _add_run(self, plan: StepPlan, stream: _Stream, start: int, token_ids: list[int], outputs: int) -> None:
        last = self._runner.vocab_size - 1  # the target may pad its vocabulary further, and even draw the padding
        run = [min(token_id, last) for token_id in token_ids]
        plan.add(stream.shadow.sequence.tables, start, run, outputs, len(run) - 1)  # never a prompt's step

    def _own_draw(self, draw: Draw) -> Draw:
        """With the guess's probability, and for its own number of columns."""
        columns, edits, allowed = self._runner.vocab_size, draw.edits, draw.allowed
        if columns != self._vocab_size:
            if edits:
                own = edits.token_ids < columns
                edits = LogitEdits(edits.token_ids[own], edits.penalties[own], edits.shifts[own]) if own.any() else None
            if allowed is not None:
                words = -(-columns // 32)
                allowed = np.pad(allowed[:words], (0, max(words - len(allowed), 0)))
        return replace(draw, top_logprobs=0, edits=edits, allowed=allowed)


def _horizon(reply: Reply, wait_tokens: int) -> int:
    """How many tokens it is expected to have left after so many more."""
    length = len(reply.sequence.token_ids)
    return (
        min(reply.sequence.max_kv_tokens - length, max(length - reply.job.prompt_tokens, _HORIZON_TOKENS)) - wait_tokens
    )
