import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.engine.sampler import LogitsProcessor, SamplingParams, SlotParams, uniforms

VOCAB_SIZE = 50
TOKENS = st.integers(0, VOCAB_SIZE - 1)
PENALTIES = st.floats(-2, 2)


def edited(logits, edits):
    logits = logits.copy()
    if edits is not None:
        assert len(set(edits["token_id"])) == len(edits["token_id"])
        old = logits[edits["token_id"]]
        logits[edits["token_id"]] = np.where(old > 0, old / edits["penalty"], old * edits["penalty"]) + edits["shift"]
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
    processor = LogitsProcessor(params, prompt, len(prompt))
    for token in reply:
        processor.accept(token)
    moved = LogitsProcessor(params, prompt + reply, len(prompt))
    logits = np.linspace(-5, 5, VOCAB_SIZE, dtype=np.float32)
    expected = []
    for token, logit in enumerate(logits.tolist()):
        if token in prompt + reply:
            logit = logit / repetition if logit > 0 else logit * repetition
        expected.append(logit - presence * (token in reply) - frequency * reply.count(token) + bias.get(token, 0))
    np.testing.assert_allclose(edited(logits, processor.edits()), expected, atol=1e-4)
    assert np.array_equal(edited(logits, processor.edits()), edited(logits, moved.edits()))
    along_a_draft = LogitsProcessor(params, prompt + reply[:3], len(prompt)).edits(reply[3:])
    assert np.array_equal(edited(logits, along_a_draft), edited(logits, moved.edits()))


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1e-9}, {"top_k": 1}])
def test_greedy(fields):
    assert SlotParams.of(0, SamplingParams(**fields)).temperature == 0


@pytest.mark.parametrize("temperature", [1e-5, 1e308])
@pytest.mark.parametrize("repetition", [5e-324, 1e308])
def test_extreme_values_stay_finite_in_float32(temperature, repetition):
    params = SamplingParams(temperature, top_p=5e-324, top_k=2**31 - 1, repetition_penalty=repetition)
    params.check()
    slot, edits = SlotParams.of(0, params), LogitsProcessor(params, [0, 1], 2).edits()
    scaled = edited(np.array([-1e4, 1e4], np.float32), edits) / np.float32(slot.temperature)
    assert np.isfinite(scaled).all() and scaled.all()
    assert np.float32(slot.top_p) > 0


def test_random_numbers_are_uniform_and_unrelated_across_seeds_and_positions():
    grid = np.array([uniforms([seed] * 200, range(200)) for seed in range(-100, 100)])
    assert np.array_equal(grid, grid.astype(np.float32)) and grid.min() >= 0 and grid.max() < 1
    counts, _ = np.histogram(grid, bins=20, range=(0, 1))
    assert ((counts - 2000) ** 2 / 2000).sum() < 43.8  # chi-squared with 19 degrees of freedom, at p = 0.001
    for a, b in ((grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
