import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitfire.v1.worker_pb2 import JobError
from support.fake_worker import CONTEXT, END_TOKEN, VOCAB_SIZE
from support.stack import MODEL, fetch, wait_for

HI = [{"role": "user", "content": "Hi"}]
MIXED = 'Xin chào Việt Nam, 漢字 🦩 100%s "done"\n'


def test_streamed_pieces_are_whole_characters_and_add_up(client, worker, encode):
    worker.script = [*encode(MIXED), VOCAB_SIZE - 1, END_TOKEN]
    whole = client.completions.create(model=MODEL, prompt="a b", max_tokens=99)
    *chunks, last = client.completions.create(
        model=MODEL, prompt="a b", max_tokens=99, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text == MIXED
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(worker.script) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2, len(worker.script))
    assert whole.usage.prompt_tokens_details.cached_tokens == 0


def test_a_streamed_chat_accumulates_to_the_unstreamed_one(client, worker, encode):
    worker.script = [*encode(MIXED), END_TOKEN]
    asked = {"model": MODEL, "messages": HI, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert len(whole.choices) == 2
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (one.message.role, one.message.content) == (other.message.role, other.message.content)
        assert (one.message.role, one.message.content, one.finish_reason) == ("assistant", MIXED, "stop")
        assert b"".join(bytes(entry.bytes) for entry in one.logprobs.content[:-1]).decode() == MIXED
        assert [top.logprob for top in one.logprobs.content[0].top_logprobs] == [-0.5, -1.5]
        assert other.logprobs.to_dict()["content"] == one.logprobs.to_dict()["content"]


def test_completion_logprobs(client, worker, encode):
    worker.script = encode("one two🦩")
    asked = {"model": MODEL, "prompt": "a", "max_tokens": len(worker.script)}
    logprobs = client.completions.create(**asked, logprobs=3).choices[0].logprobs
    assert logprobs.tokens[:2] == ["one", " two"]
    assert logprobs.tokens[2].startswith("bytes:\\xf0")
    assert logprobs.text_offset[:3] == [0, 3, 7]
    assert logprobs.token_logprobs == [-0.5] * len(worker.script)
    assert all(list(top.values()) == [-0.5, -1.5, -2.5] for top in logprobs.top_logprobs)
    assert client.completions.create(**asked, logprobs=0).choices[0].logprobs.top_logprobs[0] == {"one": -0.5}


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("wo thr", "one t", "stop"),
        (["two!", "four"], "one two three ", "stop"),
        ("four!", "one two three four", "length"),
    ],
)
def test_stop_strings_that_span_tokens(client, worker, encode, stop, text, reason):
    worker.script = encode("one two three four")
    max_tokens = 4 if reason == "length" else 99  # then only a cancellation ends the job
    chunks = list(client.completions.create(model=MODEL, prompt="a", stop=stop, max_tokens=max_tokens, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert chunks[-1].choices[0].finish_reason == reason


def test_end_tokens(client, worker, encode):
    worker.script = [*encode("one"), END_TOKEN, *encode(" two three")]

    def text(**extra):
        return client.completions.create(model=MODEL, prompt="a", max_tokens=4, extra_body=extra).choices[0].text

    assert text() == "one"
    assert text(ignore_eos=True, min_tokens=4) == "one two three"
    assert text(ignore_eos=True, skip_special_tokens=False) == "one<|im_end|> two three"
    assert text(ignore_eos=True, stop_token_ids=encode(" three")) == "one two"


def test_several_prompts_times_n(client, worker, encode):
    response = client.completions.create(model=MODEL, prompt=["a", "b c"], n=2, seed=7, max_tokens=3)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (3, 12)
    (message,) = worker.messages
    assert [job.token_ids for job in message.submit] == [encode("a")] * 2 + [encode("b c")] * 2
    seeds = [job.sampling.seed for job in message.submit]
    assert seeds[0] == seeds[2] == 7
    assert seeds[1] == seeds[3] not in (7, 8)


def test_prompts_as_token_ids(client, worker):
    client.completions.create(model=MODEL, prompt=[5, 6])
    client.completions.create(model=MODEL, prompt=[[7], [8, 9]])
    assert [job.token_ids for job in worker.submitted] == [[5, 6], [7], [8, 9]]
    assert len({job.sampling.seed for job in worker.submitted}) == 3


def test_lengths(client, worker):
    worker.script = [END_TOKEN]
    used = client.chat.completions.create(model=MODEL, messages=HI, stop=None, temperature=None).usage.prompt_tokens
    client.chat.completions.create(model=MODEL, messages=HI, max_completion_tokens=5, max_tokens=9)
    client.completions.create(model=MODEL, prompt="a")
    client.completions.create(model=MODEL, prompt=[5] * (CONTEXT - 3))
    assert [job.sampling.max_tokens for job in worker.submitted] == [CONTEXT - used, 5, 16, 3]


def test_sampling_reaches_the_worker(client, worker):
    usual = {"temperature": 0.5, "top_p": 0.25, "presence_penalty": -1, "frequency_penalty": 2, "seed": -3}
    extra = {"top_k": 7, "min_p": 0.125, "repetition_penalty": 1.5}
    client.completions.create(model=MODEL, prompt="a", logit_bias={"9": -100}, **usual, extra_body=extra)
    client.completions.create(model=MODEL, prompt="a", temperature=1e-9, extra_body={"top_k": -1})
    client.completions.create(model=MODEL, prompt="a", top_p=1e-300)
    given, cold, narrow = (job.sampling for job in worker.submitted)
    assert {name: getattr(given, name) for name in usual | extra} == usual | extra
    assert given.logit_bias == {9: -100}
    assert (cold.temperature, cold.top_k, narrow.temperature, narrow.top_p) == (0, 0, 0, 1)


def test_what_clients_send_is_accepted(client, worker):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    client.chat.completions.create(model=MODEL, messages=HI + history, max_tokens=1)
    client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, *history],
        max_tokens=1,
        tools=[{"type": "function", "function": {"name": "f"}}],
        tool_choice="none",
        response_format={"type": "text"},
        user="me",
        extra_body={"never_heard_of": [1], "echo": False, "best_of": 1},
    )
    plain, parts = worker.submitted
    assert plain.token_ids == parts.token_ids


def test_salts_choose_the_namespace(client, worker):
    for salt in (None, "a", "ab", "a"):
        client.completions.create(model=MODEL, prompt="a", extra_body={"cache_salt": salt})
    namespaces = [job.cache_namespace for job in worker.submitted]
    assert len(set(namespaces)) == 3
    assert namespaces[1] == namespaces[3]


def test_a_failure_after_the_200_is_an_error_event(client, gateway, worker, encode):
    worker.script = [*encode("one two"), JobError(code=13, message="it broke")]
    texts = []
    with pytest.raises(openai.APIError, match="it broke"):
        for chunk in client.completions.create(model=MODEL, prompt="a", stream=True):
            texts.append(chunk.choices[0].text)
    assert texts == ["one", " two"]
    assert b"[DONE]" not in fetch(f"{gateway.url}/v1/completions", {"prompt": "a", "stream": True})[1]
    with pytest.raises(openai.InternalServerError, match="it broke"):
        client.completions.create(model=MODEL, prompt="a", n=3)


@pytest.mark.parametrize(("offered", "kept"), [("trace-17", True), ("two words", False), ("x" * 200, False)])
def test_request_ids(client, gateway, worker, offered, kept):
    response = client.completions.create(model=MODEL, prompt="a secret", extra_headers={"X-Request-Id": offered})
    assert (response._request_id == offered) == kept
    assert worker.submitted[0].request_id == response._request_id
    wait_for(lambda: f'"request_id": "{response._request_id}"' in gateway.log())
    assert "secret" not in gateway.log()


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, CONTEXT)
    assert client.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_tokenize_and_detokenize(client, gateway, worker, encode):
    def post(route, **body):
        return json.loads(fetch(gateway.url + route, body)[1])

    tokens = encode(MIXED)
    counted = {"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens, "token_strs": None}
    assert post("/tokenize", prompt=MIXED) == counted
    assert post("/detokenize", tokens=tokens, model=MODEL) == {"prompt": MIXED}
    assert post("/detokenize", tokens=tokens) == {"prompt": MIXED, "content": MIXED}
    assert post("/tokenize", prompt=" a" * 2 * CONTEXT)["count"] == 2 * CONTEXT
    client.chat.completions.create(model=MODEL, messages=HI, max_tokens=1)
    assert post("/tokenize", messages=HI)["tokens"] == worker.submitted[0].token_ids


def test_status_and_metrics(gateway, worker):
    status = json.loads(fetch(f"{gateway.url}/status")[1])
    ours, theirs = status["services"]
    assert f"127.0.0.1:{status['grpc_port']}" == ours["address"] == gateway.grpc_address
    assert (ours["role"], ours["pid"], ours["state"]) == ("gateway", gateway.process.pid, "ready")
    assert (theirs["weight_bytes"], theirs["blocks_in_use"], theirs["kv_tokens_received"]) == (2**40, 0, 0)
    families = text_string_to_metric_families(fetch(f"{gateway.url}/metrics")[1].decode())
    values = {(each.name, each.labels.get("role")): each.value for family in families for each in family.samples}
    assert values["splitfire_weight_bytes", "decode"] == 2**40
    assert values["splitfire_tokens_generated_total", "decode"] == 0
    assert values["splitfire_ready", "gateway"] == 1
