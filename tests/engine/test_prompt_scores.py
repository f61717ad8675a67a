"""A prompt's scores are the same however its steps are cut, and whatever was cached."""

from dataclasses import replace

import pytest

from splitfire.engine.jobs import Failure, Finish, Handover, PromptScores
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.engine.sampler import SamplingParams
from splitfire.kv.spec import Window
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import HYBRID, NO_WINDOWS, expected_reply

SCORED = SamplingParams(temperature=0, logprobs=0)
ROWS = 6


def scored_job(job_id, token_ids, max_tokens=4, score_from=1):
    return make_job(job_id, token_ids, max_tokens, sampling=SCORED, score_from=score_from)


def scores(rig, job_id):
    updates = [update for update in rig.updates[job_id] if isinstance(update, PromptScores)]
    return [each.logprob for update in updates for each in update.logprobs]


def right_scores(job, windows=NO_WINDOWS):
    """The fake model's score is minus the sum of the token and the one that it would have picked."""
    ids = job.token_ids
    return [-ids[at] - expected_reply(ids[:at], at, SCORED, 1, windows)[0] for at in range(job.score_from, len(ids))]


@pytest.mark.parametrize("device", [{}, {"stages": 3}, {"overlap": True}])
@pytest.mark.parametrize("windows", [NO_WINDOWS, (None, Window(40, False)), HYBRID])
def test_cached_prompts_are_scored_in_the_rows_that_decode_leaves(device, windows):
    rig, ids = Rig(max_num_seqs=ROWS, windows=windows, store={}, **device), prompt(130)
    rig.run(make_job(0, ids))
    jobs = [make_job(1, prompt(3, 1), 60), scored_job(2, ids), scored_job(3, ids[:97], 0), make_job(4, ids[:70])]
    rig.run(*jobs)
    for job in jobs[1:3]:
        assert scores(rig, job.id) == right_scores(job, windows)
    for job in (jobs[0], jobs[1], jobs[3]):
        assert rig.tokens(job.id) == right_reply(job, windows=windows)
    assert rig.tokens(3) == [] and rig.updates[3][-1].finish == Finish.LENGTH
    assert max(len(plan.output_rows) for plan in rig.runner.plans) == ROWS
    rig.assert_empty()


@pytest.mark.parametrize("stages", [1, 2])
def test_a_preempted_prompt_is_scored_once(stages):
    rig = Rig(pages=10, max_num_seqs=2, stages=stages)
    stream, job = make_job(0, prompt(30, 1), 150), scored_job(1, prompt(200))
    rig.run(stream, job)
    assert rig.counters.preemptions and rig.counters.tokens_recomputed
    assert (scores(rig, 1), rig.tokens(1)) == (right_scores(job), right_reply(job))


def test_a_moved_job_fetches_only_what_has_been_scored():
    first, second = Rig(PREFILL, store=(store := {})), Rig(store=store)
    first.run(job := scored_job(0, prompt(130)))
    assert scores(first, 0) == right_scores(job) and first.updates[0][-1] == Handover(0, 130)
    second.run(moved := replace(job, score_from=70, stored_tokens=128))
    assert (scores(second, 0), second.tokens(0)) == (right_scores(moved), right_reply(job))
    assert (second.transfers.tokens_received, second.counters.prompt_tokens_computed) == (64, 66)


@pytest.mark.parametrize("policy", [PREFILL, DECODE])
@pytest.mark.parametrize("tokens", [2, 64])
def test_a_prompt_with_no_reply_may_fill_the_context(policy, tokens):
    rig = Rig(policy, pages=2, max_model_len=tokens, store={})
    rig.run(job := scored_job(0, prompt(tokens), 0))
    assert scores(rig, 0) == right_scores(job) and rig.updates[0][-1].finish == Finish.LENGTH
    rig.assert_empty()


@pytest.mark.parametrize(
    "changes", [{"score_from": 9}, {"score_from": -1}, {"prompt_tokens": 8}, {"sampling": SamplingParams()}]
)
def test_a_job_that_cannot_be_scored_is_refused(changes):
    (rig := Rig()).run(replace(scored_job(0, prompt(9)), **changes))
    assert isinstance(refusal := rig.updates[0][0], Failure) and "score_from" in str(refusal.error)
