"""Step N+1 is launched before step N's tokens reach the host, and no result shows it."""

from dataclasses import replace

import pytest

from splitfire.engine.jobs import Failure, Finish, Handover
from splitfire.engine.policy import PREFILL
from splitfire.engine.sampler import SamplingParams
from splitfire.kernels.sampler import PLACEHOLDER
from support.drafts import scripted, with_twin
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import HYBRID, NO_WINDOWS, POISON

PENALISED = SamplingParams(seed=7, frequency_penalty=0.3, repetition_penalty=1.1)


def launch_all(rig):
    """Returns the steps in flight, once no other can start."""
    while rig.engine.step():
        pass
    return list(rig.runner.flights)


def advance(rig, steps):
    for _ in range(steps):
        launch_all(rig)
        rig.runner.complete()
    return launch_all(rig)


def test_the_device_always_has_the_next_step_and_its_tokens_are_placeholders():
    rig, jobs = Rig(overlap=True), [make_job(n, prompt(20, n), 70, sampling=SamplingParams(seed=n)) for n in range(3)]
    rig.submit(*jobs)
    for _ in range(68):
        _, ahead = advance(rig, 1)
        assert ahead.token_ids == [PLACEHOLDER] * 3 and ahead.metadata
    rig.run()
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job) for job in jobs]
    assert len(rig.runner.plans) == 70, "a step was launched beyond max_tokens"


def test_only_the_sampling_waits_for_a_token_that_penalties_need():
    rig, job = Rig(overlap=True), make_job(1, prompt(20), 40, sampling=PENALISED)
    rig.submit(job)
    current, ahead = advance(rig, 3)
    assert ahead.token_ids == [PLACEHOLDER] and current.metadata and not ahead.metadata
    rig.run()
    assert rig.tokens(1) == right_reply(job)


@pytest.mark.parametrize("windows", [NO_WINDOWS, HYBRID])
@pytest.mark.parametrize("length", [11, 12, 13])
def test_the_step_past_a_stop_leaves_no_trace(windows, length):
    """The stop token lies before, at and after a block's end."""
    rig, job = Rig(overlap=True, windows=windows, store={}), make_job(1, prompt(52), 40)
    right = right_reply(job, length, windows)
    rig.run(replace(job, stop_token_ids={right[-1]}))
    assert (rig.tokens(1), rig.updates[1][-1].finish, rig.counters.tokens_generated) == (right, Finish.STOP, length)
    assert len(rig.runner.plans) == length + 1
    rig.run(turn := make_job(2, job.token_ids + right + prompt(9)))
    assert (rig.tokens(2), rig.updates[2][0].cached_tokens) == (
        right_reply(turn, windows=windows),
        64 if length > 12 else 32,
    )
    rig.assert_empty()


def test_a_new_sequence_in_a_stopped_ones_slot_gets_none_of_its_tokens():
    rig, job = Rig(overlap=True, max_num_seqs=1), make_job(2, prompt(1, 2), sampling=SamplingParams(seed=2))
    rig.submit(make_job(1, prompt(20), 40), job)
    advance(rig, 3)
    rig.engine.cancel(rig.client, 1)
    stale, fresh = advance(rig, 1)
    assert stale.slots == fresh.slots and fresh.token_ids == job.token_ids
    rig.run()
    assert (len(rig.tokens(1)), rig.tokens(2)) == (3, right_reply(job))


def test_nobody_is_preempted_for_a_token_that_may_be_a_stop():
    rig, other = Rig(overlap=True, pages=4), make_job(2, prompt(30, 2), 34)
    right = right_reply(job := make_job(1, prompt(32, 1), 60), 33)
    rig.run(replace(job, stop_token_ids={right[-1]}), other)
    assert (rig.tokens(1), rig.tokens(2), rig.counters.preemptions) == (right, right_reply(other), 0)


def test_logits_that_are_not_finite_end_a_job_whose_next_step_is_in_flight():
    rig, job = Rig(overlap=True), make_job(2, prompt(9))
    rig.run(make_job(1, [*prompt(9), POISON]), job)
    assert [type(update) for update in rig.updates[1]] == [Failure] and rig.tokens(2) == right_reply(job)


def test_prefill_overlaps_its_chunks_and_computes_nothing_beyond_the_prompt():
    rig = Rig(PREFILL.with_step_tokens(64), overlap=True, store={})
    rig.submit(make_job(1, prompt(150)))
    assert [step.lengths for step in launch_all(rig)] == [[64], [64]]
    rig.run()
    assert [step.lengths for step in rig.runner.plans] == [[64], [64], [22]] and rig.updates[1][-1] == Handover(1, 150)


@pytest.mark.parametrize("proposer", ["right", "wrong", "model"])
def test_drafts_are_verified_though_steps_overlap(proposer):
    speculator = with_twin(0)[0] if proposer == "model" else scripted(proposer == "wrong", lengths=[0, 0, 0, 4])
    rig, job = Rig(overlap=True, speculator=speculator), make_job(1, prompt(20), 200, sampling=PENALISED)
    rig.run(job)
    assert rig.tokens(1) == right_reply(job) and rig.counters.draft_tokens > 20
    assert any(PLACEHOLDER in step.token_ids for step in rig.runner.plans) == (proposer != "model")
