"""A lease ends with its read, so by the time that a job is preempted, the store may have evicted its prompt."""

from dataclasses import replace

import pytest

from splitfire.engine.policy import PREFILL
from support.engine_rig import Rig, make_job, prompt, right_reply


@pytest.mark.parametrize("evicted", [False, True])
def test_a_job_that_is_preempted_after_its_lease_has_ended_goes_on(evicted):
    store, older, job = {}, make_job(1, prompt(20, 1), 230), make_job(2, prompt(70, 2), 150)
    prefill, decode = Rig(PREFILL, store=store), Rig(pages=8, store=store)
    prefill.run(job)
    decode.submit(older, replace(job, token_ids=job.token_ids + prefill.tokens(2), stored_tokens=70))
    while not decode.counters.preemptions:
        assert decode.engine.step()
        while decode.transfers.copies:
            decode.transfers.complete()
    assert (decode.transfers.tokens_received, decode.counters.prompt_tokens_computed) == (70, 20)
    if evicted:
        store.clear()
    decode.run()
    assert prefill.tokens(2) + decode.tokens(2) == right_reply(job)
    assert decode.tokens(1) == right_reply(older)
    assert (decode.transfers.tokens_received == 70) == evicted
    assert decode.counters.prompt_tokens_computed == 20 + 70 * evicted
    decode.assert_empty()
