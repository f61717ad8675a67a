"""Masks of allowed tokens, and the scores of given ones, on every back end."""

import numpy as np
import pytest
import torch
import transformers

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.draws import Draw, LogitEdits
from support.native import BACK_ENDS, interpreted, open_back_end

VOCABULARY = 1237
LOGITS = np.random.default_rng(0).normal(0, 3, VOCABULARY).astype(np.float32)


@pytest.fixture(params=BACK_ENDS)
def sample(request):
    kernels = open_back_end(request.param)

    def run(draws):
        batch = Batch(len(draws), 1, 1, 1)
        batch.tokens.count[0] = len(draws)
        rows = Rows(kernels.zeros(len(draws), VOCABULARY), batch.tokens)
        rows.data[:, 0] = kernels.constant(LOGITS)
        return kernels.sample(rows, draws)

    run.is_slow = interpreted(request.param)
    return run


def mask_of(token_ids):
    bits = np.zeros(-(-VOCABULARY // 32) * 32, np.uint8)
    bits[token_ids] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 1, 0), (5, 1, 0), (900, 0.8, 0.05)])
def test_filters_see_only_the_allowed_tokens(sample, top_k, top_p, min_p):
    allowed = np.flatnonzero((np.random.default_rng(1).random(VOCABULARY) < 0.3) & (LOGITS < 4))
    masked = torch.full((1, VOCABULARY), -torch.inf)
    masked[0, allowed] = torch.tensor(LOGITS[allowed])
    warpers = [
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, masked)[0].softmax(-1).numpy()
    count, mask = 4 if sample.is_slow else 300, mask_of(allowed)
    drawn = sample([Draw(1, top_k, top_p, min_p, uniform=i / count, allowed=mask) for i in range(count)])
    shares = np.bincount([each.token_id for each in drawn], minlength=VOCABULARY) / count
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares.cumsum(), expected.cumsum(), atol=1.1 / count)


@pytest.mark.parametrize("token", [0, 31, 32, 700, VOCABULARY - 1])
def test_a_lone_allowed_token_beats_any_bias_and_keeps_its_raw_score(sample, token):
    edits = LogitEdits(np.int32([token, 5]), np.float32([1, 1]), np.float32([-100, 100]))
    settings = [(0, 0), (1e-5, 0), (1, 0), (1, 1 - 2**-24)]
    drawn = sample([Draw(t, uniform=u, top_logprobs=1, edits=edits, allowed=mask_of([token])) for t, u in settings])
    assert {(each.token_id, each.top_token_ids) for each in drawn} == {(token, (LOGITS.argmax(),))}
    assert drawn[0].logprob == pytest.approx(float(torch.tensor(LOGITS).log_softmax(-1)[token]), abs=1e-5)


def test_a_given_token_is_scored(sample):
    token_ids = [0, int(LOGITS.argmin()), VOCABULARY - 1]
    drawn = sample([Draw(top_logprobs=2, scored_token=token) for token in token_ids])
    expected = torch.tensor(LOGITS).log_softmax(-1)
    assert [each.token_id for each in drawn] == token_ids
    np.testing.assert_allclose([each.logprob for each in drawn], expected[token_ids], atol=1e-5)
    assert drawn[0].top_token_ids == tuple(expected.topk(2).indices.tolist())
