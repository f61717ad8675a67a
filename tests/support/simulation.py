"""A trace through the gateway's router, the workers' pools and the store's catalog. Only time is simulated.

A worker computes one prompt at a time, in order of arrival. A page is one of the trace's blocks.
"""

import heapq
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from statistics import fmean

from splitfire.bench.trace import TRACE_BLOCK_TOKENS
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.services.gateway.routing.costs import Demand
from splitfire.services.gateway.routing.estimate import marks_of
from splitfire.services.gateway.routing.router import Router, WorkerProfile
from splitfire.services.kvstore.catalog import Catalog
from splitfire.services.kvstore.extents import GRANULE_BYTES, Allocator
from splitfire.services.kvstore.records import Part

COMPUTE_TOKENS_PER_S = 8_000
FETCH_TOKENS_PER_S = 80_000
TRACE_WORKERS = 8  # with more, the trace runs faster in proportion


class _Keys:
    """A prompt's keys at the product's own block size, made only when asked for."""

    def __init__(self, request):
        self._request = request

    def __len__(self):
        return self._request.prompt_tokens // BLOCK_TOKENS

    def __getitem__(self, index):
        block, part = divmod(index, TRACE_BLOCK_TOKENS // BLOCK_TOKENS)
        return b"%d.%d" % (self._request.hash_ids[block], part)


class Prompt:
    def __init__(self, request):
        self.arrival_s = request.arrival_s
        self.tokens = request.prompt_tokens
        self.keys = [b"%d" % each for each in request.hash_ids]
        self.marks = marks_of(_Keys(request))

    def tokens_in(self, blocks):
        return min(blocks * TRACE_BLOCK_TOKENS, self.tokens - 1)


@dataclass(frozen=True)
class Outcome:
    hits: float  # the share of all blocks that were found as a prefix, and so not computed
    imbalance: float  # the busiest worker's time over the mean
    utilisation: float
    first_token_s: list  # sorted
    decision_s: list  # real time, to choose and to reserve; sorted


class _Worker:
    def __init__(self, blocks):
        self.pool = BlockPool(blocks)
        self.queue = deque()
        self.busy_s = 0.0


class Simulation:
    def __init__(self, workers, worker_blocks, store_blocks=0, tokens_per_s=COMPUTE_TOKENS_PER_S, by_cache=True):
        self._workers = [_Worker(worker_blocks) for _ in range(workers)]
        self._router = Router()
        for rank in range(workers):
            self._router.add(
                rank, WorkerProfile(b"%d" % rank, rank, worker_blocks * TRACE_BLOCK_TOKENS, max_num_seqs=1)
            )
        self._store = Catalog(Allocator(store_blocks * GRANULE_BYTES), lease_s=60) if store_blocks else None
        self._tokens_per_s = tokens_per_s
        self._by_cache = by_cache
        self._endings = []
        self._found_blocks = 0
        self._first_token_s = []

    def run(self, prompts):
        decision_s, now_s = [], 0.0
        for prompt in prompts:
            now_s = prompt.arrival_s * TRACE_WORKERS / len(self._workers)
            while self._endings and self._endings[0][0] <= now_s:
                self._finish(*heapq.heappop(self._endings))
            stored = self._store.lookup(prompt.keys) if self._store else 0
            demand = Demand(prompt.marks if self._by_cache else (), prompt.tokens, prompt.tokens_in(stored))
            started_s = time.perf_counter()
            rank = self._router.choose(demand, lambda _: True)
            reservation = self._router.reserve(rank, demand)
            decision_s.append(time.perf_counter() - started_s)
            queue = self._workers[rank].queue
            queue.append((prompt, reservation, stored, now_s))
            if len(queue) == 1:
                self._begin(now_s, rank)
        while self._endings:
            self._finish(*heapq.heappop(self._endings))
        busy_s = [worker.busy_s for worker in self._workers]
        return Outcome(
            hits=self._found_blocks / sum(len(prompt.keys) for prompt in prompts),
            imbalance=max(busy_s) / fmean(busy_s),
            utilisation=fmean(busy_s) / now_s if now_s else 1.0,
            first_token_s=sorted(self._first_token_s),
            decision_s=sorted(decision_s),
        )

    def _begin(self, now_s, rank):
        worker = self._workers[rank]
        prompt, _, stored, _ = worker.queue[0]
        cached = _leading(prompt.keys, worker.pool.has)
        found = max(cached, self._store.lookup(prompt.keys[:stored])) if stored else cached
        self._found_blocks += found
        fetch_s = (prompt.tokens_in(found) - prompt.tokens_in(cached)) / FETCH_TOKENS_PER_S
        busy_s = fetch_s + (prompt.tokens - prompt.tokens_in(found)) / self._tokens_per_s
        worker.busy_s += busy_s
        heapq.heappush(self._endings, (now_s + busy_s, rank, worker.pool.acquire(prompt.keys)))

    def _finish(self, now_s, rank, pages):
        worker = self._workers[rank]
        prompt, reservation, _, arrived_s = worker.queue.popleft()
        for page, key in zip(pages, prompt.keys, strict=True):
            worker.pool.fill(page, key)
        worker.pool.release(pages)
        if self._store:
            parts = [Part(key, GRANULE_BYTES, ((0, GRANULE_BYTES),)) for key in prompt.keys]
            lease_id, holds = self._store.reserve(0, parts)
            self._store.release(lease_id, len(holds))
        self._router.release(reservation, prompt.marks if self._by_cache else ())
        self._first_token_s.append(now_s - arrived_s)
        if worker.queue:
            self._begin(now_s, rank)


def one_lru_hits(prompts, blocks):
    """The yardstick: a single cache, which shares no code with the product."""
    cache, found = OrderedDict(), 0
    for prompt in prompts:
        found += _leading(prompt.keys, cache.__contains__)
        for key in reversed(prompt.keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return found / sum(len(prompt.keys) for prompt in prompts)


def _leading(keys, has):
    return next((index for index, key in enumerate(keys) if not has(key)), len(keys))
