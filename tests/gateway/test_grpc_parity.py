"""Whatever a completion or a chat can do over HTTP, it can do over gRPC."""

import json
import math

import grpc
import pytest

from splitfire.services.gateway.api import structured
from splitfire.services.gateway.api.openai import models
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, Sampling
from support.fake_worker import CONTEXT
from support.scripted import HI

KEY = [("x-api-key", "key")]
GENERATE = (api.GenerateRequest, Sampling, api.Constraint)
# Each of HTTP's request models, and the messages that have its fields.
MESSAGES = {
    models.CompletionRequest: GENERATE,
    models.ChatRequest: GENERATE,
    models.StreamOptions: GENERATE,
    structured.StructuredOutputs: GENERATE,
    models.ChatMessage: (api.Message,),
    models.Function: (api.Tool,),
    models.TokenizeRequest: (api.TokenizeRequest,),
    models.DetokenizeRequest: (api.DetokenizeRequest,),
}
# gRPC's name for each field that HTTP spells otherwise, often because another server does.
SPELLINGS = {
    "max_tokens": "max_completion_tokens n_predict",
    "repetition_penalty": "repeat_penalty",
    "n": "n_cmpl",
    "logprobs": "top_logprobs",
    "include_stop_str_in_output": "no_stop_trim",
    "thinking_token_budget": "thinking_budget_tokens reasoning_budget_tokens",
    "reasoning_effort": "reasoning",
    "reasoning": "reasoning_content",
    "cache_salt": "extra_key",
    "session_id": "prompt_cache_key",
    "return_prompt_token_ids": "return_token_ids",
    "continuous_usage": "continuous_usage_stats",
    "chat_template_kwargs": "documents",
    "json_schema": "guided_json json",
    "json_object": "guided_json_object",
    "regex": "guided_regex",
    "choice": "guided_choice",
    "grammar": "guided_grammar ebnf",
    "constraint": "response_format structured_outputs",
    "tool_calls": "function_call",
    "content": "refusal",
    "prompt": "content",
    "add_special_tokens": "add_special",
    "return_token_strs": "with_pieces",
    "token_ids": "tokens",
}
REASONS = {
    "stream": "Generate streams, and Complete does not",
    "stream_options": "its fields are compared",
    "include_usage": "the usage is always sent",
    "request_id": "it is the metadata x-request-id",
    "return_tokens_as_token_ids": "a log-probability always has its token's id",
    "return_prompt_text": "Detokenize gives the text of prompt_token_ids",
    "ChatMessage.audio": "HTTP only writes a note in its place",
    "ChatMessage.tools": "HTTP adds them to the request's tools",
    **dict.fromkeys(("structural_tag", "whitespace_pattern", "disable_additional_properties"), "HTTP refuses it"),
}
SCHEMA = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.fixture
def keyed(rig):
    with grpc.insecure_channel(rig.gateway.grpc_address) as channel:
        yield GatewayServiceStub(channel)


def complete(stub, **fields):
    return stub.Complete(api.GenerateRequest(**fields), metadata=KEY)


def test_each_http_field_is_in_grpc_or_has_a_reason():
    lacking, excused = [], set()
    for model, messages in MESSAGES.items():
        names = {field.name for message in messages for field in message.DESCRIPTOR.fields}
        names |= {spelling for name in names for spelling in SPELLINGS.get(name, "").split()}
        for field in set(model.__struct_fields__) - names:
            reasons = REASONS.keys() & {field, f"{model.__name__}.{field}"}
            excused |= reasons
            lacking += [] if reasons else [f"{model.__name__}.{field}"]
    assert lacking == [], "add these to gateway.proto, or list their spelling or a reason above"
    assert excused == REASONS.keys()


@pytest.mark.parametrize(
    ("http", "own"),
    [
        ({"min_tokens": 2, "top_p": 0}, {"sampling": {"min_tokens": 2, "top_p": 0}}),
        ({"allowed_token_ids": [9, 3]}, {"sampling": {"allowed_token_ids": [3, 9]}}),
        ({"bad_words": ["flamingo", "a"]}, {"sampling": {"bad_words": ["a", "flamingo"]}}),
        (
            {"logit_bias": [[7, False], ["Hello there", 2]]},
            {"sampling": {"logit_bias": {7: -math.inf}, "text_logit_bias": {"Hello there": 2}}},
        ),
        ({"thinking_token_budget": 5}, {"sampling": {"thinking_token_budget": 5}}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"truncate_prompt_tokens": 3}, {"truncate_prompt_tokens": 3}),
        (
            {"truncate_prompt_tokens": 3, "truncation_side": "right"},
            {"truncate_prompt_tokens": 3, "truncation_side": api.TRUNCATION_SIDE_RIGHT},
        ),
        ({"grammar": 'root ::= "a"+'}, {"constraint": {"grammar": 'root ::= "a"+'}}),
    ],
)
def test_a_field_changes_the_job_in_the_same_way_over_both(rig, keyed, http, own):
    rig.say("a")
    common = {"messages": HI, "max_tokens": 4, "seed": 1}
    assert [rig.post("/v1/chat/completions", body)[0] for body in (common, common | http)] == [200, 200]
    complete(keyed, messages=HI, **own | {"sampling": {"max_tokens": 4, "seed": 1, **own.get("sampling", {})}})
    plain, one, other = ((job.token_ids, job.sampling, job.grammar) for job in rig.worker.submitted[-3:])
    assert plain != one == other


def test_both_give_the_same_answer(rig, keyed):
    rig.say('Hm.</think>Well.[TOOL_CALLS]f[ARGS]{"a": 1}')
    body = {"messages": HI, "tools": [{"type": "function", "function": TOOL}], "return_token_ids": True}
    _, answer = rig.post("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 2})
    tools = [TOOL | {"parameters": json.dumps(TOOL["parameters"])}]
    response = complete(keyed, messages=HI, tools=tools, return_prompt_token_ids=True, sampling={"logprobs": 2})
    [choice], [own], usage = answer["choices"], response.completions, answer["usage"]
    message, [call] = choice["message"], own.tool_calls
    assert (own.reasoning, own.text) == (message["reasoning"], message["content"]) == ("Hm.", "Well.")
    assert {"name": call.name, "arguments": call.arguments} == message["tool_calls"][0]["function"]
    assert (own.token_ids, own.prompt_token_ids) == (choice["token_ids"], answer["prompt_token_ids"])
    assert [[top.logprob for top in each.top] for each in own.logprobs] == [
        [top["logprob"] for top in each["top_logprobs"]] for each in choice["logprobs"]["content"]
    ]
    assert (response.model, response.system_fingerprint) == (answer["model"], answer["system_fingerprint"])
    details = usage["prompt_tokens_details"] | usage["completion_tokens_details"]
    assert response.usage.reasoning_tokens > 0
    assert response.usage == api.Usage(
        prompt_tokens=usage["prompt_tokens"], completion_tokens=usage["completion_tokens"], **details
    )
    hidden = complete(keyed, messages=HI, tools=tools, include_reasoning=False).completions[0]
    assert (hidden.reasoning, hidden.text) == ("", "Well.")


def test_a_whole_completion_is_what_its_stream_adds_up_to(rig, keyed):
    rig.say("é🦩 one two three")
    prompts, sampling = [{"text": "a b"}, {"token_ids": [5]}], {"n": 2, "logprobs": 1, "stop": [" thr"]}
    fields = {"prompts": prompts, "sampling": sampling, "return_prompt_token_ids": True}
    response, pieces = complete(keyed, **fields, include_stop_str_in_output=True), rig.generate(**fields)
    assert [each.prompt_token_ids for each in response.completions] == [rig.tokenizer.encode("a b")] * 2 + [[5]] * 2
    for index, whole in enumerate(response.completions):
        own = [piece for piece in pieces if piece.index == index]
        assert (whole.index, whole.text, whole.stop_string) == (index, "é🦩 one two thr", own[-1].stop_string)
        assert "".join(piece.text for piece in own) == "é🦩 one two"
        for name in ("token_ids", "logprobs", "prompt_token_ids"):
            assert list(getattr(whole, name)) == [each for piece in own for each in getattr(piece, name)]
        assert [each.text_offset for each in whole.logprobs[-3:]] == [2, 6, 10]
    assert (response.usage, response.model) == (pieces[-1].usage, pieces[0].model)
    assert response.system_fingerprint == pieces[0].system_fingerprint == pieces[-1].system_fingerprint != ""


def test_a_completion_says_what_ended_it(rig, keyed):
    rig.say(" one two")
    stop = rig.worker.script[1]
    [stopped] = complete(keyed, prompt="a", sampling={"stop_token_ids": [stop]}).completions
    [ended] = complete(keyed, prompt="a").completions
    [full] = complete(keyed, token_ids=[5] * (CONTEXT - 1)).completions
    assert (stopped.text, stopped.stop_token_id, ended.HasField("stop_token_id")) == (" one", stop, False)
    assert (full.finish_reason, full.context_full, ended.context_full) == (FINISH_REASON_LENGTH, True, False)


@pytest.mark.parametrize(("ending", "status"), [('"}', "COMPLETE"), ("", "ABANDONED")])
def test_a_long_argument_is_streamed(rig, ending, status):
    rig.say('</think>[TOOL_CALLS]f[ARGS]{"text": "' + "a long line " * 30 + ending)
    pieces = rig.generate(messages=HI, tools=[{"name": "f"}])
    first, *later = deltas = [delta for piece in pieces for delta in piece.tool_call_deltas]
    statuses = [api.ToolCallStatus.Name(each.status).removeprefix("TOOL_CALL_STATUS_") for each in deltas]
    assert len(later) > 20 and statuses == ["OPEN"] * len(later) + [status]
    joined = api.ToolCall(id=first.id, name=first.name, arguments="".join(each.arguments for each in deltas))
    assert [call for piece in pieces for call in piece.tool_calls] == ([joined] if ending else [])
    assert joined.name == "f" and not any(each.id or each.name for each in later)


def test_a_keyword_that_is_not_enforced_is_named_or_refused(rig, keyed):
    rig.say("[1]")
    constraint = {"json_schema": json.dumps(SCHEMA)}
    assert complete(keyed, prompt="a", constraint=constraint).unenforced_keywords == ["uniqueItems"]
    assert rig.generate(prompt="a", constraint=constraint)[0].unenforced_keywords == ["uniqueItems"]
    with pytest.raises(grpc.RpcError, match="uniqueItems"):
        complete(keyed, prompt="a", constraint=constraint | {"strict": True})


def test_tokenize_and_detokenize(rig, keyed):
    tokens = keyed.Tokenize(api.TokenizeRequest(prompt="a 🦩<think>", return_token_strs=True), metadata=KEY)
    _, answer = rig.post("/tokenize", {"prompt": "a 🦩<think>", "return_token_strs": True})
    assert (tokens.token_ids, tokens.token_strs) == (answer["tokens"], answer["token_strs"])
    assert b"".join(tokens.token_bytes).decode() == "a 🦩<think>"
    request = api.DetokenizeRequest(token_ids=tokens.token_ids, skip_special_tokens=True)
    assert keyed.Detokenize(request, metadata=KEY).text == "a 🦩"
