"""A model whose layers hash exactly the KV that they may see, so that a wrong page or position changes its output."""

from collections import deque
from concurrent.futures import Future

import numpy as np
from xxhash import xxh3_64_intdigest

from splitfire.engine.sampler import Sampler
from splitfire.kernels.sampling import Drawn
from splitfire.kv.client.pages import GroupPages
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.kv.spec import CacheGroup, KvSpec

VOCAB_SIZE = 1000
POISON = 999  # never sampled; a sequence that has it gets logits that are not finite
UNITS = 3  # the layers of each KV group
NO_WINDOWS = (None,)


def _mix(values):
    values = values * 0x9E3779B97F4A7C15
    return values ^ (values >> 29)


def _embed(token_ids, start):
    return _mix(np.array(token_ids, np.uint64) + np.arange(start, start + len(token_ids), dtype=np.uint64) * 1024 + 1)


def _attend(kv, window, start, end):
    """For the positions from `start` to `end`, where `kv` ends too."""
    offset = end - len(kv)
    firsts = [(window.first_visible(position) if window else 0) - offset for position in range(start, end)]
    assert firsts[0] >= 0, "the table starts inside the window"
    sums = kv.cumsum()
    return _mix(sums[start - offset :] - (sums - kv).take(firsts))


def _sample(hidden, draw):
    settings = [int(hidden), draw.temperature, draw.uniform]
    if draw.edits:
        settings += [array.tolist() for array in (draw.edits.token_ids, draw.edits.penalties, draw.edits.shifts)]
    token_id = xxh3_64_intdigest(repr(settings).encode()) % POISON
    if draw.scored_token is not None:
        return Drawn(draw.scored_token, -float(token_id))
    if draw.allowed is not None:
        allowed = np.flatnonzero(np.unpackbits(draw.allowed.view(np.uint8), bitorder="little"))
        token_id = int(allowed[token_id % len(allowed)])
    if draw.top_logprobs is None:
        return Drawn(token_id)
    top = range(draw.top_logprobs)
    return Drawn(token_id, -float(token_id), tuple(top), tuple(-float(rank) for rank in top))


def expected_reply(token_ids, prompt_tokens, sampling, count, windows=NO_WINDOWS):
    """The next tokens, worked out with no page, cache or batch, and a new sampler for each."""
    token_ids, start = list(token_ids), 0
    layers = [(window, np.zeros(len(token_ids) + count, np.uint64)) for window in windows for _ in range(UNITS)]
    for _ in range(count):
        hidden, end = _embed(token_ids[start:], start), len(token_ids)
        for window, kv in layers:
            kv[start:end] = hidden
            hidden = _attend(kv[:end], window, start, end)
        start = end
        token_ids.append(_sample(hidden[-1], Sampler(sampling, token_ids, prompt_tokens, VOCAB_SIZE).draw()).token_id)
    return token_ids[-count:]


class FakeRunner:
    """If `late`, a step touches its pages only when the test calls `complete`. `step_s` makes up its time."""

    kernels_name = "fake"
    kv_dtype = "uint64"
    numerics = "fake"
    config_digest = "config"
    vocab_size = VOCAB_SIZE

    def __init__(
        self,
        num_pages=64,
        max_model_len=4096,
        weights_digest="weights",
        windows=NO_WINDOWS,
        stages=1,
        late=False,
        step_s=lambda rows: 3 + rows,
    ):
        self.busy_s, self._step_s = 0.0, step_s
        self.num_pages = num_pages
        self.max_model_len = max_model_len
        self.weights_digest = weights_digest
        self.cache_groups = tuple(
            CacheGroup(KvSpec(1, 1, 0, window=window), (at,)) for at, window in enumerate(windows)
        )
        self.group_pages = (GroupPages(self, UNITS, tuple(range(UNITS)), 8),) * len(windows)
        self.stages, self.late = stages, late or stages > 1
        self.kv = np.zeros((UNITS, num_pages, BLOCK_TOKENS), np.uint64)
        self.plans = []
        self.flights = deque()
        self.rests = []  # how many steps had run at each

    def submit(self, plan, draws):
        future = Future()
        self.plans.append(plan)
        self.busy_s += self._step_s(len(plan.token_ids))
        self.flights.append((plan, draws, future))
        assert len(self.flights) <= self.stages
        if not self.late:
            self.complete()
        return future

    def complete(self):
        plan, draws, future = self.flights.popleft()
        future.set_result(self.run(plan, draws))

    def progress(self):
        return 0

    def run(self, plan, draws, shares_pages=False):
        assert len(plan.token_ids) == sum(plan.lengths) and len(plan.page_ids) == sum(plan.page_counts)
        assert len(plan.page_counts) == len(plan.starts) * len(self.cache_groups)
        draws = dict(zip(plan.output_rows, draws, strict=True))
        drawn, row, tables, written = [], 0, plan.tables(), []
        for start, length in zip(plan.starts, plan.lengths, strict=True):
            token_ids, end = plan.token_ids[row : row + length], start + length
            assert length > 0 and end <= self.max_model_len and 0 <= min(token_ids) <= max(token_ids) < VOCAB_SIZE
            hidden = _embed(token_ids, start)
            for group in self.cache_groups:
                _, _, first, pages = next(tables)
                assert (first, first + len(pages)) == (group.first_block(start), blocks_for(end))
                written += pages[start // BLOCK_TOKENS - first :]
                hidden = self._layers(hidden, group.window, np.array(pages), first * BLOCK_TOKENS, start)
            for at in filter(draws.__contains__, range(row, row + length)):
                is_finite = POISON not in token_ids[: at - row + 1]
                drawn.append(_sample(hidden[at - row], draws[at]) if is_finite else Drawn(-1))
            row += length
        assert shares_pages or len(set(written)) == len(written), "a page with two writers"
        if len(self.cache_groups) == 1 and not shares_pages:
            assert all(plan.page_ids.count(page) == 1 for page in written), "a write to a page that another reads"
        return drawn

    def _layers(self, hidden, window, pages, offset, start):
        end = start + len(hidden)
        slots = (pages[:, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).reshape(-1)[: end - offset]
        for kv in self.kv.reshape(UNITS, -1):
            kv[slots[start - offset :]] = hidden
            hidden = _attend(kv.take(slots), window, start, end)
        return hidden

    def rest(self):
        assert not self.flights
        self.rests.append(len(self.plans))

    def export_page(self, page, tokens, block):
        block[:] = self.kv[:, page, :tokens].view(np.uint8)

    def import_page(self, page, tokens, block):
        self.kv[:, page, :tokens] = block.copy().view(np.uint64)
