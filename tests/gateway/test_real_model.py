"""Both doors in front of the real stack."""

import math

import grpc
import openai
import pytest

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(stack):
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_ends_by_itself_and_is_the_same_through_every_door(client, stack):
    asked = {"model": stack.model, "messages": QUESTION, "temperature": 0, "extra_body": {"cache_salt": "doors"}}
    first = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    with grpc.insecure_channel(stack.grpc_address) as channel:
        call = GatewayServiceStub(channel).Generate(GenerateRequest(messages=QUESTION, sampling={"temperature": 0}))
        over_grpc = "".join(response.text for response in call)
    text = first.choices[0].message.content
    assert "Paris" in text and first.choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == over_grpc == text
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert last.usage.prompt_tokens_details.cached_tokens >= 32


def test_a_seed_repeats_its_replies_and_they_differ_from_each_other(client, stack):
    def texts(n):
        response = client.completions.create(model=stack.model, prompt="Once", max_tokens=10, seed=-5, n=n)
        return [choice.text for choice in response.choices]

    three = texts(3)
    assert len(set(three)) == 3
    assert texts(3) == three and texts(1) == three[:1]


@pytest.mark.parametrize("narrow", [{"temperature": 1e-9}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(client, stack, narrow):
    def text(sampling):
        return (
            client.completions.create(model=stack.model, prompt="Once", max_tokens=6, extra_body=sampling)
            .choices[0]
            .text
        )

    assert text(narrow) == text({"temperature": 0})


@pytest.mark.parametrize("temperature", [1e-5, 2])
@pytest.mark.parametrize("repetition_penalty", [0.01, 100])
def test_the_edges_of_the_ranges_are_safe_in_the_worker(client, stack, temperature, repetition_penalty):
    edges = {
        "temperature": temperature,
        "repetition_penalty": repetition_penalty,
        "logit_bias": {"9": 100, "49151": -100},
    }
    edges |= {"seed": 2**63 - 1, "top_k": 2**31 - 1, "min_p": 5e-324, "frequency_penalty": -2, "ignore_eos": True}
    response = client.completions.create(model=stack.model, prompt="Once", max_tokens=4, logprobs=20, extra_body=edges)
    logprobs = response.choices[0].logprobs.token_logprobs
    assert len(logprobs) == 4 and all(math.isfinite(value) and -9999 < value <= 0 for value in logprobs)
