"""vLLM's further sampling parameters, from the gateway to the kernels, against transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.stack import hooked, serve, stressed, wait_for
from support.tiny_model import tiny_model

PROMPT, END = [500, 600, 700, 800, 900], 2
THINK, END_THINK = 3, 4


@contextmanager
def thinking_model():
    """The tiny model, with two of its special tokens renamed to the markers of reasoning."""
    with tiny_model(heads=2) as folder:
        for path in folder.glob("tokenizer*.json"):
            text = path.read_bytes().replace(b'"<repo_name>"', b'"<think>"').replace(b'"<reponame>"', b'"</think>"')
            path.write_bytes(text)
        yield folder


def complete(stack, prompt=PROMPT, **sampling):
    with grpc.insecure_channel(stack.grpc_address) as channel:
        request = GenerateRequest(token_ids=prompt, sampling={"top_p": 0, "max_tokens": 24} | sampling)
        return GatewayServiceStub(channel).Complete(request, timeout=120).completions[0]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ((), {}),
        pytest.param(("--tensor-parallel-size", "2"), stressed(), marks=pytest.mark.full),
        pytest.param(("--speculate=ngram",), hooked("untimed"), marks=pytest.mark.full),
    ],
)
def test_a_stack_generates_and_scores_what_transformers_does(flags, env):
    with thinking_model() as folder, serve(*flags, "--reasoning-parser=qwen3", model=folder, env=env) as stack:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(folder)

        def theirs(prompt=PROMPT, max_new_tokens=24, **settings):
            output = model.generate(
                torch.tensor([prompt]), max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=END, **settings
            )
            return output[0, len(prompt) :].tolist()

        allowed = [END, 1000, 2000, 3000]
        ours = complete(stack, allowed_token_ids=allowed, min_tokens=9, logit_bias={END: 100}).token_ids
        only = {"prefix_allowed_tokens_fn": lambda *_: allowed, "sequence_bias": [[[END], 100.0]]}
        assert ours == theirs(min_new_tokens=9, **only) and len(ours) == 10

        # The biases ask for one token for ever, and the word forbids it twice in a row.
        [first], [second] = (tokenizer.encode(text, add_special_tokens=False) for text in ("7", "8"))
        ours = complete(stack, text_logit_bias={"7": 100, "8": 50}, bad_words=["77"]).token_ids
        biases = [[[first], 100.0], [[second], 50.0]]
        assert ours == theirs(sequence_bias=biases, bad_words_ids=[[first, first]]) == [first, second] * 12

        thinking, biases = [*PROMPT, THINK], [[[first], 100.0]]
        ours = complete(stack, thinking, logit_bias={first: 100}, thinking_token_budget=5).token_ids
        assert ours == [first] * 5 + [END_THINK] + theirs([*thinking, *ours[:6]], 18, sequence_bias=biases)

        scored = complete(stack, prompt_logprobs=3, max_tokens=2)
        table = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1).detach()
        assert [each.chosen.token_id for each in scored.prompt_logprobs] == PROMPT[1:] and not scored.logprobs
        for row, each in zip(table, scored.prompt_logprobs, strict=True):
            expected = [row[each.chosen.token_id].item(), *row.topk(3).values.tolist()]
            assert [each.chosen.logprob, *(top.logprob for top in each.top)] == pytest.approx(expected, abs=0.05)
        assert scored.text == complete(stack, max_tokens=2).text
        assert (stack.service("decode")["draft_tokens_accepted"] > 0) == ("--speculate=ngram" in flags)


@pytest.mark.full
def test_the_bits_are_the_same_batched_sharded_speculated_and_after_a_failover():
    sampling = {"top_p": 1, "logprobs": 2, "prompt_logprobs": 3, "max_tokens": 1500, "min_tokens": 1400}
    with tiny_model(heads=2) as folder:
        digits = AutoTokenizer.from_pretrained(folder).encode("789", add_special_tokens=False)
        sampling |= {"allowed_token_ids": [END, *digits], "bad_words": ["77", "898"]}

        def answers(stack, at_once):
            with ThreadPoolExecutor(at_once) as threads:
                return list(threads.map(lambda seed: complete(stack, seed=seed, **sampling), range(4)))

        with serve("--prefill-workers=0", model=folder) as stack:
            alone = answers(stack, 1)
        assert len({each.text for each in alone}) == 4
        assert all(len(each.text) >= 1400 and "77" not in each.text and "898" not in each.text for each in alone)

        with serve("--tensor-parallel-size=2", model=folder, env=stressed()) as stack:
            assert answers(stack, 4) == alone

        with (
            serve("--decode-workers=2", "--speculate=ngram", model=folder, env=hooked("untimed")) as stack,
            ThreadPoolExecutor(1) as thread,
        ):

            def drafting():
                return [
                    each for each in stack.status()["services"] if each["requests"] and each["draft_tokens_accepted"]
                ]

            moved = thread.submit(answers, stack, 4)
            os.kill(wait_for(drafting)[0]["pid"], signal.SIGKILL)
            assert moved.result() == alone and stack.service("gateway")["failovers"]
