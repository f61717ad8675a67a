"""Where snapshots of a recurrent state are taken, and what resumes from them."""

from dataclasses import replace

import pytest

from splitfire.engine.jobs import Handover
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.kv.keys import block_key, chain_start, full_block_keys, group_key
from support.drafts import scripted
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import HYBRID


def hybrid(policy=DECODE, **settings):
    return Rig(policy, **{"pages": 200, "windows": HYBRID, **settings})


def cached_for(rig, job):
    """Runs the job, checks its tokens, and returns how much of its prompt it skipped."""
    rig.run(job)
    assert rig.tokens(job.id) == right_reply(job, windows=HYBRID)
    return rig.updates[job.id][0].cached_tokens


def stored_snapshots(rig, token_ids):
    chain = full_block_keys(chain_start(rig.engine.cache_root, b""), token_ids)
    return [32 * (at + 1) for at, key in enumerate(chain) if group_key(key, 1) in rig.transfers.store]


@pytest.mark.parametrize("device", [{}, {"overlap": True}, {"stages": 2}])
def test_snapshots_are_kept_only_where_a_request_may_resume(device):
    rig, job = hybrid(store={}, **device), make_job(1, prompt(2300), 150, snapshot_positions=(500,))
    cached_for(rig, job)
    assert stored_snapshots(rig, job.token_ids + rig.tokens(1)) == [480, 2048, 2272, 2432]
    assert rig.engine.manager.pools[1].cached == 4
    rig.assert_empty()


def test_a_snapshot_costs_no_step_of_its_own():
    rig = hybrid()
    cached_for(rig, make_job(1, prompt(200), 1, snapshot_positions=(70, 130)))
    assert [step.lengths for step in rig.runner.plans] == [[200]]
    assert cached_for(rig, make_job(2, prompt(140) + prompt(9, 2))) == 128


def test_the_next_turn_resumes_from_the_completions_end_or_the_prompts():
    rig = hybrid()
    cached_for(rig, make_job(1, prompt(100), 80))
    assert cached_for(rig, make_job(2, prompt(100) + rig.tokens(1) + prompt(9, 2))) == 160
    assert cached_for(rig, make_job(3, prompt(100) + prompt(50, 3))) == 96


def test_a_shared_prefix_is_cached_once_it_has_been_seen_twice():
    rig = hybrid()
    assert [cached_for(rig, make_job(n, prompt(330) + prompt(70, n))) for n in (1, 2, 3)] == [0, 0, 320]


@pytest.mark.parametrize("device", [{}, {"overlap": True}, {"stages": 2}])
def test_a_burst_computes_its_shared_prefix_once(device):
    rig, jobs = hybrid(**device), [make_job(n, prompt(1130) + prompt(70, n)) for n in (1, 2, 3)]
    rig.run(*jobs)
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job, windows=HYBRID) for job in jobs]
    assert rig.counters.prompt_tokens_computed == 1120 + 3 * 80


@pytest.mark.parametrize("length", [70, 96])
@pytest.mark.parametrize("is_lost", [False, True])
def test_the_hand_over_carries_the_state_at_the_prompts_end(length, is_lost):
    prefill, job = hybrid(PREFILL, store=(store := {})), make_job(1, prompt(length))
    prefill.run(job)
    assert prefill.updates[1][-1] == Handover(1, length)
    kept = {key: data for key, data in store.items() if not (is_lost and data.shape[1] == 8)}
    decode = hybrid(store=kept)
    decode.run(replace(job, token_ids=job.token_ids + prefill.tokens(1), stored_tokens=length))
    assert prefill.tokens(1) + decode.tokens(1) == right_reply(job, windows=HYBRID)
    assert decode.counters.prompt_tokens_computed == length * is_lost


def test_a_hand_over_whose_state_the_store_refused_promises_nothing():
    rig = hybrid(PREFILL, store={})
    rig.submit(make_job(1, prompt(20)))
    rig.steps(1)
    rig.transfers.complete(at_most=1)
    assert rig.updates[1][-1] == Handover(1, 0)


def test_a_prompt_that_is_stored_whole_resumes_a_block_earlier():
    hybrid(PREFILL, store=(store := {})).run(make_job(0, prompt(96)))
    assert cached_for(hybrid(store=store), make_job(1, prompt(96), stored_tokens=96)) == 64


def test_a_preempted_sequence_computes_less_than_a_block_again():
    rig, job = hybrid(), make_job(1, prompt(20), 150)
    rig.submit(job)
    rig.steps(100)
    rig.engine.pause(rig.client, 1)
    rig.engine.resume(rig.client, 1)
    rig.run()
    assert (rig.tokens(1), rig.counters.tokens_recomputed) == (right_reply(job, windows=HYBRID), 119 - 96)


@pytest.mark.parametrize(("state_pages", "running"), [(1, 1), (3, 1), (7, 3)])
def test_each_running_sequence_is_left_a_state_for_its_snapshots(state_pages, running):
    rig, jobs = hybrid(state_pages=state_pages), [make_job(n, prompt(70, n), 40) for n in range(6)]
    rig.run(*jobs)
    assert max(len(step.slots) for step in rig.runner.plans) == running
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job, windows=HYBRID) for job in jobs]
    rig.assert_empty()


@pytest.mark.parametrize("device", [{}, {"overlap": True}])
def test_a_burst_beyond_the_states_keeps_every_snapshot(device):
    rig = hybrid(PREFILL, store={}, state_pages=8, **device)
    rig.run(*(jobs := [make_job(n, prompt(1130) + prompt(70, n)) for n in range(1, 17)]))
    assert rig.counters.prompt_tokens_computed == 1120 + 16 * 80
    assert all(stored_snapshots(rig, job.token_ids) == [1120, 1184] for job in jobs)
    rig = hybrid(store={}, state_pages=4, **device)
    rig.run(*(jobs := [make_job(n, prompt(20, n), 60) for n in range(1, 5)]))
    assert all(stored_snapshots(rig, job.token_ids + rig.tokens(job.id)) == [64] for job in jobs)


@pytest.mark.parametrize("max_tokens", range(25, 31))
def test_a_completion_that_ends_on_draft_tokens_has_its_last_snapshot(max_tokens):
    rig, job = hybrid(store={}, speculator=scripted(0, HYBRID, lengths=[6])), make_job(1, prompt(40), max_tokens)
    cached_for(rig, job)
    assert rig.counters.draft_tokens_accepted > 15
    assert stored_snapshots(rig, job.token_ids + rig.tokens(1)) == [32, 64]


@pytest.mark.parametrize(("lost", "computed"), [(1, 28), (2, 252), (3, 2300)])
def test_without_its_snapshot_a_job_resumes_from_an_earlier_one(lost, computed):
    prefill, job = hybrid(PREFILL, store=(store := {})), make_job(1, prompt(2300))
    prefill.run(job)
    chain = full_block_keys(chain_start(prefill.engine.cache_root, b""), job.token_ids)
    for key in [block_key(chain[-1], job.token_ids[2272:]), chain[70], chain[63]][:lost]:
        del store[group_key(key, 1)]
    decode = hybrid(store=store)
    decode.run(replace(job, token_ids=job.token_ids + prefill.tokens(1), stored_tokens=2300))
    assert prefill.tokens(1) + decode.tokens(1) == right_reply(job, windows=HYBRID)
    assert decode.counters.prompt_tokens_computed == computed


def test_a_cached_snapshot_that_the_store_has_lost_is_published_again():
    rig = hybrid(store=(store := {}))
    cached_for(rig, make_job(1, prompt(200), snapshot_positions=(128,)))
    store.clear()
    assert cached_for(rig, make_job(2, prompt(140) + prompt(9, 2), snapshot_positions=(128,))) == 128
    assert stored_snapshots(rig, prompt(140)) == [128]


def test_accepted_draft_tokens_enter_the_state_with_the_next_step():
    rig = hybrid(speculator=scripted(0, HYBRID, lengths=[4]))
    cached_for(rig, make_job(1, prompt(33), 21))
    assert [step.lengths for step in rig.runner.plans] == [[33], [5], [9], [9], [9]]
    assert (rig.counters.draft_tokens_accepted, rig.counters.tokens_recomputed) == (16, 0)
