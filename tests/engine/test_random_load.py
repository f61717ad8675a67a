"""Whatever happens around a job, it gets the tokens that it would get alone, and leaves nothing behind."""

import random
from dataclasses import replace

import pytest

from splitfire.engine.jobs import Finish, Handover, Token
from splitfire.engine.sampling import SamplingParams
from splitfire.scheduling.policy import DECODE, PREFILL
from splitfire.spec.keys import BLOCK_TOKENS
from support.engine_rig import Rig, make_job, prompt, right_reply

GREEDY = SamplingParams(temperature=0)
PENALISED = SamplingParams(seed=7, frequency_penalty=0.3, repetition_penalty=1.1, logit_bias={3: 2.0})


class World:
    """A prefill and a decode engine, a store that loses things, and the gateway's part between them."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.pages = rng.choice([3, 5, 8, 12, 30])
        self.store = {}
        self.budget = rng.choice([3, 20, 32, 75, 512])
        self.max_num_seqs = rng.choice([1, 3, 8, 8])
        self.prefill, self.decode = self.rigs = [
            Rig(policy.with_step_tokens(self.budget), self.pages, self.max_num_seqs, self.store)
            for policy in (PREFILL, DECODE)
        ]
        self.jobs, self.cancelled, self.handed_over = {}, set(), set()
        # Greedy replies make later prompts too, so that prompts and replies meet in the same blocks.
        self.texts = [prompt(10, n) + right_reply(make_job(0, prompt(10, n), 250, sampling=GREEDY)) for n in (1, 2)]

    def submit(self):
        rng, room = self.random, min(self.pages * BLOCK_TOKENS, 260)
        length = rng.choice([rng.randrange(1, room), rng.randrange(1, 40), rng.choice([31, 32, 33, 63, 64, 65])])
        own = rng.choice([0, 0, rng.randrange(length)])
        job = make_job(
            len(self.jobs),
            rng.choice(self.texts)[: length - own] + prompt(own, rng.random()),
            rng.randint(1, min(room - length, 90)),
            sampling=rng.choice([GREEDY, GREEDY, SamplingParams(seed=len(self.jobs)), PENALISED]),
            stored_tokens=rng.choice([0, length - length % BLOCK_TOKENS, rng.randint(0, length)]),
        )
        self.jobs[job.id] = job
        rng.choice(self.rigs).submit(job)

    def hand_over(self):
        for job_id, updates in self.prefill.updates.items():
            if isinstance(updates[-1], Handover) and job_id not in self.handed_over | self.cancelled:
                self.handed_over.add(job_id)
                job, stored_tokens = self.jobs[job_id], updates[-1].stored_tokens
                token_ids = job.token_ids + self.prefill.tokens(job_id)
                self.decode.submit(replace(job, token_ids=token_ids, stored_tokens=stored_tokens))

    def disturb(self):
        rng = self.random
        rig, chance = rng.choice(self.rigs), rng.random()
        job_id = rng.choice([*rig.client.sequences, -1])
        if chance < 0.08:
            self.submit()
        elif chance < 0.095:
            self.cancelled.add(job_id)
            rig.engine.cancel(rig.client, job_id)
        elif chance < 0.12:
            rig.engine.pause(rig.client, job_id)
        elif chance < 0.22:
            rig.engine.resume(rig.client, job_id)
        elif chance < 0.23 and self.store:
            del self.store[rng.choice(list(self.store))]
        elif chance < 0.45 and rig.mover.copies:
            rig.mover.complete(rng.randrange(len(rig.mover.copies)), rng.choice([None, None, None, 0, 1, 2]))
        elif not rig.engine.step():
            assert not rig.engine.step(), "the engine would have slept with work to do"
        self.hand_over()

    def settle(self):
        for rig in self.rigs:
            for job_id in self.jobs:
                rig.engine.resume(rig.client, job_id)
            rig.run()
            self.hand_over()


def play(seed):
    world = World(seed)
    for _ in range(400):
        world.disturb()
    world.settle()
    return world


@pytest.mark.parametrize("seed", range(60))
def test_every_job_gets_its_own_tokens(seed):
    world = play(seed)
    for job in world.jobs.values():
        updates = [update for rig in world.rigs for update in rig.updates[job.id] if isinstance(update, Token)]
        tokens = [update.drawn.token_id for update in updates]
        if job.id in world.cancelled:
            assert tokens == right_reply(job)[: len(tokens)]
        else:
            assert tokens == right_reply(job)
            assert [update.finish for update in updates] == [None] * (len(tokens) - 1) + [Finish.LENGTH]
    for rig in world.rigs:
        rig.assert_empty()
        assert all(len(plan.token_ids) <= world.budget for plan in rig.runner.plans)
        assert all(len(plan.starts) <= world.max_num_seqs for plan in rig.runner.plans)


def test_the_random_load_reaches_the_hard_paths():
    worlds = [play(seed) for seed in range(15)]
    assert sum(world.decode.counters.preemptions for world in worlds) > 5
    assert sum(world.decode.mover.tokens_received for world in worlds) > 1000
    assert sum(len(world.handed_over) for world in worlds) > 50
