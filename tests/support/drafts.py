"""Proposers for the engine's tests."""

import random
from functools import cache

from splitfire.engine.spec_decode.costs import GPU_WEIGHTS_ROWS, StepCosts
from splitfire.engine.spec_decode.draft_model import DraftModel
from splitfire.engine.spec_decode.speculator import Draft, Speculator
from support.engine_rig import right_reply
from support.fake_runner import NO_WINDOWS, POISON, VOCAB_SIZE, FakeRunner

OUTPUTS = 40


class Script:
    """Knows each reply, and is sure of its drafts, of which a share is wrong."""

    uses_device = False

    def __init__(self, wrong, windows=NO_WINDOWS, lengths=(1, 2, 5, 31), reply_of=None):
        self._random, self._wrong, self._lengths = random.Random(0), wrong, lengths
        reply_of = reply_of or (lambda job: right_reply(job, windows=windows))
        self._text_of = cache(lambda sequence: sequence.job.token_ids + reply_of(sequence.job))

    def propose(self, sequences, costs, spare_rows):
        return [self._draft(sequence) for sequence in sequences]

    def forget(self, sequence):
        pass

    def _draft(self, sequence):
        length = min(self._random.choice(self._lengths), sequence.max_draft_tokens)
        right = self._text_of(sequence)[len(sequence.token_ids) :][:length]
        token_ids = [(token + 1) % POISON if self._random.random() < self._wrong else token for token in right]
        return Draft(token_ids, [1.0] * len(token_ids))


class Twin(FakeRunner):
    """The fake model again, as a draft model that errs at a share of its tokens, and is always confident."""

    shares_pages = True

    def __init__(self, wrong, relative_cost, num_pages=64, **settings):
        super().__init__(num_pages, step_s=lambda rows: relative_cost * (3 + rows), **settings)
        self.wrong, self._random = wrong, random.Random(0)

    def run(self, step):
        output = super().run(step)
        errors = [self._random.random() < self.wrong for _ in output]
        output["token_id"], output["logprob"] = (output["token_id"] + errors) % POISON, 0
        return output


def scripted(*arguments, **settings):
    return Speculator(Script(*arguments, **settings), StepCosts(), OUTPUTS)


def with_twin(wrong, relative_cost=0.05, weights_rows=GPU_WEIGHTS_ROWS, **settings):
    """The speculator, its draft model, and that one's runner."""
    runner = Twin(wrong, relative_cost, **settings)
    model = DraftModel(runner, VOCAB_SIZE, relative_cost)
    return Speculator(model, StepCosts(weights_rows), OUTPUTS), model, runner
