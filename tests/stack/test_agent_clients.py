"""Other people's clients, unmodified, and the examples, against a real model."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from google.protobuf import json_format

from splitfire.v1.gateway_pb2 import GenerateResponse
from splitfire.v1.sampling_pb2 import FINISH_REASON_TOOL_CALLS
from support.stack import MODEL, serve

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is snowing in Paris."
SHORT = 12


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


SCHEMA = Weather.model_json_schema()


def openai_client(stack):
    return openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0)


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_chat_completions(stack):
    chat = openai_client(stack).chat.completions
    common = {"model": MODEL, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}
    named = {"type": "function", "function": {"name": "Weather"}}
    with chat.stream(**common, messages=[QUESTION], tool_choice=named) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    turns = [QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = chat.create(**common, messages=turns, tool_choice="none", max_tokens=SHORT, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks)
    parsed = chat.parse(model=MODEL, messages=[QUESTION], response_format=Weather, temperature=0)
    assert isinstance(parsed.choices[0].message.parsed, Weather)


def test_responses(stack):
    responses = openai_client(stack).responses
    common = {
        "model": MODEL,
        "tools": [{"type": "function", "name": "Weather", "parameters": SCHEMA}],
        "temperature": 0,
    }
    with responses.stream(**common, input=[QUESTION], tool_choice="required", parallel_tool_calls=False) as stream:
        [call] = stream.get_final_response().output
    Weather.model_validate_json(call.arguments)
    items = [QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    events = responses.create(**common, input=items, tool_choice="none", max_output_tokens=SHORT, stream=True)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta")
    parsed = responses.parse(model=MODEL, input=[QUESTION], text_format=Weather, temperature=0)
    assert isinstance(parsed.output_parsed, Weather)


def test_messages(stack):
    messages = anthropic.Anthropic(base_url=stack.url, api_key="none", max_retries=0).messages
    greedy = {"model": MODEL, "extra_body": {"temperature": 0}}
    common = greedy | {"tools": [{"name": "Weather", "input_schema": SCHEMA}]}
    named = {"type": "tool", "name": "Weather"}
    with messages.stream(**common, messages=[QUESTION], tool_choice=named, max_tokens=99) as stream:
        message = stream.get_final_message()
    [call] = message.content
    assert Weather.model_validate(call.input) and message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    cached = {"cache_control": {"type": "ephemeral"}}
    with messages.stream(**common, **cached, messages=turns, max_tokens=SHORT) as stream:
        assert "".join(stream.text_stream)
        assert stream.get_final_message().usage.cache_read_input_tokens > 0
    parsed = messages.parse(**greedy, messages=[QUESTION], output_format=Weather, max_tokens=99)
    assert isinstance(parsed.parsed_output, Weather)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl(stack):
    request = {
        "messages": [QUESTION],
        "tools": [{"name": "Weather", "parameters": json.dumps(SCHEMA)}],
        "tool_choice": "TOOL_CHOICE_REQUIRED",
        "parallel_tool_calls": False,
        "sampling": {"temperature": 0},
    }
    printed = run(
        "grpcurl", "-plaintext", "-d", json.dumps(request), stack.grpc_address, "splitfire.v1.GatewayService/Generate"
    )
    last = json_format.Parse(printed[printed.rindex("\n{") :], GenerateResponse())
    assert last.finish_reason == FINISH_REASON_TOOL_CALLS
    Weather.model_validate_json(last.tool_calls[0].arguments)
    assert "rpc Complete" in run("grpcurl", "-plaintext", stack.grpc_address, "describe")


@pytest.mark.full
def test_the_python_examples(stack):
    printed = run(sys.executable, EXAMPLES / "grpc_client.py", stack.grpc_address)
    assert re.fullmatch(
        r'.*Paris.*\(\d+ tokens\)\ncall: get_weather \{"city": "\w+"\}\nlabel: \w+\n', printed, re.DOTALL
    )
    printed = run(sys.executable, EXAMPLES / "openai_tool_loop.py", stack.url)
    assert re.match(r"(call: get_weather .* degrees\n)+answer: \S", printed)


@pytest.mark.skipif(not (EXAMPLES / "node/node_modules").exists(), reason="run `npm install` in examples/node")
def test_the_node_example(stack):
    run("npm", "run", "generate", cwd=EXAMPLES / "node")
    assert re.search(
        r"Paris.*\(\d+ tokens\)", run("node", "client.js", stack.grpc_address, cwd=EXAMPLES / "node"), re.DOTALL
    )


@pytest.mark.full
def test_a_call_survives_the_death_of_its_worker():
    days = {"type": "array", "items": {"enum": ["rain", "sun", "snow"]}, "minItems": 30, "maxItems": 30}
    schema = {"type": "object", "properties": {"days": days}, "required": ["days"]}
    request = {
        "model": MODEL,
        "messages": [QUESTION],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "seed": 1,
    }
    with serve("--prefill-workers=0", "--decode-workers=2", "--kv-cache-memory=64MiB") as stack:
        chat = openai_client(stack).chat.completions
        [expected] = chat.create(**request).choices[0].message.tool_calls
        calls = []
        for number, chunk in enumerate(chat.create(**request, stream=True)):
            if number == 8:
                [busy] = [each for each in stack.status()["services"] if each["role"] == "decode" and each["requests"]]
                os.kill(busy["pid"], signal.SIGKILL)
            calls += chunk.choices[0].delta.tool_calls or ()
        assert stack.service("gateway")["failovers"] == 1
    assert {call.index for call in calls} == {0}
    assert "".join(call.function.arguments or "" for call in calls) == expected.function.arguments
    jsonschema.validate(json.loads(expected.function.arguments), schema)
