import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.engine.sampler import Sampler, SamplingParams, uniform
from splitfire.kernels.sampling import Draw

VOCAB_SIZE = 50
TOKENS = st.integers(0, VOCAB_SIZE - 1)
PENALTIES = st.floats(-2, 2)


def edited(logits, edits):
    logits = logits.copy()
    if edits:
        assert len(set(edits.token_ids)) == len(edits.token_ids)
        old = logits[edits.token_ids]
        logits[edits.token_ids] = np.where(old > 0, old / edits.penalties, old * edits.penalties) + edits.shifts
    return logits


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(TOKENS, min_size=1),
    st.lists(TOKENS, max_size=80),
    PENALTIES,
    PENALTIES,
    st.just(1.0) | st.floats(0.1, 10),
    st.dictionaries(TOKENS, st.floats(-100, 100)),
)
def test_edits_follow_the_definitions_and_survive_a_move(prompt, reply, presence, frequency, repetition, bias):
    params = SamplingParams(
        presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition, logit_bias=bias
    )
    sampler = Sampler(params, prompt, len(prompt), VOCAB_SIZE)
    for token in reply:
        sampler.accept(token)
    moved = Sampler(params, prompt + reply, len(prompt), VOCAB_SIZE)
    logits = np.linspace(-5, 5, VOCAB_SIZE, dtype=np.float32)
    expected = []
    for token, logit in enumerate(logits.tolist()):
        if token in prompt + reply:
            logit = logit / repetition if logit > 0 else logit * repetition
        expected.append(logit - presence * (token in reply) - frequency * reply.count(token) + bias.get(token, 0))
    np.testing.assert_allclose(edited(logits, sampler.draw().edits), expected, atol=1e-4)
    assert np.array_equal(edited(logits, sampler.draw().edits), edited(logits, moved.draw().edits))
    assert sampler.draw().uniform == moved.draw().uniform == uniform(0, len(prompt + reply))


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1e-9}, {"top_k": 1}])
def test_greedy(fields):
    assert Sampler(SamplingParams(**fields), [1], 1, VOCAB_SIZE).draw() == Draw()


@pytest.mark.parametrize("temperature", [1e-5, 1e308])
@pytest.mark.parametrize("repetition", [5e-324, 1e308])
def test_extreme_values_stay_finite_in_float32(temperature, repetition):
    params = SamplingParams(temperature, top_p=5e-324, top_k=2**31 - 1, repetition_penalty=repetition)
    params.check()
    draw = Sampler(params, [0, 1], 2, VOCAB_SIZE).draw()
    scaled = edited(np.array([-1e4, 1e4], np.float32), draw.edits) / np.float32(draw.temperature)
    assert np.isfinite(scaled).all() and scaled.all()
    assert np.float32(draw.top_p) > 0 and draw.top_k == 0


def test_random_numbers_are_uniform_and_unrelated_across_seeds_and_positions():
    grid = np.array([[uniform(seed, position) for position in range(200)] for seed in range(-100, 100)])
    assert np.array_equal(grid, grid.astype(np.float32)) and grid.min() >= 0 and grid.max() < 1
    counts, _ = np.histogram(grid, bins=20, range=(0, 1))
    assert ((counts - 2000) ** 2 / 2000).sum() < 43.8  # chi-squared with 19 degrees of freedom, at p = 0.001
    for a, b in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
