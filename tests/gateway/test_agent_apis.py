"""Tools and reasoning through every door, from a scripted model whose markers are special tokens."""

import json
import re

import anthropic
import grpc
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.responses import ResponseStreamEvent

from splitfire.errors import Code
from splitfire.v1 import gateway_pb2 as api
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import FINISH_REASON_TOOL_CALLS
from splitfire.v1.worker_pb2 import JobError
from support.fake_worker import CONTEXT
from support.scripted import HI
from support.stack import fetch
from support.tool_samples import CALLS, SAMPLES, WEATHER_SCHEMA

REPLY = f"Hm.</think>Wait.{SAMPLES['mistral_args']}"
SECOND_PROMPT = (
    f"(weather)(weather-now)user:/Hi|assistant:Hm./Wait.{SAMPLES['mistral_args']}|tool:/rain|tool:/sun|<think>"
)
RESULTS = ("rain", "sun")
FUNCTIONS = [{"name": "weather", "parameters": WEATHER_SCHEMA}, {"name": "weather-now", "parameters": {}}]
CHAT = {"model": "m", "messages": HI, "tools": [{"type": "function", "function": each} for each in FUNCTIONS]}
RESPONSE = {"model": "m", "input": HI, "tools": [{"type": "function", **each} for each in FUNCTIONS]}
MESSAGE = {
    "model": "m",
    "messages": HI,
    "tools": [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS],
    "thinking": {"type": "adaptive"},
}


@pytest.fixture
def rig(rig):
    rig.say(REPLY)
    return rig


def named(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_chat_completions(rig):
    with rig.openai.chat.completions.stream(**CHAT | {"tools": []}, reasoning_effort="none") as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls is None
    assert rig.prompt().endswith("<think></think>")
    choices = [chunk.choices[0] for chunk in rig.openai.chat.completions.create(**CHAT, stream=True)]
    calls = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [call.index for call in calls] == [0, 1] and len({call.id for call in calls}) == 2
    assert named(call.function for call in calls) == CALLS and choices[-1].finish_reason == "tool_calls"
    assert "".join(choice.delta.content or "" for choice in choices) == "Wait."
    assert "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices) == "Hm."

    for choice in rig.openai.chat.completions.create(**CHAT, n=2).choices:
        message = choice.message
        assert (message.content, message.reasoning, message.reasoning_content) == ("Wait.", "Hm.", "Hm.")
        assert named(call.function for call in message.tool_calls) == CALLS and choice.finish_reason == "tool_calls"
    pairs = zip(message.tool_calls, RESULTS, strict=True)
    results = [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in pairs]
    rig.openai.chat.completions.create(**CHAT | {"messages": [*HI, message, *results]})
    assert rig.prompt() == SECOND_PROMPT


def test_a_reply_ends_with_its_only_call(rig):
    rig.worker.script.pop()  # it would wait for ever
    choice = rig.openai.chat.completions.create(**CHAT, parallel_tool_calls=False).choices[0]
    assert named(call.function for call in choice.message.tool_calls) == CALLS[:1]
    assert choice.finish_reason == "tool_calls"


def test_a_malformed_or_unfinished_call_is_text(rig):
    rig.say("</think>" + (text := '[TOOL_CALLS]weather[ARGS]{"city": oops}'))
    choice = rig.openai.chat.completions.create(**CHAT).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    response = rig.openai.responses.create(**RESPONSE, max_output_tokens=3)
    assert (response.output_text, response.status) == ("[TOOL_CALLS]weather", "incomplete")


def test_responses(rig):
    with rig.openai.responses.stream(**RESPONSE) as stream:
        assert stream.get_final_response().output_text == "Wait."
    events = list(rig.openai.responses.create(**RESPONSE, stream=True))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for number, event in enumerate(events):
        assert adapter.validate_python(event.to_dict()).sequence_number == number
    kinds = [event.type.removeprefix("response.") for event in events]
    part = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done "
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done "
    expected = f"created in_progress {part.format('reasoning_text')}{part.format('output_text')}{call * 2}completed"
    assert [kind for kind, before in zip(kinds, ["", *kinds], strict=False) if kind != before] == expected.split()

    for response in (events[-1].response, rig.openai.responses.create(**RESPONSE)):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, named(calls)) == ("Hm.", "Wait.", CALLS)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in pairs]
    rig.openai.responses.create(**RESPONSE | {"input": [*HI, *response.output, *results]})
    assert rig.prompt() == SECOND_PROMPT


def test_what_codex_sends(rig):
    rig.say('</think>[TOOL_CALLS]patch[ARGS]{"input": "a\\nb"}[TOOL_CALLS]files.list[ARGS]{}')
    response = rig.openai.responses.create(
        model="m",
        instructions="A",
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
            *HI * 2,
            {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"},
            {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "c"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "done"},
            {"role": "developer", "content": "C"},
        ],
        tools=[
            {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
            {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", "name": "list"}]},
            {"type": "web_search"},
        ],
        reasoning={"effort": "high", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        text={"verbosity": "low"},
        store=False,
        prompt_cache_key="k",
    )
    assert rig.prompt() == (
        '(patch)(files.list)system:/A\n\nB|user:/Hi\n\nHi|assistant:/[TOOL_CALLS]patch[ARGS]{"input": "c"}|'
        "tool:/done|user:/C|<think>"
    )
    patch, listing = response.output
    assert (patch.type, patch.input, listing.namespace, listing.name) == ("custom_tool_call", "a\nb", "files", "list")


def test_messages(rig):
    with rig.anthropic.messages.stream(**MESSAGE, max_tokens=99) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, rig.anthropic.messages.create(**MESSAGE, max_tokens=99)):
        anthropic.types.Message.model_validate(message.to_dict())
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, [(call.name, call.input) for call in calls]) == ("Hm.", "Wait.", CALLS)
        assert thought.signature and message.stop_reason == "tool_use"
        assert message.usage.output_tokens == len(rig.worker.script)
        assert message.usage.input_tokens == rig.anthropic.messages.count_tokens(**MESSAGE).input_tokens
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in pairs]
    turns = [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    rig.anthropic.messages.create(**MESSAGE | {"messages": turns}, max_tokens=99)
    assert rig.prompt() == SECOND_PROMPT


def test_what_claude_code_sends(rig):
    rig.say("one two three")
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "x-anthropic-billing-header: cch=2;\nA", "cache_control": {"type": "ephemeral"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [{"type": "text", "text": "no"}]}
    turns = [
        *HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "text", "text": "B"}, result]},
        {"role": "assistant", "content": "So"},
    ]
    with rig.anthropic.beta.messages.stream(
        model="m",
        max_tokens=CONTEXT * 4,
        system=system,
        messages=turns,
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        stop_sequences=["zero", "o th"],
        metadata={"user_id": "u"},
        betas=["any"],
    ) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one tw", "stop_sequence", "o th")
    assert rig.prompt() == (
        "system:/A|user:/Hi|assistant:/[TOOL_CALLS]weather[ARGS]{}|tool:/Error: no|user:/B|assistant:/So"
    )
    assert rig.anthropic.messages.create(model="m", messages=HI, max_tokens=1).stop_reason == "max_tokens"


LONG_CALL = f'</think>[TOOL_CALLS]weather[ARGS]{{"city": "{"far " * 50}"}}'


def streamed_arguments(rig, api, max_tokens):
    """Yields the pieces of the call's arguments, and checks what the client has made of them."""
    if api == "chat":
        state = ChatCompletionStreamState()
        for chunk in rig.openai.chat.completions.create(**CHAT, max_tokens=max_tokens, stream=True):
            yield from (call.function.arguments for call in chunk.choices[0].delta.tool_calls or ())
            state.handle_chunk(chunk)
        (call,) = state.current_completion_snapshot.choices[0].message.tool_calls
        assert call.function.name == "weather"
    elif api == "responses":
        events = list(rig.openai.responses.create(**RESPONSE, max_output_tokens=max_tokens, stream=True))
        yield from (event.delta for event in events if event.type == "response.function_call_arguments.delta")
        assert events[-1].response.output[0].status == events[-1].response.status
    else:
        with rig.anthropic.messages.stream(**MESSAGE, max_tokens=max_tokens) as stream:
            yield from (event.partial_json for event in stream if event.type == "input_json")
            assert stream.get_final_message().content[0].name == "weather"


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_long_argument_is_streamed_as_it_is_written(rig, api):
    rig.say(LONG_CALL)
    pieces = list(streamed_arguments(rig, api, 999))
    assert len(pieces) > 20 and json.loads("".join(pieces)) == {"city": "far " * 50}
    cut_off = "".join(streamed_arguments(rig, api, 45))
    assert cut_off and "".join(pieces).startswith(cut_off) and not cut_off.endswith("}")


def test_a_failure_in_a_stream_is_raised(rig):
    rig.say("a", JobError(code=Code.INTERNAL, message="broken"))
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(rig.anthropic.messages.create(**MESSAGE, max_tokens=9, stream=True))
    kinds = []
    with pytest.raises(openai.APIError, match="broken"):
        kinds.extend(event.type for event in rig.openai.responses.create(**RESPONSE, stream=True))
    assert kinds[-1] == "response.failed"
    rig.say("a", JobError(code=Code.INVALID_ARGUMENT, message="not worth a retry"))
    events = fetch(f"{rig.gateway.url}/v1/responses", RESPONSE | {"stream": True}, {"x-api-key": "key"})[1]
    assert b'"code":"invalid_prompt"' in events


def test_grpc(rig):
    tools = [api.Tool(name=each["name"], parameters=json.dumps(each["parameters"])) for each in FUNCTIONS]
    with grpc.insecure_channel(rig.gateway.grpc_address) as channel:
        stub, key = GatewayServiceStub(channel), [("x-api-key", "key")]
        pieces = list(stub.Generate(api.GenerateRequest(messages=HI, tools=tools), metadata=key))
        turn = api.Message(
            role="assistant",
            content="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=[call for piece in pieces for call in piece.tool_calls],
        )
        assert named(turn.tool_calls) == CALLS and pieces[-1].finish_reason == FINISH_REASON_TOOL_CALLS
        pairs = zip(turn.tool_calls, RESULTS, strict=True)
        results = [api.Message(role="tool", tool_call_id=call.id, content=text) for call, text in pairs]
        chat = {"messages": [*HI, turn, *results], "tools": tools, "chat_template_kwargs": '{"enable_thinking": false}'}
        list(stub.Generate(api.GenerateRequest(**chat), metadata=key))
        assert rig.prompt() == SECOND_PROMPT + "</think>"
        assert stub.Tokenize(api.TokenizeRequest(**chat), metadata=key).token_ids == rig.worker.submitted[-1].token_ids
        with pytest.raises(grpc.RpcError, match=r"tools\[0\].parameters is not valid JSON"):
            list(
                stub.Generate(api.GenerateRequest(messages=HI, tools=[{"name": "f", "parameters": "{"}]), metadata=key)
            )


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
PREFILLED = [*HI, {"role": "assistant", "content": "{"}]
ANY_JSON = {"type": "json_schema", "schema": {}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "nothing"}}}


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("chat/completions", CHAT | {"tool_choice": {"function": {"name": "f"}}}, "'f', which is not in tools"),
        ("chat/completions", CHAT | {"chat_template_kwargs": {"messages": []}}, "must not set messages"),
        ("chat/completions", CHAT | {"functions": FUNCTIONS}, "functions is not supported"),
        ("responses", RESPONSE | {"conversation": "c"}, "use previous_response_id"),
        ("responses", RESPONSE | {"input": [{"type": "item_reference"}]}, "input[0].id is required"),
        ("responses", RESPONSE | {"metadata": json.loads("[" * 300 + "]" * 300)}, "nested too deeply"),
        ("responses", RESPONSE | {"metadata": {"a": "b" * (1 << 18)}}, "metadata is too large"),
        ("responses", RESPONSE | {"input": IMAGE}, "input[0].content[0].type is 'image'"),
        ("responses", RESPONSE | {"tool_choice": {"type": "web_search"}}, "web_search"),
        ("messages", MESSAGE | {"messages": IMAGE}, "messages[0].content[0].type is 'image'"),
        ("messages", MESSAGE | {"tools": [{"name": "f", "input_schema": BAD_SCHEMA, "strict": True}]}, "nothing"),
        ("responses", RESPONSE | {"input": [{"role": "wizard", "content": "a"}]}, "input[0].role"),
        ("messages", MESSAGE | {"messages": PREFILLED, "output_format": ANY_JSON}, "cannot be the assistant's"),
        ("messages/count_tokens", MESSAGE | {"messages": []}, "must not be empty"),
    ],
)
def test_a_bad_request_is_told_why(rig, route, body, said):
    status, answer = rig.post(f"/v1/{route}", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error") and said in answer["error"]["message"]
    assert answer.get("type") == ("error" if route.startswith("messages") else None)


def test_a_full_context_is_told_as_each_apis_agents_expect(rig):
    long = [{"role": "user", "content": "a " * CONTEXT}]
    for route, body, param in (
        ("chat/completions", CHAT | {"messages": long}, "messages"),
        ("chat/completions", CHAT | {"max_tokens": CONTEXT}, "max_tokens"),
        ("responses", RESPONSE | {"input": long}, "input"),
    ):
        error = rig.post(f"/v1/{route}", body)[1]["error"]
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    message = rig.post("/v1/messages", MESSAGE | {"messages": long})[1]["error"]["message"]
    assert re.match(rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum", message)


def test_anthropics_errors(rig):
    assert rig.post("/v1/messages", MESSAGE, "wrong")[1]["error"]["type"] == "authentication_error"
    assert rig.post("/v1/messages", MESSAGE | {"model": "other"})[1]["error"]["type"] == "not_found_error"


def mutations(value):
    """Each part of a body in turn becomes something else."""
    yield from (7, [None], {"type": []})
    if isinstance(value, dict):
        yield from (value | {key: wrong} for key in value for wrong in (None, *mutations(value[key])))
    elif isinstance(value, list):
        yield from (
            [*value[:at], wrong, *value[at + 1 :]] for at in range(len(value)) for wrong in mutations(value[at])
        )


def test_no_part_of_a_body_causes_a_server_error(rig):
    rig.say("")
    function = {"name": "f", "arguments": "{}"}
    turns = [{"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}, {"role": "tool", "content": ""}]
    items = [{"type": "function_call", "call_id": "1", **function}, {"type": "reasoning", "summary": [{"text": "a"}]}]
    blocks = [{"type": "tool_use", "id": "1", "name": "f", "input": {}}, {"type": "tool_result", "tool_use_id": "1"}]
    said = [{"role": "assistant", "content": blocks[:1]}, {"role": "user", "content": blocks[1:]}]
    bodies = {
        "chat/completions": {"messages": turns, "tools": CHAT["tools"][1:], "tool_choice": "auto"},
        "responses": {"input": items, "tools": RESPONSE["tools"][1:], "text": {"format": {"type": "text"}}},
        "messages": {"messages": said, "tools": MESSAGE["tools"][1:], "system": "a"},
    }
    for route, body in bodies.items():
        assert {rig.post(f"/v1/{route}", wrong)[0] for wrong in mutations(body)} == {200, 400}


HOSTED = {"type": "file_search", "vector_store_ids": ["v"]}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_shows_what_the_model_was_not_given(rig, stream):
    rig.say("Hm.</think>No.")
    function = RESPONSE["tools"][0]
    space = {"type": "namespace", "name": "n", "description": ""}
    tools = [HOSTED, function, space | {"tools": [{"type": "mcp"}, function]}]
    settings = {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"verbosity": "low"}}
    reply = rig.openai.responses.create(**RESPONSE | {"tools": tools}, **settings, stream=stream)
    for response in [event.response for event in reply if hasattr(event, "response")] if stream else [reply]:
        assert [tool.to_dict() for tool in response.tools] == [function, space | {"tools": [function]}]
        assert (response.reasoning.effort, response.reasoning.summary, response.text.verbosity) == ("low", None, None)
        named = [entry["param"] for entry in response.ignored]
        assert named == ["tools[0].type", "tools[2].tools[0].type", "text.verbosity", "reasoning.summary"]
        assert "file_search tool was not offered" in response.ignored[0]["message"]
    assert rig.prompt().startswith("(weather)(n.weather)user")

    reply = rig.anthropic.messages.create(**MESSAGE | {"tools": [WEB_SEARCH]}, max_tokens=9, stream=stream)
    message = list(reply)[0].message if stream else reply  # noqa: RUF015
    assert [entry["param"] for entry in message.ignored] == ["tools[0].type"]
    assert "ignored" not in rig.post("/v1/messages", MESSAGE)[1] | rig.post("/v1/responses", RESPONSE)[1]


@pytest.mark.parametrize(
    ("route", "tools", "choice"),
    [
        ("responses", [HOSTED], "required"),
        ("responses", [HOSTED, *RESPONSE["tools"]], {"type": "file_search"}),
        ("responses", [HOSTED], {"type": "allowed_tools", "mode": "required", "tools": [{"type": "file_search"}]}),
        ("chat/completions", [HOSTED], "auto"),
        ("messages", [WEB_SEARCH], {"type": "any"}),
        ("messages", [WEB_SEARCH, *MESSAGE["tools"]], {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_that_is_required_is_refused_by_name(rig, route, tools, choice):
    status, answer = rig.post(f"/v1/{route}", {"input": HI, "messages": HI, "tools": tools, "tool_choice": choice})
    assert status == 400 and re.search(r"'(file|web)_search'(?!, which is not in)", answer["error"]["message"])


@pytest.mark.parametrize(("route", "body"), [("/v1/responses", RESPONSE), ("/v1/messages", MESSAGE)])
def test_the_other_routes_fields_are_applied_or_refused(rig, route, body):
    assert rig.post(route, body | {"logit_bias": {"7": 3}, "stop_token_ids": [9], "ignore_eos": False})[0] == 200
    sampling = rig.worker.submitted[-1].sampling
    assert dict(sampling.logit_bias) == {7: 3} and 9 in sampling.stop_token_ids
    for field, value in (("n", 2), ("prompt_logprobs", 1), ("mirostat", 2)):
        assert rig.post(route, body | {field: value})[1]["error"]["message"].startswith(field)
