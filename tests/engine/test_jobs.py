import math
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

from splitfire.engine.jobs import Finish, Handover
from splitfire.engine.policy import PREFILL
from splitfire.engine.sampler import SamplingParams
from splitfire.engine.sequence import OutputSink
from splitfire.errors import Code
from support.engine_rig import Rig, flattened, make_job, prompt, right_reply
from support.fake_runner import POISON, VOCAB_SIZE

GOOD = make_job(1, prompt(40))
BAD_FIELDS = [
    ({"token_ids": [], "prompt_tokens": 0}, "prompt_tokens"),
    ({"prompt_tokens": 41}, "prompt_tokens"),
    ({"token_ids": [VOCAB_SIZE] * 40}, "token_ids"),
    ({"token_ids": [-1] * 40}, "token_ids"),
    ({"token_ids": prompt(300)}, "context of 300"),
    ({"stored_tokens": 41}, "stored_tokens"),
    ({"stored_tokens": -1}, "stored_tokens"),
    ({"snapshot_positions": (32,) * 17}, "snapshot_positions"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"prompt_tokens": 32}, "max_tokens"),
    ({"max_tokens": 89}, "needs 129 tokens of KV cache, and the worker has 128"),
    ({"token_ids": prompt(128), "max_tokens": None}, "needs 129 tokens"),
]
BAD_SAMPLING = {
    "temperature": [-1, math.nan, math.inf],
    "top_p": [0, 1.1, math.nan],
    "top_k": [-2],
    "min_p": [-0.1, 1.1, math.nan],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1, math.nan],
    "repetition_penalty": [0, math.inf, math.nan],
    "logit_bias": [{-1: 0}, {VOCAB_SIZE: 0}, {1: 101}, {1: math.nan}],
    "seed": [1 << 64],
    "logprobs": [-1, 21],
}
BAD_FIELDS += [
    ({"sampling": SamplingParams(**{name: value})}, name) for name, values in BAD_SAMPLING.items() for value in values
]


@pytest.mark.parametrize(("fields", "cause"), BAD_FIELDS)
def test_a_bad_job_is_refused_by_name_and_the_batch_never_notices(fields, cause):
    rig = Rig(pages=4, max_model_len=300)
    rig.run(replace(GOOD, id=2, **fields), GOOD)
    [failure] = rig.updates[2]
    assert cause in str(failure.error) and failure.error.code == Code.INVALID_ARGUMENT
    assert rig.tokens(1) == right_reply(GOOD)
    rig.assert_empty()


def test_logits_that_are_not_finite_fail_only_their_job():
    rig = Rig()
    rig.run(make_job(2, [*prompt(40), POISON]), GOOD)
    assert [update.error.code for update in rig.updates[2]] == [Code.INTERNAL]
    assert rig.tokens(1) == right_reply(GOOD)
    rig.assert_empty()


def test_an_id_in_use_fails_but_only_on_its_own_stream():
    rig, others = Rig(), []
    rig.engine.submit(OutputSink(lambda outputs: others.extend(flattened(outputs))), GOOD)
    rig.run(GOOD, GOOD)
    assert ["already in use" in str(update.error) for update in rig.updates[1]] == [True]
    assert [update.token_id for update in others] == right_reply(GOOD)
    rig.assert_empty()


@pytest.mark.parametrize(("pages", "max_tokens", "count"), [(3, None, 56), (3, 56, 56), (9, None, 60), (9, 500, 60)])
def test_a_reply_can_fill_the_context_or_the_pool(pages, max_tokens, count):
    rig = Rig(pages=pages, max_model_len=100)
    rig.run(replace(GOOD, max_tokens=max_tokens))
    assert rig.tokens(1) == right_reply(GOOD, count)
    assert rig.updates[1][-1].finish == Finish.LENGTH


def test_prefill_needs_room_only_for_the_prompt():
    rig = Rig(PREFILL, pages=2, store={})
    rig.run(make_job(1, prompt(64), max_tokens=1000))
    assert rig.updates[1][-1] == Handover(1, 64)


def test_a_stop_token_is_the_replys_last():
    rig, reply = Rig(), right_reply(GOOD)
    rig.run(replace(GOOD, stop_token_ids=frozenset({reply[3]})))
    assert (rig.tokens(1), rig.updates[1][-1].finish) == (reply[:4], Finish.STOP)


def test_the_loop_rests_only_when_it_has_nothing_to_run():
    rig = Rig()
    note_rest = rig.runner.rest

    def rest_then_wake():
        note_rest()
        rig.engine.post(rig.engine.stop if rig.runner.plans else partial(rig.submit, GOOD))

    rig.runner.rest = rest_then_wake
    rig.engine.run()
    assert rig.runner.rests == [0, 8]


def test_a_loop_with_nothing_to_do_reports_no_progress():
    rig = Rig()
    thread = threading.Thread(target=rig.engine.run, daemon=True)
    thread.start()
    deadline = time.monotonic() + 60
    while rig.engine.progress() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    rig.engine.post(rig.engine.stop)
    thread.join()
