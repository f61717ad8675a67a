"""Proposers for the engine's tests."""

import random
from functools import cache

from splitfire.engine.spec_decode.costs import GPU_WEIGHTS_ROWS, StepCosts
from splitfire.engine.spec_decode.draft_model import DraftModel
from splitfire.engine.spec_decode.speculator import Guess, Speculator
from splitfire.kernels.sampling import Drawn
from support.engine_rig import right_reply
from support.fake_runner import NO_WINDOWS, POISON, VOCAB_SIZE, FakeRunner

OUTPUTS = 40


class Script:
    """Knows each reply, and is sure of its guesses, of which a share is wrong."""

    def __init__(self, wrong, windows=NO_WINDOWS, lengths=(1, 2, 5, 31), reply_of=None):
        self._random, self._wrong, self._lengths = random.Random(0), wrong, lengths
        reply_of = reply_of or (lambda job: right_reply(job, windows=windows))
        self._text_of = cache(lambda reply: reply.job.token_ids + reply_of(reply.job))

    def propose(self, replies, costs, spare_rows):
        return [self._guess(reply) for reply in replies]

    def forget(self, reply):
        pass

    def _guess(self, reply):
        length = min(self._random.choice(self._lengths), reply.draft_room)
        right = self._text_of(reply)[len(reply.sequence.token_ids) :][:length]
        token_ids = [(token + 1) % POISON if self._random.random() < self._wrong else token for token in right]
        return Guess(token_ids, [1.0] * len(token_ids))


class Twin(FakeRunner):
    """The fake model again, as a draft model that errs at a share of its draws, and is always confident."""

    def __init__(self, wrong, relative_cost, num_pages=64, **settings):
        super().__init__(num_pages, step_s=lambda rows: relative_cost * (3 + rows), **settings)
        self.wrong, self._random = wrong, random.Random(0)

    def step(self, plan, draws):
        return self.submit(plan, draws).result()

    def run(self, plan, draws):
        drawn = super().run(plan, draws, shares_pages=True)
        return [Drawn((each.token_id + (self._random.random() < self.wrong)) % POISON) for each in drawn]


def scripted(*arguments, **settings):
    return Speculator(Script(*arguments, **settings), StepCosts(), OUTPUTS)


def with_twin(wrong, relative_cost=0.05, weights_rows=GPU_WEIGHTS_ROWS, **settings):
    """The speculator, its draft model, and that one's runner."""
    runner = Twin(wrong, relative_cost, **settings)
    model = DraftModel(runner, VOCAB_SIZE, relative_cost)
    return Speculator(model, StepCosts(weights_rows), OUTPUTS), model, runner
