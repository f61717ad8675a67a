"""Sampling, masks and scores on every back end, against the logits processors of `transformers`."""

import numpy as np
import pytest
import torch
import transformers

from splitfire.kernels.batch import Batch, Rows
from splitfire.kernels.sampler import PLACEHOLDER
from splitfire.kernels.shapes import MatrixShape
from support.native import BACK_ENDS, each_back_end, interpreted, on_host, open_back_end, rows_of
from support.sampling import metadata_of, sample_rows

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


@pytest.mark.parametrize("unused", [{}, {"temperature": 1, "uniform": 0.5, "edits": [(0, 2, 9)], "mask": mask_of([7])}])
def test_a_given_token_is_scored(sample, unused):
    token_ids = [0, int(LOGITS.argmin()), VOCABULARY - 1]
    sampled = sample([unused | {"top_logprobs": 2, "scored_token": token} for token in token_ids])
    expected = torch.tensor(LOGITS).log_softmax(-1)
    assert [each.token_id for each in sampled] == token_ids
    np.testing.assert_allclose([each.logprob for each in sampled], expected[token_ids], atol=1e-5)
    assert sampled[0].top_token_ids[:2].tolist() == expected.topk(2).indices.tolist()


def test_each_row_takes_its_own_edits_and_mask(sample):
    rows = [{"edits": [(3, 1, 90), (4, 1, 80)]}, {"mask": mask_of([40])}, {}, {"edits": [(5, 1, 70), (6, 1, 60)]}]
    rows.append({"edits": [(8, 1, 99), (9, 1, 50)], "mask": mask_of([9, 40])})
    assert sample(rows).token_id.tolist() == [3, 40, LOGITS.argmax(), 5, 9]


@each_back_end
def test_an_output_outlives_later_steps_and_a_step_may_have_no_rows(back_end):
    kernels = open_back_end(back_end)
    sampler, logits = kernels.sampler(1), rows_of(kernels, np.eye(40)[[7, 9]])
    first = sampler.sample(logits, metadata_of([{}, {}]))
    second = sampler.sample(logits, metadata_of([{"scored_token": 1}, {"scored_token": 2}]))
    with pytest.raises(ValueError, match="2 rows of logits"):
        sampler.sample(logits, metadata_of([{}]))
    logits.row_set.count[0] = 0
    third = sampler.sample(logits, metadata_of([]))
    assert [each()["token_id"].tolist() for each in (first, second, third)] == [[7, 9], [1, 2], []]


@each_back_end
def test_a_captured_step_replaces_each_placeholder_with_its_slots_last_token(back_end):
    kernels, batch, shape = open_back_end(back_end), Batch(300, 1, 4, 1), MatrixShape(64, 64)
    sampler, out = kernels.sampler(4), Rows(kernels.zeros(300, 64), batch.tokens)
    one_hot = np.eye(64, dtype=np.float32)
    table = kernels.matrix(kernels.encode([one_hot], shape), shape)
    step = kernels.capture(lambda: (sampler.fill_placeholders(batch), kernels.embed(table, batch.token_ids, out)))

    def embedded(token_ids, slots):
        count = batch.tokens.count[0] = len(slots)
        batch.token_ids[:], batch.tokens.sequences[:] = PLACEHOLDER, 1 << 30  # dead rows must not be followed
        batch.token_ids[:count], batch.tokens.sequences[:count] = token_ids, slots
        step()
        rows, columns = on_host(out.data[:count, 0]).nonzero()
        assert rows.tolist() == list(range(count))
        return columns.tolist()

    sample_rows(kernels, one_hot[[11, 22, 33, 44]], [{"slot": slot} for slot in (2, 0, 0, 3)], sampler)
    assert embedded([PLACEHOLDER, 5, 0, PLACEHOLDER], [0, 1, 1, 2]) == [33, 5, 0, 11]
    # A row that fails leaves a valid token, since the next step may already have been launched.
    sample_rows(kernels, np.stack([one_hot[55], np.full(64, np.nan)]), [{"slot": 0}, {"slot": 2}], sampler)
    assert embedded([6] * 257 + [PLACEHOLDER] * 3, [1] * 257 + [3, 2, 0]) == [6] * 257 + [44, 0, 55]
