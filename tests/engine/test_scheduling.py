"""The scheduler's rules, one at a time, as seen in the plans that the runner gets."""

from dataclasses import replace

import pytest

from splitfire.engine.jobs import Finish, Handover
from splitfire.engine.policy import DECODE, PREFILL
from support.engine_rig import Rig, make_job, prompt, right_reply

SMALL_STEPS = replace(DECODE, step_tokens=100, opening_tokens=100, prefill_tokens_beside_decode=40)


def test_decoding_comes_first_and_prompts_share_the_rest_in_order():
    rig = Rig(SMALL_STEPS)
    rig.run(make_job(1, prompt(130, 1)), make_job(2, prompt(120, 2)), make_job(3, prompt(40, 3)))
    assert [plan.lengths for plan in rig.runner.plans[:5]] == [[100], [30, 70], [1, 40], [1, 10, 30], [1, 1, 10]]
    assert [plan.output_rows for plan in rig.runner.plans[:3]] == [[], [29], [0]]


def test_a_budget_from_the_user_holds_beside_decoding_too():
    rig = Rig(DECODE.with_step_tokens(200))
    rig.run(make_job(1, prompt(10, 1)), make_job(2, prompt(500, 2)))
    assert [plan.lengths for plan in rig.runner.plans[:2]] == [[10, 190], [1, 199]]


def test_no_more_than_max_num_seqs_run():
    rig = Rig(max_num_seqs=3)
    rig.run(*(make_job(n, prompt(5, n)) for n in range(7)))
    assert max(len(plan.lengths) for plan in rig.runner.plans) == 3
    assert rig.counters.tokens_generated == 7 * 8


@pytest.mark.parametrize(("length", "cached"), [(31, 0), (32, 0), (33, 32), (96, 64), (100, 96)])
def test_a_repeated_prompt_is_cached_up_to_its_last_tokens_block(length, cached):
    rig = Rig()
    rig.run(make_job(1, prompt(length)))
    rig.run(make_job(2, prompt(length)))
    assert rig.tokens(1) == rig.tokens(2)
    assert [update.cached_tokens for update in rig.updates[2][:2]] == [cached, None]
    assert rig.counters.prompt_tokens_computed == 2 * length - cached


def test_the_next_turn_finds_the_reply_cached():
    rig = Rig()
    rig.run(make_job(1, prompt(40), max_tokens=60))
    rig.run(make_job(2, prompt(40) + rig.tokens(1) + prompt(9)))
    assert rig.updates[2][0].cached_tokens == 96


def test_namespaces_share_nothing():
    rig = Rig()
    rig.run(make_job(1, prompt(100), cache_namespace=b"a"), make_job(2, prompt(100), cache_namespace=b"ab"))
    assert rig.counters.prompt_tokens_computed == 200


def test_a_common_prefix_is_computed_once_and_those_who_wait_for_it_block_no_one():
    rig = Rig(pages=16)
    twins = [make_job(n, prompt(320) + prompt(5, n)) for n in (1, 2, 3)]
    rig.run(*twins, make_job(4, prompt(20, 4)))
    assert rig.runner.plans[0].lengths == [325, 20]
    assert rig.counters.prompt_tokens_computed == 320 + 3 * 5 + 20
    assert [rig.tokens(job.id) for job in twins] == [right_reply(job) for job in twins]


@pytest.mark.parametrize("leave", ["cancel", "pause"])
def test_a_waiting_job_takes_over_the_prefix_of_one_that_leaves(leave):
    rig, follower = Rig(SMALL_STEPS), make_job(2, prompt(300))
    rig.submit(make_job(1, prompt(300)), follower)
    rig.steps(1)
    getattr(rig.engine, leave)(rig.client, 1)
    rig.run()
    assert rig.runner.plans[1].starts == [96]
    assert (rig.tokens(1), rig.tokens(2)) == ([], right_reply(follower))


def test_the_youngest_is_preempted_once_and_comes_back_when_there_is_room():
    rig = Rig(pages=8)
    jobs = [make_job(n, prompt(20, n), max_tokens=200) for n in (1, 2)]
    rig.run(*jobs)
    assert rig.counters.preemptions == 1
    assert [plan.starts[0] for plan in rig.runner.plans[1:200]] == list(range(20, 219)), "the oldest never paused"
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job) for job in jobs]


def test_small_jobs_do_not_overtake_a_large_one_that_waits_for_room():
    rig = Rig(pages=8)
    rig.run(make_job(1, prompt(40, 1)), make_job(2, prompt(240, 2)), make_job(3, prompt(5, 3)))
    assert list(rig.updates) == [1, 2, 3]


def test_the_counters_tell_who_waits_and_what_was_computed_before():
    rig = Rig(max_num_seqs=1)
    rig.submit(make_job(1, prompt(50)), make_job(2, prompt(50, 2), prompt_tokens=45), make_job(3, prompt(50)))
    rig.steps(1)
    assert (rig.engine.queued, rig.counters.tokens_recomputed) == (2, 0)
    rig.engine.pause(rig.client, 1)
    rig.run()
    assert (rig.engine.queued, rig.counters.tokens_recomputed) == (0, 49)
    rig.engine.resume(rig.client, 1)
    rig.run()
    assert rig.counters.tokens_recomputed == 49 + 18


def test_a_paused_job_gives_way_and_then_goes_on():
    rig, job = Rig(pages=4), make_job(1, prompt(90), max_tokens=20)
    rig.submit(job)
    rig.steps(3)
    rig.engine.pause(rig.client, 1)
    rig.run(make_job(2, prompt(120, 2)))
    assert (len(rig.tokens(1)), len(rig.tokens(2))) == (3, 8)
    rig.engine.resume(rig.client, 1)
    rig.run()
    assert rig.tokens(1) == right_reply(job)
    rig.assert_empty()


def test_prefill_publishes_as_it_goes_and_hands_over_after_its_token():
    rig = Rig(PREFILL.with_step_tokens(100), store={})
    rig.submit(make_job(1, prompt(150)))
    rig.steps(1)
    assert [len(blocks) for _, blocks, _ in rig.transfers.copies] == [3]
    rig.steps(1)
    assert len(rig.updates[1]) == len(rig.tokens(1)) == 1
    rig.run()
    assert rig.updates[1][1:] == [Handover(1, 150)]
    assert len(rig.transfers.store) == 5
    rig.assert_empty()


def test_a_first_token_that_ends_the_reply_needs_no_partial_block():
    rig = Rig(PREFILL, store={})
    rig.run(make_job(1, prompt(70), max_tokens=1))
    assert [update.finish for update in rig.updates[1]] == [Finish.LENGTH]
    assert len(rig.transfers.store) == 2


def test_prefill_without_a_store_hands_over_nothing():
    rig = Rig(PREFILL)
    rig.run(make_job(1, prompt(70)))
    assert rig.updates[1][1:] == [Handover(1, 0)]


def stored(length):
    store = {}
    Rig(PREFILL, store=store).run(make_job(0, prompt(length)))
    return store


def test_a_common_prefix_is_fetched_once_while_others_run():
    rig = Rig(store=stored(330))
    rig.submit(*(make_job(n, [*prompt(330), n], prompt_tokens=330, stored_tokens=330) for n in range(3)))
    rig.submit(make_job(3, prompt(5)))
    rig.steps(2)
    assert list(rig.updates) == [3]
    rig.run()
    assert (rig.transfers.tokens_received, rig.counters.prompt_tokens_computed) == (320 + 3 * 10, 5)


def test_a_prompt_that_is_stored_whole_computes_only_its_last_token():
    rig, job = Rig(store=stored(64)), make_job(1, prompt(64), stored_tokens=64)
    rig.run(job)
    assert (rig.updates[1][0].cached_tokens, rig.tokens(1)) == (63, right_reply(job))


def test_a_job_cancelled_in_mid_fetch_keeps_its_pages_until_the_copy_ends():
    rig, job = Rig(pages=4, store=stored(100)), make_job(2, prompt(110, 2))
    rig.submit(make_job(1, prompt(101), stored_tokens=100))
    assert not rig.engine.step()
    rig.engine.cancel(rig.client, 1)
    rig.submit(job)
    assert not rig.engine.step() and rig.engine.manager.pages_in_use == 4
    rig.run()
    assert rig.tokens(2) == right_reply(job)
    rig.assert_empty()


def test_no_one_is_preempted_for_a_page_that_a_copy_is_about_to_free():
    rig = Rig(pages=6, store={})
    rig.submit(make_job(1, prompt(100), max_tokens=1), make_job(2, prompt(30, 2), max_tokens=80))
    while rig.engine.step():
        pass
    assert (len(rig.tokens(2)), rig.counters.preemptions) == (67, 0)
    rig.run()
    assert len(rig.tokens(2)) == 80


def test_a_job_that_lost_its_pages_in_mid_fetch_does_not_count_on_that_fetch():
    rig, job = Rig(store=stored(100)), make_job(1, prompt(101), stored_tokens=100)
    rig.submit(job)
    assert not rig.engine.step()
    rig.engine.pause(rig.client, 1)
    rig.engine.resume(rig.client, 1)
    rig.run()
    assert (rig.tokens(1), rig.counters.prompt_tokens_computed) == (right_reply(job), 1)
    rig.assert_empty()


def test_a_burst_that_arrives_during_the_opening_step_finishes_together():
    rig = Rig(PREFILL)
    rig.submit(make_job(0, prompt(110, 0)))
    rig.engine.step()
    rig.run(*(make_job(index, prompt(110, index)) for index in range(1, 8)))
    assert [plan.lengths for plan in rig.runner.plans] == [[64], [46, *[110] * 7]]


def test_long_prompts_take_turns_in_chunks():
    rig = Rig(replace(PREFILL, opening_tokens=2048, chunk_tokens=100))
    rig.run(make_job(1, prompt(230, 1)), make_job(2, prompt(150, 2)))
    assert [plan.lengths for plan in rig.runner.plans] == [[100], [100], [30, 100], [50]]
