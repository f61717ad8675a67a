"""An engine on the test's own thread, over the fake runner and a store whose copies end when the test says so."""

import random
from collections import defaultdict

import numpy as np

from splitfire.engine.engine import Client, Engine
from splitfire.engine.jobs import Job, Token
from splitfire.engine.policy import DECODE
from splitfire.kv.keys import BLOCK_TOKENS
from support.fake_runner import NO_WINDOWS, POISON, FakeRunner, expected_reply


def prompt(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def make_job(job_id, token_ids, max_tokens=8, **fields):
    return Job(job_id, token_ids, **{"prompt_tokens": len(token_ids), "max_tokens": max_tokens, **fields})


def right_reply(job, count=None, windows=NO_WINDOWS):
    count = count or job.prompt_tokens + job.max_tokens - len(job.token_ids)
    return expected_reply(job.token_ids, job.prompt_tokens, job.sampling, count, windows)


def _block_buffer(pages, tokens):
    """Full of values that are large but finite in every KV type."""
    return np.full((pages.block_units, pages.unit_bytes(tokens)), 0x4F, np.uint8)


def pages_in_flight(runner):
    return {page for plan, _, _ in runner.flights for page in plan.page_ids}


class ManualMover:
    """A copy touches its pages only as it ends, which is when a page that was let go too early does most harm."""

    def __init__(self, runner, store):
        self.runner, self.store = runner, store
        self.copies = []
        self.tokens_received = 0

    def fetch(self, blocks, done):
        assert not pages_in_flight(self.runner).intersection(block.page for block in blocks), "a fetch under a step"
        self.copies.append((self._read, blocks, done))

    def publish(self, blocks, done):
        self.copies.append((self._write, blocks, done))

    def complete(self, index=0, at_most=None):
        move, blocks, done = self.copies.pop(index)
        done([at for at, block in enumerate(blocks) if not ((at_most is None or at < at_most) and move(block))])

    def _read(self, block):
        if block.key not in self.store:
            return False
        self.runner.group_pages[block.group].copier.import_page(block.page, block.tokens, self.store[block.key])
        self.tokens_received += block.tokens  # of every group
        return True

    def _write(self, block):
        pages = self.runner.group_pages[block.group]
        data = _block_buffer(pages, block.tokens)
        pages.copier.export_page(block.page, block.tokens, data)
        assert np.array_equal(self.store.setdefault(block.key, data), data), "one key, two contents"
        return True


class Rig:
    def __init__(
        self,
        policy=DECODE,
        pages=64,
        max_num_seqs=16,
        store=None,
        runner=None,
        grammars=None,
        speculator=None,
        **settings,
    ):
        self.runner = runner or FakeRunner(pages, **settings)
        self.mover = ManualMover(self.runner, store)
        mover = None if store is None else self.mover
        self.engine = Engine(self.runner, policy, max_num_seqs, mover, grammars, speculator)
        self.counters = self.engine.counters
        self.client = Client(self._receive)
        self.updates = defaultdict(list)
        self.most_pages = 0
        self._allocate, self.engine.pool.allocate = self.engine.pool.allocate, self._allocate_poisoned

    def _allocate_poisoned(self):
        page = self._allocate()
        assert page not in pages_in_flight(self.runner), "a page was freed under a step"
        pages = self.runner.group_pages[0]
        pages.copier.import_page(page, BLOCK_TOKENS, _block_buffer(pages, BLOCK_TOKENS))
        self.most_pages = max(self.most_pages, self.engine.pool.in_use)
        return page

    def _receive(self, updates):
        for update in updates:
            self.updates[update.job_id].append(update)

    def submit(self, *jobs):
        for job in jobs:
            self.engine.submit(self.client, job)

    def steps(self, count):
        for _ in range(count):
            assert self.engine.step()

    def run(self, *jobs):
        """Until nothing more can happen. A late step ends only when no other can start."""
        self.submit(*jobs)
        for _ in range(20_000):
            if not self.engine.step():
                if self.runner.flights:
                    self.runner.complete()
                elif not self.mover.copies:
                    return
            while self.mover.copies:
                self.mover.complete()
        raise AssertionError("the engine never came to rest")

    def tokens(self, job_id):
        return [update.drawn.token_id for update in self.updates[job_id] if isinstance(update, Token)]

    def assert_empty(self):
        assert (self.engine.requests, self.engine.pool.in_use, self.client.sequences) == (0, 0, {})
