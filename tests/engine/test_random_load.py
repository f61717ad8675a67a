"""Whatever happens around a job, it gets the tokens that it would get alone, and leaves nothing behind."""

import os
import random
from dataclasses import replace
from functools import cache

import pytest

from splitfire.engine.jobs import Finish, Handover, Token
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.engine.sampler import SamplingParams
from splitfire.fair_queuing import Flow
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import Window, capacity_tokens, pages_for
from support.cluster import FULL
from support.drafts import OUTPUTS, scripted, with_twin
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import HYBRID, STATE, groups_of

GREEDY = SamplingParams(temperature=0)
PENALISED = SamplingParams(seed=7, frequency_penalty=0.3, repetition_penalty=1.1, logit_bias={3: 2.0})
WINDOWS = [
    (None,),
    (Window(40, False),),
    (Window(96, True),),
    (None, Window(80, True), Window(80, True)),
    (None, Window(33, False)),
    (Window(7, False), Window(100, True)),
    HYBRID,
    (None, Window(40, False), STATE),
]
DEVICES = [{"stages": 1}, {"stages": 1, "overlap": True}, {"stages": 2}, {"stages": 3, "overlap": True}]
SEEDS = int(os.environ.get("SEEDS", 1600 if FULL else 32))
DRAFTS = {"right": 0, "mixed": 0.2, "wrong": 1, "model": 0.2}  # the share of wrong guesses
DRAFTED = [(seed, list(DRAFTS)[(seed + seed // 8 + seed // 32) % 4]) for seed in range(SEEDS // 2)]
WITH_TENANTS = 1 << 16  # the first seed of the worlds that have tenants and priorities
SHARED = [(WITH_TENANTS + seed, None if seed % 5 else "mixed") for seed in range(SEEDS)]


@cache
def greedy_text(seed, windows):
    return prompt(10, seed) + right_reply(make_job(0, prompt(10, seed), 250, sampling=GREEDY), windows=windows)


class World:
    """A prefill and a decode engine, a store that loses things, and the gateway's part between them."""

    def __init__(self, seed, drafts):
        self.random = rng = random.Random(seed)
        self.windows = WINDOWS[seed % len(WINDOWS)]
        device = DEVICES[seed // len(WINDOWS) % len(DEVICES)]
        self.stages = device["stages"]
        groups = [group for group in groups_of(self.windows) if not group.is_recurrent]
        self.pages = pages_for(groups, rng.choice([96, 128, 160, 260]))[0] + rng.choice([0, 0, 1, 2, 3, 25])
        self.room = min(capacity_tokens(groups, [self.pages], 260), 260)
        model = {
            "windows": self.windows,
            "late": rng.random() < 0.5,
            "state_pages": rng.choice([1, 4, 10, 24]),
            **device,
        }
        self.store = {}
        self.budget = rng.choice([3, 20, 32, 75, 512])
        self.max_num_seqs = rng.choice([1, 3, 8, 8, 8])
        speculator = self.draft_model = None
        if drafts == "model" and STATE not in self.windows:
            speculator, self.draft_model, _ = with_twin(DRAFTS[drafts], num_pages=self.pages, windows=self.windows)
        elif drafts:
            speculator = scripted(DRAFTS[drafts], self.windows)
        self.flows = random.Random(seed) if seed >= WITH_TENANTS else None
        least = 2 if self.flows and seed % 3 else 64

        def sized(policy):
            return replace(policy.with_step_tokens(self.budget), least_stage_tokens=least)

        self.prefill, self.decode = self.rigs = [
            Rig(sized(policy), self.pages, self.max_num_seqs, self.store, **model, **more)
            for policy, more in ((PREFILL, {}), (DECODE, {"speculator": speculator}))
        ]
        self.jobs, self.cancelled, self.handed_over = {}, set(), set()
        # Greedy replies make later prompts too, so that prompts and replies meet in the same blocks.
        self.texts = [greedy_text(n, self.windows) for n in (1, 2)]

    def flow(self):
        """These tenants share blocks, which real ones never do, and which is the harder case."""
        if not self.flows:
            return Flow()
        return Flow(
            *self.flows.choice([(b"a", 1), (b"a", 1), (b"b", 3), (b"c", 0.2)]), self.flows.choice([0, 0, -1, 1])
        )

    def submit(self):
        rng, room = self.random, self.room
        length = rng.choice([rng.randrange(1, room), rng.randrange(1, 40), rng.choice([31, 32, 33, 63, 64, 65])])
        own = rng.choice([0, 0, rng.randrange(length)])
        job = make_job(
            len(self.jobs),
            rng.choice(self.texts)[: length - own] + prompt(own, rng.random()),
            rng.randint(1, min(room - length, rng.choice([5, 40, 70]))),
            sampling=rng.choice([GREEDY, GREEDY, SamplingParams(seed=len(self.jobs)), PENALISED]),
            stored_tokens=rng.choice([0, length - length % BLOCK_TOKENS, rng.randint(0, length)]),
            snapshot_positions=(rng.randint(0, length),),
            quarantined=rng.random() < 0.1,
            flow=self.flow(),
        )
        if rng.random() < 0.3:
            job = replace(job, stop_token_ids={rng.choice(right_reply(job, windows=self.windows))})
        self.jobs[job.id] = job
        rng.choice(self.rigs).submit(job)

    def crowd(self):
        """Short prompts with long replies, which outgrow the pages that admission left them."""
        for _ in range(min(self.pages // sum(each != STATE for each in self.windows) // 2, 4)):
            job = make_job(len(self.jobs), prompt(self.random.randint(30, 32), len(self.jobs)), 48, flow=self.flow())
            self.jobs[job.id] = job
            self.decode.submit(job)
        for _ in range(30 * (2 * self.stages if self.decode.runner.late else 1)):  # until they are about to
            if not self.decode.engine.step() and self.decode.runner.flights:
                self.decode.runner.complete()

    def hand_over(self):
        for job_id, updates in self.prefill.updates.items():
            if isinstance(updates[-1], Handover) and job_id not in self.handed_over | self.cancelled:
                self.handed_over.add(job_id)
                job, stored_tokens = self.jobs[job_id], updates[-1].stored_tokens
                token_ids = job.token_ids + self.prefill.tokens(job_id)
                self.decode.submit(replace(job, token_ids=token_ids, stored_tokens=stored_tokens, quarantined=False))

    def disturb(self):
        rng = self.random
        rig, chance = rng.choice(self.rigs), rng.random()
        job_id = rng.choice([*rig.client.sequences, -1])
        if chance < 0.06:
            self.submit()
        elif chance < 0.075:
            self.cancelled.add(job_id)
            rig.engine.cancel(rig.client, job_id)
        elif chance < 0.09:
            rig.engine.pause(rig.client, job_id)
        elif chance < 0.22:
            rig.engine.resume(rig.client, job_id)
        elif chance < 0.23 and self.store:
            del self.store[rng.choice(list(self.store))]
        elif chance < 0.45 and rig.transfers.copies:
            rig.transfers.complete(rng.randrange(len(rig.transfers.copies)), rng.choice([None, None, None, 0, 1, 2]))
        elif chance > 0.75 and rig.runner.flights:
            rig.runner.complete()
        elif not rig.engine.step():
            copies = len(rig.transfers.copies)
            assert not rig.engine.step() and len(rig.transfers.copies) == copies, "it would have slept with work to do"
        flying = [sequence for step in rig.engine.scheduler.in_flight for sequence in step.sequences]
        assert len(set(flying)) == 1 or not any(sequence.quarantined for sequence in flying)
        self.hand_over()

    def settle(self):
        for rig in self.rigs:
            for job_id in self.jobs:
                rig.engine.resume(rig.client, job_id)
            rig.run()
            self.hand_over()


@cache
def play(seed, drafts):
    world = World(seed, drafts)
    world.crowd()
    for _ in range(400):
        world.disturb()
    world.settle()
    return world


@pytest.mark.parametrize(("seed", "drafts"), [*((seed, None) for seed in range(SEEDS)), *DRAFTED, *SHARED])
def test_every_job_gets_its_own_tokens(seed, drafts):
    world = (play if seed < 64 else play.__wrapped__)(seed, drafts)  # only those are looked at again
    for job in world.jobs.values():
        updates = [update for rig in world.rigs for update in rig.updates[job.id] if isinstance(update, Token)]
        tokens = [update.token_id for update in updates]
        right = right_reply(job, windows=world.windows)
        stop = next((at for at, token_id in enumerate(right) if token_id in job.stop_token_ids), None)
        right, finish = (right, Finish.LENGTH) if stop is None else (right[: stop + 1], Finish.STOP)
        if job.id in world.cancelled:
            assert tokens == right[: len(tokens)]
        else:
            assert tokens == right
            assert [update.finish for update in updates] == [None] * (len(tokens) - 1) + [finish]
    for rig in world.rigs:
        rig.assert_empty()
        assert all(len(plan.token_ids) <= world.budget for plan in rig.runner.plans)
        assert all(len(plan.starts) <= world.max_num_seqs for plan in rig.runner.plans)
        assert all(len(plan.output_rows) <= OUTPUTS for plan in rig.runner.plans)
    assert not world.draft_model or world.draft_model.cache.manager.pages_in_use == 0


@pytest.mark.parametrize("kind", range(len(WINDOWS)))
def test_the_random_load_reaches_the_hard_paths(kind):
    worlds = [play(seed, None) for seed in range(kind, 64, len(WINDOWS))]
    assert sum(rig.counters.preemptions for world in worlds for rig in world.rigs) > 0
    assert sum(world.decode.counters.tokens_recomputed for world in worlds) > 100
    assert sum(world.decode.transfers.tokens_received for world in worlds) > 500
    assert sum(len(world.handed_over) for world in worlds) > 20


@pytest.mark.parametrize("drafts", DRAFTS)
def test_the_random_load_accepts_and_rejects_drafts(drafts):
    counters = [play(*case).decode.counters for case in DRAFTED[:32] if case[1] == drafts]
    accepted = sum(each.draft_tokens_accepted for each in counters)
    rejected = sum(each.draft_tokens for each in counters) - accepted
    assert accepted == 0 if drafts == "wrong" else accepted > 100
    assert rejected == 0 if drafts == "right" else rejected > 30
    assert sum(play(*case).decode.counters.preemptions for case in DRAFTED[:32]) > 0
