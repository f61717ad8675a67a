"""KV groups: what windows free, and what caches and the store then need to hold."""

from dataclasses import replace
from unittest import mock

import pytest

from splitfire.engine.jobs import Handover
from splitfire.engine.policy import PREFILL
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for, chain_start, full_block_keys, group_key
from splitfire.kv.spec import CacheGroup, KvSpec, Window, capacity_tokens, pages_for
from support.engine_rig import Rig, make_job, prompt, right_reply
from support.fake_runner import groups_of

SLIDING = (Window(65, False),)
LLAMA4 = (None, *[Window(128, True)] * 3)
MIXED = (None, Window(65, False))


def chain(rig, token_ids):
    return full_block_keys(chain_start(rig.engine.cache_root, b""), token_ids)


def handed_over(windows, job):
    """The store, and the job as decode gets it."""
    prefill = Rig(PREFILL, pages=128, store={}, windows=windows)
    prefill.run(job)
    assert prefill.updates[job.id][-1] == Handover(job.id, job.prompt_tokens)
    moved = replace(job, token_ids=job.token_ids + prefill.tokens(job.id), stored_tokens=job.prompt_tokens)
    return prefill.transfers.store, moved


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [1, 7, 32, 33, 34, 48, 64, 100])
def test_the_formula_is_the_most_blocks_that_any_token_sees(size, chunked):
    group = CacheGroup(KvSpec(1, 1, 0, window=Window(size, chunked)), ())
    most = max(blocks_for(position + 1) - group.first_block(position) for position in range(4000))
    assert pages_for([group], 4000)[0] == most


@pytest.mark.parametrize(
    ("windows", "pages", "tokens"),
    [((None,), 5, 160), (SLIDING, 2, 64), (SLIDING, 3, 4096), (LLAMA4, 3, 0), (LLAMA4, 9, 64), (LLAMA4, 32, 640)],
)
def test_capacity_is_the_longest_sequence_that_fits(windows, pages, tokens):
    assert capacity_tokens(groups_of(windows), [pages], 4096) == tokens


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("windows", [SLIDING, LLAMA4, MIXED])
def test_a_long_sequence_runs_in_the_least_pool_that_the_formula_allows(windows, stages):
    rig = Rig(pages=pages_for(groups_of(windows), 1000)[0], store={}, windows=windows, stages=stages)
    job = make_job(1, prompt(900), max_tokens=100)
    rig.run(job)
    assert rig.tokens(1) == right_reply(job, windows=windows)
    assert (rig.counters.preemptions, rig.counters.prompt_tokens_computed) == (0, 900)
    assert set(chain(rig, job.token_ids + rig.tokens(1))) <= set(rig.transfers.store), (
        "the gateway's hint would stop short"
    )
    rig.assert_empty()


def test_a_prompt_borrows_pages_for_whole_chunks_and_its_stream_holds_only_its_window():
    rig = Rig(windows=SLIDING)
    rig.submit(make_job(1, prompt(1500)))
    rig.steps(5)
    assert [plan.lengths for plan in rig.runner.plans] == [[512], [512], [476], [1], [1]]
    assert (rig.most_pages, rig.engine.manager.pages_in_use) == (18, 3)


@pytest.mark.parametrize(("windows", "fetched"), [(SLIDING, 84), (LLAMA4, 500 + 3 * 116), (MIXED, 500 + 84)])
def test_the_hand_over_fetches_only_what_is_inside_each_window(windows, fetched):
    store, job = handed_over(windows, make_job(1, prompt(500)))
    rig = Rig(store=store, windows=windows)
    rig.run(job)
    assert rig.tokens(1) == right_reply(job, windows=windows)
    assert (rig.transfers.tokens_received, rig.counters.tokens_recomputed) == (fetched, 0)


@pytest.mark.parametrize(
    ("windows", "group", "block", "start", "tokens"),
    [
        ((None,), 0, 5, 160, 32 + 20),  # the hole, and the partial block
        (SLIDING, 0, 2, 500, 0),
        (SLIDING, 0, 14, 448, 32 + 20),
        (SLIDING, 0, 13, 416, 32 + 20),  # the first that is fetched
        (LLAMA4, 2, 12, 384, 32 + 20),
        (LLAMA4, 0, 5, 160, 384 - 160 + 20),  # up to the last chunk, whose windows were fetched
        (MIXED, 1, 13, 416, 32 + 20),
    ],
)
def test_a_lost_block_is_computed_again_from_the_last_position_whose_windows_are_stored(
    windows, group, block, start, tokens
):
    store, job = handed_over(windows, make_job(1, prompt(500)))
    rig = Rig(store=store, windows=windows)
    del store[group_key(chain(rig, job.token_ids)[block], group)]
    rig.run(job)
    assert rig.tokens(1) == right_reply(job, windows=windows)
    assert (rig.runner.plans[0].starts, rig.counters.tokens_recomputed) == ([start], tokens)


def test_a_store_that_has_lost_everything_is_asked_only_a_few_times():
    job, rig = handed_over(SLIDING, make_job(1, prompt(1500)))[1], Rig(store={}, windows=SLIDING)
    fetched = rig.transfers.fetch = mock.Mock(wraps=rig.transfers.fetch)
    rig.run(job)
    assert rig.tokens(1) == right_reply(job, windows=SLIDING)
    assert (fetched.call_count, rig.runner.plans[0].starts) == (4, [0])


def test_a_prefix_hit_needs_only_the_last_window():
    rig = Rig(pages=4, windows=SLIDING)
    rig.run(make_job(1, prompt(640)))
    job = make_job(2, prompt(640) + prompt(20, 2))
    rig.run(job)
    assert (rig.updates[2][0].cached_tokens, rig.tokens(2)) == (640, right_reply(job, windows=SLIDING))


@pytest.mark.parametrize(("windows", "cached"), [(LLAMA4, 128), (MIXED, 0)])
def test_a_prefix_whose_window_was_evicted_is_computed_again(windows, cached):
    rig = Rig(pages=pages_for(groups_of(windows), 660)[0], windows=windows)
    rig.run(make_job(1, prompt(630)))
    job = make_job(2, prompt(6 * BLOCK_TOKENS) + prompt(20, 2))
    rig.run(job)
    assert (rig.updates[2][0].cached_tokens, rig.tokens(2)) == (cached, right_reply(job, windows=windows))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("windows", [SLIDING, LLAMA4])
def test_a_common_prefix_is_computed_once(windows, stages):
    rig = Rig(pages=200, windows=windows, stages=stages)
    twins = [make_job(n, prompt(1120) + prompt(5, n)) for n in (1, 2, 3)]
    rig.run(*twins)
    assert rig.counters.prompt_tokens_computed == 1120 + 3 * 5
    assert [rig.tokens(job.id) for job in twins] == [right_reply(job, windows=windows) for job in twins]
