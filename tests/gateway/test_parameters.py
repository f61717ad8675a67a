"""What the gateway makes of the sampling parameters that workers get in another form."""

import math

import grpc
import pytest

from splitfire.services.gateway.sampling import MAX_BAD_WORDS
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP, ReasoningBudget
from splitfire.v1.worker_pb2 import JobError
from support.fake_worker import CONTEXT, END_TOKEN, VOCAB_SIZE
from support.scripted import HI, scripted_rig
from support.stack import wait_for


def complete(stub, prompt="a", **sampling):
    return stub.Complete(api.GenerateRequest(prompt=prompt, sampling=sampling)).completions[0]


def test_bad_words_and_text_biases_become_tokens(stub, worker, encode):
    [the], [spaced], [hello] = map(encode, ("the", " the", "Hello"))
    biases = {"logit_bias": {hello: 60, the: 5}, "text_logit_bias": {"Hello": 60, "a cat": -1}}
    complete(stub, max_tokens=1, bad_words=[" the", "flamingos"], **biases)
    sampling = worker.submitted[0].sampling
    assert sampling.logit_bias == {the: -math.inf, spaced: -math.inf, hello: 100} | dict.fromkeys(encode("a cat"), -1)
    assert sorted(
        (list(each.token_ids), each.bias, each.completion_only) for each in sampling.token_rules.sequence_biases
    ) == sorted((encode(word), -math.inf, True) for word in ("flamingos", " flamingos"))
    assert not (sampling.bad_words or sampling.text_logit_bias)


def test_nearly_every_token_may_be_allowed_in_a_small_job(stub, worker):
    complete(stub, max_tokens=1, allowed_token_ids=range(3, VOCAB_SIZE))
    [job] = worker.submitted
    assert int.from_bytes(job.sampling.token_rules.allowed_token_mask, "little") == (1 << VOCAB_SIZE) - 8
    assert job.ByteSize() < VOCAB_SIZE / 7


@pytest.mark.parametrize(("least", "text"), [(0, " one"), (2, " one"), (3, " one two three four"), (6, None)])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(stub, worker, encode, least, text):
    worker.script = [*encode(whole := " one two three four two three"), END_TOKEN]
    completion = complete(stub, min_tokens=least, stop=[" two three"])
    assert (completion.text, completion.finish_reason) == (text or whole, FINISH_REASON_STOP)
    assert worker.submitted[0].sampling.token_rules.min_tokens == least


def test_min_tokens_raises_the_default_limit_and_holds_under_a_constraint(rig):
    rig.say(" word" * 40)
    assert rig.post("/v1/completions", {"prompt": "a", "min_tokens": 30})[1]["usage"]["completion_tokens"] == 30
    rig.generate(prompt="a", constraint={"regex": "( word)+"}, sampling={"min_tokens": 3, "ignore_eos": True})
    assert END_TOKEN in rig.worker.submitted[-1].sampling.stop_token_ids


def test_a_thinking_budget_applies_only_where_the_model_may_think(rig):
    rig.say("a")
    opening, closing = rig.tokenizer.encode("<think></think>")
    for fields in ({}, {"add_special_tokens": False, "chat_template_kwargs": '{"enable_thinking": false}'}):
        rig.generate(messages=HI, sampling={"thinking_token_budget": 7}, **fields)
    thinking, not_thinking = (job.sampling for job in rig.worker.submitted[-2:])
    assert thinking.token_rules.reasoning_budget == ReasoningBudget(max_tokens=7, closing_token_id=closing)
    assert not not_thinking.HasField("token_rules") and rig.worker.submitted[-2].token_ids[-1] == opening


def test_a_thinking_budget_finds_out_from_each_plain_prompt_whether_reasoning_is_open(rig):
    rig.say("a")
    opening, closing = rig.tokenizer.encode("<think></think>")
    texts = ("a", "<think>Hm", "<think>Hm.</think>Well", "<think></think>a<think>")
    rig.generate(prompts=[{"text": text} for text in texts], sampling={"thinking_token_budget": 7})
    opened = ReasoningBudget(max_tokens=7, closing_token_id=closing)
    closed = ReasoningBudget(max_tokens=7, opening_token_id=opening, closing_token_id=closing)
    budgets = [job.sampling.token_rules.reasoning_budget for job in rig.worker.submitted[-4:]]
    assert budgets == [closed, opened, closed, opened]


@pytest.mark.full
def test_the_checkpoints_stop_strings_and_bad_words_can_be_turned_off(model_folder, tmp_path):
    with scripted_rig(model_folder, tmp_path, {"stop_strings": [" two"], "bad_words_ids": [[703]]}) as rig:
        rig.say(" one two")
        for off, text, bans in ((False, " one", [703]), (True, " one two", [])):
            pieces = rig.generate(prompt="a", no_default_stop=off, no_default_bad_words=off)
            assert "".join(piece.text for piece in pieces) == text
            assert list(rig.worker.submitted[-1].sampling.logit_bias) == bans


@pytest.mark.parametrize(
    ("sampling", "said"),
    [
        ({"min_tokens": -1}, "min_tokens must be from 0"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens is 5, but max_tokens is only 4"),
        ({"min_tokens": CONTEXT}, "min_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs must be from 0 to 20"),
        ({"allowed_token_ids": [1, VOCAB_SIZE]}, f"allowed_token_ids has token id {VOCAB_SIZE}"),
        ({"bad_words": [""]}, "each string in bad_words"),
        ({"bad_words": ["a"] * (MAX_BAD_WORDS + 1)}, "bad_words has 1025 entries"),
        ({"bad_words": ["a" * 200] * 100}, "bad_words has 20000 characters"),
        ({"text_logit_bias": {"a": math.inf}}, "logit_bias must be from -100 to 100"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"n": 128, "logprobs": 20, "max_tokens": 8000}, "limit for an unstreamed response"),
    ],
)
def test_bad_parameters(stub, worker, sampling, said):
    with pytest.raises(grpc.RpcError) as failure:
        complete(stub, **sampling)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT and said in failure.value.details()
    assert not worker.submitted


def test_a_unary_call_that_fails_late_can_still_be_retried(stub, worker):
    worker.script = [5, 6, JobError(code=8, message="no room")]
    with pytest.raises(grpc.RpcError) as failure:
        complete(stub)
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and not failure.value.initial_metadata()


def test_cancelling_a_unary_call_stops_its_job(stub, worker):
    call = stub.Complete.future(api.GenerateRequest(prompt="a"))
    wait_for(lambda: worker.running)
    call.cancel()
    wait_for(lambda: not worker.running)
    assert [each for message in worker.messages for each in message.cancel] == [worker.submitted[0].id]
