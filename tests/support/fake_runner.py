"""A model whose KV is a hash of the tokens so far, so that a wrong page, block or position changes its output."""

from concurrent.futures import Future

import numpy as np
from xxhash import xxh3_64_intdigest

from splitfire.engine.sampling import Sampler
from splitfire.kernels.draws import Drawn
from splitfire.spec.keys import BLOCK_TOKENS, blocks_for
from splitfire.spec.kv_groups import KvGroup

VOCAB_SIZE = 1000
POISON = 999  # never sampled; a sequence that has it gets logits that are not finite
UNITS = np.arange(1, 4, dtype=np.uint64)


def _kv(previous, token_id, position):
    return xxh3_64_intdigest(b"%d %d" % (token_id, position), previous)


def _sample(kv, draw):
    """kv is [units, tokens], and all of it counts."""
    settings = [draw.temperature, draw.uniform]
    if draw.edits:
        settings += [array.tolist() for array in (draw.edits.token_ids, draw.edits.penalties, draw.edits.shifts)]
    token_id = xxh3_64_intdigest(kv.tobytes() + repr(settings).encode()) % POISON
    if draw.top_logprobs is None:
        return Drawn(token_id)
    top = range(draw.top_logprobs)
    return Drawn(token_id, -float(token_id), tuple(top), tuple(-float(rank) for rank in top))


def expected_reply(token_ids, prompt_tokens, sampling, count):
    """The next tokens, worked out with no page, cache or batch, and a new sampler for each."""
    token_ids, values = list(token_ids), []
    for _ in range(count):
        for position in range(len(values), len(token_ids)):
            values.append(_kv(values[-1] if values else 0, token_ids[position], position))
        draw = Sampler(sampling, token_ids, prompt_tokens, VOCAB_SIZE).draw()
        token_ids.append(_sample(np.outer(UNITS, np.array(values, np.uint64)), draw).token_id)
    return token_ids[-count:]


class FakeRunner:
    kernels_name = "fake"
    kv_dtype = "uint64"
    config_digest = "config"
    vocab_size = VOCAB_SIZE
    weight_bytes = 1234
    kv_units = len(UNITS)
    kv_unit_token_bytes = 8
    stages = 1
    kv_groups = (KvGroup(None, (0,)),)

    def __init__(self, num_pages=64, max_model_len=4096, weights_digest="weights"):
        self.num_pages = num_pages
        self.max_model_len = max_model_len
        self.weights_digest = weights_digest
        self.kv = np.zeros((len(UNITS), num_pages, BLOCK_TOKENS), np.uint64)
        self.kv_bytes = self.kv.nbytes
        self.plans = []
        self.rests = []  # how many steps had run at each

    def submit(self, plan, draws):
        future = Future()
        future.set_result(self.run(plan, draws))
        return future

    def progress(self):
        return 0

    def run(self, plan, draws):
        assert len(plan.token_ids) == sum(plan.lengths) and len(plan.page_ids) == sum(plan.page_counts)
        self.plans.append(plan)
        draws = dict(zip(plan.output_rows, draws, strict=True))
        drawn, row, first_page = [], 0, 0
        for start, length, count in zip(plan.starts, plan.lengths, plan.page_counts, strict=True):
            assert length > 0 and count == blocks_for(start + length)
            pages = plan.page_ids[first_page : first_page + count]
            assert all(plan.page_ids.count(page) == 1 for page in pages[start // BLOCK_TOKENS :]), "a shared write"
            token_ids = plan.token_ids[row : row + length]
            self._write(pages, start, token_ids)
            row, first_page = row + length, first_page + count
            if row - 1 in draws:
                kv = self.kv[:, pages].reshape(len(UNITS), -1)[:, : start + length]
                drawn.append(Drawn(-1) if POISON in token_ids else _sample(kv, draws[row - 1]))
        return drawn

    def _write(self, pages, start, token_ids):
        def slot(position):
            return pages[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        value = int(self.kv[0, *slot(start - 1)]) if start else 0
        for position, token_id in enumerate(token_ids, start):
            assert 0 <= token_id < VOCAB_SIZE and position < self.max_model_len
            value = _kv(value, token_id, position)
            self.kv[:, *slot(position)] = UNITS * np.uint64(value)

    def rest(self):
        self.rests.append(len(self.plans))

    def export_page(self, page, tokens, block):
        block[:] = self.kv[:, page, :tokens].view(np.uint8)

    def import_page(self, page, tokens, block):
        self.kv[:, page, :tokens] = block.copy().view(np.uint64)
