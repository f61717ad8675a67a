"""Several steps in flight, and jobs that must not share them."""

import threading
from dataclasses import replace
from functools import partial

import pytest

from splitfire.engine.policy import DECODE, PREFILL
from support.engine_rig import Rig, make_job, prompt, right_reply


def fill(rig):
    """The runs of each step in flight, once no other can start."""
    while rig.engine.step():
        pass
    return [plan.lengths for plan in rig.runner.flights]


def turn(rig, steps):
    for _ in range(steps):
        fill(rig)
        rig.runner.complete()
    return fill(rig)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_streams_are_spread_evenly_as_they_come_and_go(stages):
    rig = Rig(stages=stages)
    jobs = [make_job(n, prompt(5, n), max_tokens=90) for n in range(11)]

    def assert_even(streams):
        sizes = sorted(map(len, turn(rig, 3 * stages)))
        assert (len(sizes), sum(sizes)) == (min(stages, streams), streams) and sizes[-1] - sizes[0] <= 1

    rig.submit(*jobs[:9])
    assert_even(9)
    for job_id in range(4):
        rig.engine.cancel(rig.client, job_id)
    assert_even(5)
    rig.submit(*jobs[9:])
    assert_even(7)
    for job_id in range(4, 9):
        rig.engine.cancel(rig.client, job_id)
    assert_even(2)
    rig.run()
    assert [rig.tokens(job.id) for job in jobs[9:]] == [right_reply(job) for job in jobs[9:]]
    rig.assert_empty()


@pytest.mark.parametrize(("length", "runs"), [(1900, [512] * 3), (300, [100] * 3), (100, [64, 36])])
def test_a_lone_prompt_fills_the_stages(length, runs):
    rig, job = Rig(stages=3), make_job(1, prompt(length))
    rig.submit(job)
    assert fill(rig) == [[run] for run in runs]
    rig.run()
    assert rig.tokens(1) == right_reply(job)


def test_a_burst_fills_the_stages():
    rig = Rig(replace(PREFILL, opening_tokens=2048), stages=2)
    rig.submit(*(make_job(n, prompt(110, n)) for n in range(8)))
    assert fill(rig) == [[110] * 4] * 2


def test_a_block_is_neither_shared_nor_published_before_its_step_ends():
    rig = Rig(PREFILL.with_step_tokens(64), store={}, stages=3)
    rig.submit(make_job(1, prompt(130)), make_job(2, prompt(130)))
    assert (fill(rig), rig.transfers.copies) == ([[64], [64], [2]], [])
    turn(rig, 1)
    assert [len(blocks) for _, blocks, _ in rig.transfers.copies] == [2]
    rig.run()
    assert (rig.tokens(1), rig.counters.prompt_tokens_computed) == (rig.tokens(2), 132)


@pytest.mark.parametrize("leave", ["cancel", "pause"])
def test_a_job_that_leaves_keeps_its_pages_until_its_last_step_ends(leave):
    rig, job = Rig(pages=5, stages=2), make_job(1, prompt(130))
    rig.submit(job)
    fill(rig)
    getattr(rig.engine, leave)(rig.client, 1)
    rig.engine.resume(rig.client, 1)
    turn(rig, 1)
    assert rig.engine.manager.pages_in_use == 5
    rig.run()
    assert rig.tokens(1) == (right_reply(job) if leave == "pause" else [])
    rig.assert_empty()


def test_a_job_that_is_resumed_at_once_takes_nothing_from_the_step_that_it_left():
    rig, job = Rig(stages=2), make_job(1, prompt(20))
    rig.submit(job)
    turn(rig, 3)
    rig.engine.pause(rig.client, 1)
    rig.engine.resume(rig.client, 1)
    rig.run()
    assert rig.tokens(1) == right_reply(job)
    rig.assert_empty()


def test_the_loop_wakes_for_a_step_that_ends_on_another_thread_and_dies_of_one_that_fails():
    rig, submitted, delivered, errors = Rig(stages=2), threading.Semaphore(0), threading.Event(), []
    sample = rig.runner.sample

    def sample_and_tell(constraints):
        future = sample(constraints)
        submitted.release()
        return future

    def loop():
        try:
            rig.engine.run()
        except OSError as error:
            errors.append(error)

    rig.runner.sample, rig.client.deliver = sample_and_tell, lambda updates: delivered.set()
    rig.engine.post(partial(rig.submit, make_job(1, prompt(5))))
    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    assert submitted.acquire(timeout=60)
    before = rig.engine.progress()
    rig.runner.complete()
    assert delivered.wait(60) and submitted.acquire(timeout=60)
    assert rig.engine.progress() > before
    rig.runner.flights[0].future.set_exception(OSError("a rank died"))
    thread.join(60)
    assert [str(error) for error in errors] == ["a rank died"]


def test_progress_stands_still_with_a_stuck_step_whatever_is_posted():
    rig, seen = Rig(stages=2), []

    def look(job_id):
        seen.append(rig.engine.progress())
        rig.submit(make_job(job_id, []))

    rig.submit(make_job(1, prompt(5)))
    rig.steps(1)
    for job_id in (2, 3):
        rig.engine.post(partial(look, job_id))
        assert not rig.engine.step()
    rig.runner.progress = lambda: 5
    look(4)
    assert seen == [seen[0], seen[0], seen[0] + 5]


@pytest.mark.parametrize("stages", [1, 3])
def test_suspects_run_one_at_a_time_between_the_streams_steps(stages):
    rig = Rig(DECODE.with_step_tokens(100), stages=stages, late=True)
    jobs = [make_job(n, prompt(5, n), max_tokens=60) for n in range(3)]
    rig.submit(*jobs)
    turn(rig, 6)
    jobs += [make_job(3, prompt(250, 3), quarantined=True), make_job(4, prompt(70, 4), quarantined=True)]
    rig.submit(*jobs[3:], make_job(5, prompt(9, 5)))
    turn(rig, len(rig.runner.flights) - 1)
    assert [turn(rig, 1) for _ in range(7)] == [
        [runs] for runs in ([100], [1] * 3, [100], [1] * 3, [50], [1] * 4, [70])
    ]
    rig.run()
    assert [rig.tokens(job.id) for job in jobs] == [right_reply(job) for job in jobs]
