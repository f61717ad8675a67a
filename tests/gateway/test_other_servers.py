"""The fields and routes that clients of vLLM, SGLang, llama.cpp, OpenAI and Anthropic use."""

import json
import math
import re
from importlib.metadata import version
from pathlib import Path

import anthropic
import jsonschema
import pytest
import tokenizers
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from splitfire.services.gateway.api.anthropic import routes as anthropic_routes
from splitfire.services.gateway.api.anthropic.models import MessagesRequest
from splitfire.services.gateway.api.openai.models import ChatRequest, CompletionRequest
from splitfire.services.gateway.api.openai.routes import parse_chat
from splitfire.services.gateway.api.responses import routes as responses_routes
from splitfire.services.gateway.api.responses.models import ResponsesRequest
from splitfire.services.gateway.api.unsupported import REFUSED
from support.fake_worker import CONTEXT, END_TOKEN
from support.http_api import NO_HEADERS, routes
from support.scripted import HI
from support.stack import MODEL, connect, fetch

DOCUMENTED = set(re.findall(r"`(\w+)", (Path(__file__).parents[2] / "docs/api.md").read_text()))
CHAT = "/v1/chat/completions"


def post(gateway, route, **body):
    status, answer = fetch(gateway.url + route, body)
    assert status == 200, answer
    if body.get("stream"):
        return [json.loads(line[6:]) for line in answer.splitlines() if line.startswith(b"data: {")]
    return json.loads(answer)


@pytest.mark.parametrize(
    ("official", "model", "refused"),
    [
        (completion_create_params.CompletionCreateParamsStreaming, CompletionRequest, {}),
        (chat_create_params.CompletionCreateParamsStreaming, ChatRequest, {}),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest, responses_routes.REFUSED),
        (message_create_params.MessageCreateParamsStreaming, MessagesRequest, anthropic_routes.REFUSED),
    ],
)
def test_the_docs_say_what_becomes_of_every_field(official, model, refused):
    assert not {*official.__annotations__, *model.__struct_fields__, *REFUSED, *refused} - DOCUMENTED
    assert not set(model.__struct_fields__) & {*REFUSED, *refused}


def test_a_field_that_we_cannot_honour_is_refused_unless_it_asks_for_nothing(gateway):
    for name in REFUSED:
        status, answer = fetch(gateway.url + CHAT, {"messages": HI, name: 0.5})
        assert (status, json.loads(answer)["error"]["param"]) == (400, name)
    neutral = {name: (*refusal.neutral, None)[0] for name, refusal in REFUSED.items()}
    post(gateway, CHAT, messages=HI, max_tokens=1, **neutral, repeat_last_n=64, grammar="", mirostat_tau=5)
    assert fetch(gateway.url + CHAT, {"messages": HI, "repeat_last_n": 64, "repeat_penalty": 1.1})[0] == 400
    assert post(gateway, CHAT, messages=HI, max_tokens=1, verbosity="low")["ignored"][0]["param"] == "verbosity"


SCHEMA = {"type": "integer"}
GBNF = 'root ::= "a"'


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 5, "n_cmpl": 2, "repeat_penalty": 1.5}, {"max_tokens": 5, "n": 2, "repetition_penalty": 1.5}),
        ({"n_predict": -1, "seed": -1}, {}),
        ({"stop_token_ids": [7.0]}, {"stop_token_ids": [7]}),
        ({"logit_bias": [[5, 1]]}, {"logit_bias": {"5": 1}}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"thinking_budget_tokens": 9}, {"thinking_token_budget": 9}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
        ({"documents": [{"text": "a"}]}, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}),
        ({"json_schema": SCHEMA}, {"guided_json": SCHEMA}),
        ({"json_schema": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"regex": "a"}, {"guided_regex": "a"}),
        ({"grammar": GBNF}, {"structured_outputs": {"grammar": GBNF}}),
        ({"ebnf": GBNF}, {"guided_grammar": GBNF}),
    ],
)
def test_each_spelling_of_a_setting_means_the_same(theirs, ours):
    def meaning(fields):
        params, _ = parse_chat({"messages": HI} | fields, NO_HEADERS)
        grammar = params.constraint and params.constraint.build().grammar
        return params.sampling, params.prompts, grammar, params.include_stop_str_in_output

    assert meaning(theirs) == meaning(ours) and (meaning(ours) != meaning({})) == bool(ours)


def test_new_parameters_reach_the_worker(gateway, worker, encode):
    (the,) = encode(" the")
    fields = {"min_tokens": 2, "allowed_token_ids": [9], "bad_words": ["a"], "logit_bias": [[" the", 2], [7, False]]}
    post(gateway, "/v1/completions", prompt=[5, 6, 7], truncate_prompt_tokens=2, top_p=0, **fields)
    post(gateway, "/v1/completions", prompt=[5, 6, 7], truncate_prompt_tokens=2.0, truncation_side="right")
    job, other = worker.submitted
    rules, biases = job.sampling.token_rules, job.sampling.logit_bias
    assert (job.token_ids, other.token_ids, job.sampling.temperature) == ([6, 7], [5, 6], 0)
    assert (rules.min_tokens, rules.allowed_token_mask) == (2, b"\0\2")
    assert (biases[the], biases[7], biases[encode("a")[0]]) == (2, -math.inf, -math.inf)


def test_a_seed_just_beyond_64_bits_is_not_rounded_into_range(gateway):
    for seed, status in ((-(2**63) - 1, 400), (-(2**63), 200), (2**63 - 1, 200), (2**63, 400)):
        answer = fetch(gateway.url + CHAT, {"messages": HI, "max_tokens": 1, "seed": seed})
        assert answer[0] == status and (b"to 9223372036854775807" in answer[1]) == (status == 400)


def test_stop_reason_and_the_stop_string(gateway, worker, encode):
    worker.script = [*encode("one two"), END_TOKEN]

    def ending(**fields):
        whole = post(gateway, "/v1/completions", prompt="a", **fields)["choices"][0]
        last = post(gateway, "/v1/completions", prompt="a", stream=True, **fields)[-1]["choices"][0]
        assert last["stop_reason"] == whole["stop_reason"]
        return whole["text"], whole["stop_reason"]

    assert ending() == ("one two", None)
    assert ending(stop="tw", include_stop_str_in_output=True) == ("one tw", "tw")
    assert ending(stop_token_ids=encode(" two")) == ("one", encode(" two")[0])


def test_token_ids(gateway, worker, encode):
    worker.script = [*encode("one two"), END_TOKEN]
    asked = {"prompt": [[5], [6, 7]], "n": 2, "return_token_ids": True}
    choices = post(gateway, "/v1/completions", **asked)["choices"]
    assert [each["prompt_token_ids"] for each in choices] == [[5], [5], [6, 7], [6, 7]]
    assert [each["token_ids"] for each in choices] == [worker.script] * 4
    streamed = [each["choices"][0] for each in post(gateway, "/v1/completions", **asked, stream=True)]
    last = [each for each in streamed if each["index"] == 3]
    assert [each.get("prompt_token_ids") for each in last] == [[6, 7], None, None]
    assert [each["token_ids"] for each in last] == [[token_id] for token_id in worker.script]

    asked = {"messages": HI, "return_token_ids": True, "return_prompt_text": True}
    whole, (first, *later) = post(gateway, CHAT, **asked), post(gateway, CHAT, **asked, stream=True)
    assert whole["prompt_token_ids"] == first["prompt_token_ids"] == worker.submitted[-1].token_ids
    assert whole["prompt_text"] == first["prompt_text"] == post(gateway, "/apply-template", messages=HI)["prompt"]
    assert encode(whole["prompt_text"]) == whole["prompt_token_ids"] and "prompt_token_ids" not in later[0]
    assert whole["choices"][0]["token_ids"] == [each["choices"][0]["token_ids"][0] for each in later] == worker.script
    assert post(gateway, f"{CHAT}/input_tokens", messages=HI)["input_tokens"] == whole["usage"]["prompt_tokens"]

    unasked, chat = post(gateway, "/v1/completions", prompt="a")["choices"][0], post(gateway, CHAT, messages=HI)
    assert [unasked[name] for name in ("token_ids", "prompt_token_ids", "prompt_logprobs")] == [None] * 3
    assert chat["choices"][0]["token_ids"] is chat["prompt_token_ids"] is chat["prompt_logprobs"] is None

    labelled = post(gateway, "/v1/completions", prompt="a", logprobs=0, return_tokens_as_token_ids=True)
    assert labelled["choices"][0]["logprobs"]["tokens"] == [f"token_id:{each}" for each in worker.script]


def test_a_chat_can_echo_the_message_that_it_continues(gateway, worker, encode):
    worker.script = [*encode(" two"), END_TOKEN]
    asked = {"messages": [*HI, {"role": "assistant", "content": "one"}], "continue_final_message": True, "echo": True}
    assert post(gateway, CHAT, **asked)["choices"][0]["message"]["content"] == "one two"
    assert (
        "".join(each["choices"][0]["delta"]["content"] for each in post(gateway, CHAT, **asked, stream=True))
        == "one two"
    )
    assert post(gateway, CHAT, messages=HI, echo=True)["choices"][0]["message"]["content"] == " two"


def test_tokenize_spells_tokens(gateway, model_folder):
    truth = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json")).encode(text := "a b\n🦩<|im_end|>")
    assert post(gateway, "/tokenize", prompt=text, return_token_strs=True)["token_strs"] == truth.tokens
    tokens = post(gateway, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [each["id"] for each in tokens] == truth.ids
    pieces = [each["piece"].encode() if isinstance(each["piece"], str) else bytes(each["piece"]) for each in tokens]
    assert b"".join(pieces).decode() == text
    assert post(gateway, "/detokenize", tokens=truth.ids, skip_special_tokens=True)["prompt"] == "a b\n🦩"


def test_what_the_official_clients_read(rig):
    rig.say("One two.</think>Three.")
    whole = rig.openai.chat.completions.create(model="m", messages=HI)
    chunks = list(rig.openai.chat.completions.create(model="m", messages=HI, stream=True))
    assert whole.system_fingerprint and {chunk.system_fingerprint for chunk in chunks} == {whole.system_fingerprint}
    message = rig.anthropic.messages.create(model="m", messages=HI, max_tokens=99, thinking={"type": "adaptive"})
    thinking_tokens = message.usage.output_tokens_details.thinking_tokens
    assert 3 <= whole.usage.completion_tokens_details.reasoning_tokens == thinking_tokens <= 4
    assert message.id == f"msg_{message._request_id}"
    (model,) = rig.anthropic.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).max_input_tokens == CONTEXT
    with pytest.raises(anthropic.NotFoundError) as failure:
        rig.anthropic.models.retrieve("other")
    assert failure.value.request_id == failure.value.body["request_id"]
    assert failure.value.body["error"]["type"] == "not_found_error"
    quiet = rig.post(CHAT, {"messages": HI, "include_reasoning": False, "request_id": "mine"})[1]
    assert quiet["choices"][0]["message"] == {"role": "assistant", "content": "Three.", "refusal": None}
    assert quiet["id"] == "chatcmpl-mine" and rig.worker.submitted[-1].request_id == "mine"


def test_effort_reaches_the_template_from_messages():
    params, _ = anthropic_routes.parse_messages({"messages": HI, "output_config": {"effort": "low"}}, NO_HEADERS)
    assert params.prompts[0].template_variables["reasoning_effort"] == "low"


def test_a_system_message_can_change_the_effort_and_expire():
    def read(*messages):
        body = {"messages": messages, "output_config": {"effort": "low"}}
        (chat,) = anthropic_routes.parse_messages(json.loads(json.dumps(body)), NO_HEADERS)[0].prompts
        return chat.template_variables["reasoning_effort"], [turn["content"] for turn in chat.messages]

    brief = {"role": "system", "content": "Be brief", "clear_at": "next_user_message"}
    assert read(*HI, brief) == ("low", ["Hi\n\nBe brief"])
    assert read(*HI, brief, {"role": "assistant", "content": "Yes"}, *HI) == ("low", ["Hi", "Yes", "Hi"])
    assert read(*HI, {"role": "system", "output_config": {"effort": "high"}}) == ("high", ["Hi"])


def test_thinking_settings_of_messages():
    def read(has_budgets=True, **thinking):
        body = {"messages": HI, "thinking": thinking}
        params, shape = anthropic_routes.parse_messages(body, NO_HEADERS, lambda _: has_budgets)
        ignored = [each["param"] for each in shape.ignored.get("ignored", ())]
        return params.prompts[0].template_variables["enable_thinking"], params.sampling.thinking_token_budget, ignored

    assert read(type="enabled", budget_tokens=1024) == (True, 1024, [])
    assert read(False, type="enabled", budget_tokens=1024) == (True, 0, ["thinking.budget_tokens"])
    assert read(type="adaptive", display="omitted") == (True, 0, ["thinking.display"])
    assert read(type="between_tools") == (False, 0, [])


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_the_logprobs_of_its_text(rig, stream):
    rig.say('Hm.</think>A 🦩![TOOL_CALLS]f[ARGS]{"a": 1}')
    asked = {"model": "m", "input": "Hi", "tools": [{"type": "function", "name": "f"}], "stream": stream}
    reply = rig.openai.responses.create(**asked, include=["message.output_text.logprobs"], top_logprobs=2)
    events = list(reply) if stream else []
    response = events[-1].response if stream else reply
    logprobs = response.output[1].content[0].logprobs
    assert bytes(byte for each in logprobs for byte in each.bytes).decode() == response.output_text == "A 🦩!"
    assert {(each.logprob, *(top.logprob for top in each.top_logprobs)) for each in logprobs} == {(-0.5, -0.5, -1.5)}
    sent = [each.token for event in events if event.type == "response.output_text.delta" for each in event.logprobs]
    assert sent == [each.token for each in logprobs] * stream
    assert rig.openai.responses.retrieve(response.id).output[1].content[0].logprobs == logprobs
    later = rig.post("/responses", {"input": "And?", "tools": asked["tools"], "previous_response_id": response.id})[1]
    assert later["output"][1]["content"][0]["logprobs"] == []


def test_session_hints_and_cache_keys():
    def params(headers=(), **fields):
        context = type(NO_HEADERS)(**vars(NO_HEADERS) | {"header": dict(headers).get})
        return parse_chat({"messages": HI, **fields}, context)[0]

    assert params(prompt_cache_key="a").session == params(session_id="a").session == "a"
    assert params({"x-claude-code-session-id": "b"}, prompt_cache_key="a").session == "b"
    assert params({"x-claude-code-session-id": "b", "x-session-affinity": "c"}).session == "c"
    keys = ({}, {"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"})
    assert len({params(**fields).cache_salt for fields in keys}) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_keywords_that_are_not_enforced_are_named_in_a_header(gateway, worker, stream):
    worker.script = [END_TOKEN]

    def ask(schema, strict):
        format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": strict}}
        with connect(gateway.url) as link:
            link.request("POST", CHAT, json.dumps({"messages": HI, "response_format": format, "stream": stream}))
            response = link.getresponse()
            return response.status, response.getheader("x-splitfire-unenforced-keywords"), response.read()

    unique = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    assert ask(unique, False)[:2] == (200, "uniqueItems") and ask(SCHEMA, True)[:2] == (200, None)
    status, _, answer = ask(unique, True)
    assert status == 400 and b"uniqueItems" in answer


def test_version_and_openapi(gateway):
    assert json.loads(fetch(f"{gateway.url}/version")[1]) == {"version": version("splitfire")}
    text = fetch(f"{gateway.url}/openapi.json")[1].decode()
    document = json.loads(text)
    operations = {
        (method.upper(), path): each for path, item in document["paths"].items() for method, each in item.items()
    }
    assert set(operations) == set(routes()) and all(each["summary"] for each in operations.values())
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) <= set(document["components"]["schemas"])
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    body = operations["POST", CHAT]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(body | {"components": document["components"]})
    for fields in ({}, {"temperature": 3}, {"n": None}, {"messages": [{}]}, {"stop": ["a"] * 65}, {"stream": "yes"}):
        sent = {"model": MODEL, "messages": HI, "max_tokens": 1} | fields
        assert validator.is_valid(sent) == (fetch(gateway.url + CHAT, sent)[0] == 200)
