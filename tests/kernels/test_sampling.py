"""Sampling, masks and scores on every back end, against the logits processors of `transformers`."""

import numpy as np
import pytest
import torch
import transformers

from support.native import BACK_ENDS, interpreted, open_back_end
from support.sampling import sample_rows

VOCABULARY = 1237
LOGITS = np.random.default_rng(0).normal(0, 3, VOCABULARY).astype(np.float32)


@pytest.fixture(params=BACK_ENDS)
def sample(request):
    kernels = open_back_end(request.param)

    def run(rows, logits=LOGITS):
        return sample_rows(kernels, logits, rows).view(np.recarray)

    run.is_slow = interpreted(request.param)
    return run


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.7, 40, 1, 0), (1.5, 0, 0.8, 0), (1, 0, 1, 0.05), (2, 100, 0.9, 0.1), (1, 1236, 0.3, 0)],
)
def test_evenly_spread_uniforms_give_the_filtered_distribution(sample, temperature, top_k, top_p, min_p):
    warpers = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(LOGITS)[None])[0].softmax(-1).numpy()
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    count = 5 if sample.is_slow else 2000
    sampled = sample([filters | {"uniform": i / count} for i in range(count)])
    shares = np.bincount([each.token_id for each in sampled], minlength=VOCABULARY) / count
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares.cumsum(), expected.cumsum(), atol=1.1 / count)
    for i, each in enumerate(sampled):
        assert expected[: each.token_id].sum() - 1e-5 <= i / count <= expected[: each.token_id + 1].sum() + 1e-5


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1e-5}, {"temperature": 1, "top_p": 1e-9}, {"temperature": 2, "min_p": 1}]
)
def test_extreme_settings_are_greedy(sample, settings, uniform):
    assert sample([settings | {"uniform": uniform}])[0].token_id == LOGITS.argmax()


def test_edits_change_the_choice_but_not_the_log_probabilities(sample):
    first, second, third = np.argsort(-LOGITS)[:3].tolist()
    edits = [(second, 1, -100), (first, 100, 0)]
    (sampled,) = sample([{"top_logprobs": 20, "edits": edits}])
    expected = torch.tensor(LOGITS).log_softmax(-1)
    assert sampled.token_id == third
    assert sampled.logprob == pytest.approx(float(expected[third]), abs=1e-5)
    assert sampled.top_token_ids.tolist() == expected.topk(20).indices.tolist()
    np.testing.assert_allclose(sampled.top_logprobs, expected.topk(20).values, atol=1e-5)


def test_the_lowest_of_tied_tokens_wins_after_the_edits(sample):
    logits = LOGITS.copy()
    logits[[700, 1200, 90]] = 50, 50, 98
    assert sample([{"edits": [(90, 2, 1)]}, {"edits": [(90, 2, 0)]}], logits).token_id.tolist() == [90, 700]


def test_a_penalty_that_overflows_still_gives_a_token(sample):
    token = int(np.argsort(-LOGITS)[5])
    assert sample([{"temperature": 1, "uniform": 0.5, "edits": [(token, 1e-38, 0)]}])[0].token_id == token


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_fail_only_their_row(sample, bad):
    logits = np.stack([LOGITS, LOGITS])
    logits[0, -1] = bad
    assert [each.token_id for each in sample([{"top_logprobs": 1}] * 2, logits)] == [-1, LOGITS.argmax()]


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
    filters = {"temperature": 1, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    count, mask = 4 if sample.is_slow else 300, mask_of(allowed)
    sampled = sample([filters | {"uniform": i / count, "mask": mask} for i in range(count)])
    shares = np.bincount([each.token_id for each in sampled], minlength=VOCABULARY) / count
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares.cumsum(), expected.cumsum(), atol=1.1 / count)


@pytest.mark.parametrize("token", [0, 31, 32, 700, VOCABULARY - 1])
def test_a_lone_allowed_token_beats_any_bias_and_keeps_its_raw_score(sample, token):
    shared = {"top_logprobs": 1, "edits": [(token, 1, -100), (5, 1, 100)], "mask": mask_of([token])}
    settings = [(0, 0), (1e-5, 0), (1, 0), (1, 1 - 2**-24)]
    sampled = sample([shared | {"temperature": t, "uniform": u} for t, u in settings])
    assert {(each.token_id, each.top_token_ids[0]) for each in sampled} == {(token, LOGITS.argmax())}
    assert sampled[0].logprob == pytest.approx(float(torch.tensor(LOGITS).log_softmax(-1)[token]), abs=1e-5)


def test_a_given_token_is_scored(sample):
    token_ids = [0, int(LOGITS.argmin()), VOCABULARY - 1]
    sampled = sample([{"top_logprobs": 2, "scored_token": token} for token in token_ids])
    expected = torch.tensor(LOGITS).log_softmax(-1)
    assert [each.token_id for each in sampled] == token_ids
    np.testing.assert_allclose([each.logprob for each in sampled], expected[token_ids], atol=1e-5)
    assert sampled[0].top_token_ids[:2].tolist() == expected.topk(2).indices.tolist()
