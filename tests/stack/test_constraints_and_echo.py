"""A tiny random model, with a whole prefill worker and a decode worker of TP 2 and PP 2."""

import json
import os
import re
import signal
from enum import Enum

import grpc
import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from support.grammars import TOKENS, save_byte_tokenizer
from support.models import oracle_logprobs, random_tokens, save_random_model
from support.stack import fetch, serve, wait_for

CONTEXT, MIN_PREFILL = 2048, 100
PROMPT = "Say: é漢 and <|call|> more."
TOLERANCE = 0.15  # of a log-probability near -6, with KV in bf16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"vocab_size": TOKENS + 21, "max_position_embeddings": CONTEXT, "eos_token_id": 0}
    path = save_random_model("llama", tmp_path_factory.mktemp("llama"), torch.bfloat16, changes)
    save_byte_tokenizer(path)
    (path / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}")
    return path


@pytest.fixture(scope="module")
def stack(folder):
    flags = ("--decode-tp=2", "--decode-pp=2", "--max-num-seqs=4", f"--min-prefill-tokens={MIN_PREFILL}")
    with serve(*flags, "--kv-cache-memory=16MiB", "--kv-store-memory=16MiB", model=folder) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def stub(stack):
    with grpc.insecure_channel(stack.grpc_address) as channel:
        yield GatewayServiceStub(channel)


def complete(stack, **body):
    status, answer = fetch(f"{stack.url}/v1/completions", body)
    assert status == 200, answer
    return json.loads(answer)


def events(stack, route, **body):
    *lines, done = fetch(f"{stack.url}{route}", body | {"stream": True})[1].split(b"\n\n")[:-1]
    assert done == b"data: [DONE]"
    return [json.loads(line.removeprefix(b"data: ")) for line in lines]


def expected_scores(folder, token_ids):
    return oracle_logprobs(folder, token_ids)[np.arange(len(token_ids) - 1), token_ids[1:]]


def is_object(text):
    return isinstance(json.loads(text), dict)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        ({"guided_regex": r"\d{3}/[é-ï]{2}"}, re.compile(r"[0-9]{3}/[é-ï]{2}").fullmatch),
        ({"structured_outputs": {"choice": ["<|end|>", 'a "b"\n']}}, {"<|end|>", 'a "b"\n'}.__contains__),
        ({"guided_json": '{"enum": [[1], null]}', "ignore_eos": True}, lambda text: json.loads(text) in ([1], None)),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"93": 50, "95": 50}}, is_object),  # the braces
    ],
)
def test_each_kind_holds(stack, fields, holds, temperature):
    for choice in complete(stack, prompt="a", max_tokens=99, n=3, temperature=temperature, seed=1, **fields)["choices"]:
        assert choice["finish_reason"] == "stop" and holds(choice["text"])


def test_the_openai_client_parses_a_completion_that_was_handed_over(stack):
    class Pet(pydantic.BaseModel):
        kind: Enum("Kind", {"cat": "cat", "dog": "dog"})
        name: str = pydantic.Field(max_length=5)
        age: int = pydantic.Field(ge=0, le=30)

    before = stack.service("decode")["kv_tokens_received"]
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
        messages = [{"role": "user", "content": "xy" * MIN_PREFILL}]
        completion = client.chat.completions.parse(model=stack.model, messages=messages, response_format=Pet, seed=1)
    assert isinstance(completion.choices[0].message.parsed, Pet)
    assert stack.service("decode")["kv_tokens_received"] > before


def test_a_constraint_leaves_the_log_probabilities_raw(folder, stub):
    request = GenerateRequest(token_ids=[9, 8], constraint={"regex": "[a-c]{6}"}, sampling={"logprobs": 0})
    chosen = [each.chosen for piece in stub.Generate(request) for each in piece.logprobs]
    expected = expected_scores(folder, [9, 8, *(token.token_id for token in chosen)])[1:]
    np.testing.assert_allclose([token.logprob for token in chosen], expected, atol=TOLERANCE)


def test_lm_evals_request_is_scored_on_either_worker_cached_or_not(folder, stack):
    prompts = [random_tokens(MIN_PREFILL + 50), random_tokens(70, seed=1), [5]]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    before = [stack.service(role)["prompt_tokens_computed"] for role in ("prefill", "decode")]
    choices = complete(stack, model=stack.model, **body)["choices"]
    after = [stack.service(role)["prompt_tokens_computed"] for role in ("prefill", "decode")]
    assert np.subtract(after, before).tolist() == [150, 71]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert scores[0] is tops[0] is None and len(scores) == len(prompt) + 1
        np.testing.assert_allclose(scores[1:-1], expected_scores(folder, prompt), atol=TOLERANCE)
        likeliest = oracle_logprobs(folder, prompt).max(-1)
        np.testing.assert_allclose([max(top.values()) for top in tops[1:]], likeliest, atol=TOLERANCE)
        # Now cached, alone, so in other chunks, and behind a filter.
        again = complete(stack, **body | {"prompt": prompt, "max_tokens": 0, "temperature": 1, "top_k": 2})
        assert again["choices"][0]["logprobs"]["token_logprobs"] == scores[:-1]
        assert (again["choices"][0]["finish_reason"], again["usage"]["completion_tokens"]) == ("length", 0)


def test_echoed_text_and_offsets_are_the_same_streamed(stack):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "guided_choice": ["ab"], "seed": 3, "stop": "more"}
    (whole,), pieces = complete(stack, **body)["choices"], events(stack, "/v1/completions", **body)
    assert whole["text"] == PROMPT + "ab" == "".join(piece["choices"][0]["text"] for piece in pieces)
    for name, column in whole["logprobs"].items():
        assert column == [item for piece in pieces for item in piece["choices"][0]["logprobs"][name]]
    for token, offset in list(zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True))[:-1]:
        assert token.startswith("bytes:") or whole["text"].startswith(token, offset)
    plain = complete(stack, prompt=[PROMPT, "b"], echo=True, max_tokens=0, n=2)["choices"]
    assert [(each["text"], each["logprobs"]) for each in plain] == [(PROMPT, None)] * 2 + [("b", None)] * 2


def test_scores_that_would_not_fit_a_response_are_refused(stack):
    body = {"prompt": [7] * 2000, "n": 100, "echo": True, "logprobs": 20, "max_tokens": 0}
    status, answer = fetch(f"{stack.url}/v1/completions", body)
    assert (status, json.loads(answer)["error"]["param"]) == (400, "echo")


def test_guidellms_request_has_the_usage_on_every_event(stack):
    messages = [{"role": "user", "content": [{"type": "text", "text": "xyz"}]}]
    body = {"messages": messages, "max_completion_tokens": 3, "stop": None, "ignore_eos": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    usages = [event["usage"] for event in events(stack, "/v1/chat/completions", **body, stream_options=options)]
    assert [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages] == [
        (4, tokens) for tokens in (0, 1, 2, 3, 3)
    ]


def test_a_batch_over_grpc(stack, stub):
    prompts, sampling = [{"text": "xyz"}, {"token_ids": [7, 8]}], {"max_tokens": 2, "logprobs": 1, "ignore_eos": True}
    pieces = list(stub.Generate(GenerateRequest(prompts=prompts, sampling=sampling, echo=True, continuous_usage=True)))
    over_http = complete(stack, prompt=["xyz", [7, 8]], max_tokens=0, logprobs=1, echo=True)["choices"]
    for index, choice in enumerate(over_http):
        own = [piece for piece in pieces if piece.index == index]
        scores = [each.chosen.logprob for piece in own for each in piece.prompt_logprobs]
        assert (own[0].text, scores) == (choice["text"], choice["logprobs"]["token_logprobs"][1:])
    assert [piece.usage.completion_tokens for piece in pieces] == np.cumsum([len(p.token_ids) for p in pieces]).tolist()


def interrupted(stack, stub, request, role):
    """The stream, whose worker is killed after a few messages."""
    wait_for(lambda: stack.service(role)["state"] == "ready", 240)
    pid, failovers = stack.service(role)["pid"], stack.service("gateway")["failovers"]
    stream = stub.Generate(request, timeout=240)
    pieces = [next(stream) for _ in range(4)]
    os.kill(pid, signal.SIGKILL)
    pieces += stream
    assert stack.service("gateway")["failovers"] == failovers + 1
    return pieces


@pytest.mark.full
def test_a_grammar_goes_on_after_its_worker_is_killed(stack, stub):
    schema = {"type": "array", "items": {"enum": [1, "b", None]}, "minItems": 100, "maxItems": 100}
    request = GenerateRequest(prompt="a", constraint={"json_schema": json.dumps(schema)}, sampling={"seed": 5})
    calm, pieces = list(stub.Generate(request)), interrupted(stack, stub, request, "decode")
    assert [piece.token_ids for piece in pieces] == [piece.token_ids for piece in calm]
    assert pieces[-1].finish_reason == FINISH_REASON_STOP
    jsonschema.validate(json.loads("".join(piece.text for piece in pieces)), schema)


@pytest.mark.full
def test_a_whole_context_is_scored_once_though_its_worker_is_killed(folder, stack, stub):
    prompt = random_tokens(CONTEXT, seed=2)
    request = GenerateRequest(token_ids=prompt, echo=True, sampling={"max_tokens": 0, "logprobs": 20})
    pieces = interrupted(stack, stub, request, "prefill")
    chosen = [each.chosen for piece in pieces for each in piece.prompt_logprobs]
    assert [token.token_id for token in chosen] == prompt[1:] and pieces[-1].finish_reason == FINISH_REASON_LENGTH
    np.testing.assert_allclose([token.logprob for token in chosen], expected_scores(folder, prompt), atol=TOLERANCE)
