"""Long arguments are streamed while the model writes them, in every format."""

import json
import random
import sys

import pytest

from splitfire.chat.output_parser import OutputParser
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.formats import PARSERS
from splitfire.chat.tools.writing import write_calls
from support.tool_samples import SAMPLES, check_deltas, parse

FILE = 'print("héllo\\n") # <b> 😀\n\n' * 20
PROPERTIES = {"text": {"type": "string"}, "maybe": {"type": ["string", "null"]}, "edits": {"type": "array"}}
TOOLS = [Tool("write", parameters={"properties": PROPERTIES})]
each_format = pytest.mark.parametrize("name", SAMPLES)


def new_parser(name, **use):
    return OutputParser(None, PARSERS[name], ToolUse(TOOLS, **use))


def written(name, *arguments):
    return write_calls(PARSERS[name], [{"name": "write", "arguments": each} for each in arguments])


def stream(parser, completion, size=4):
    parts = [parser.push(completion[at : at + size], last=False) for at in range(0, len(completion), size)]
    parts.append(parser.push("", last=True))
    check_deltas(parts)
    return parts


@each_format
@pytest.mark.parametrize("arguments", [{"text": FILE}, {"maybe": FILE}, {"other": FILE}, {"edits": [{"new": FILE}, 1]}])
def test_a_long_argument_arrives_while_it_is_written(name, arguments):
    parts = stream(new_parser(name), written(name, arguments))
    expected = json.dumps(arguments, ensure_ascii=False)
    assert [call.arguments for part in parts for call in part.calls] == [expected]
    pieces = [delta.arguments for part in parts for delta in part.call_deltas]
    assert len(pieces) > 100 and max(map(len, pieces)) < 100


@each_format
def test_a_call_that_is_cut_off_while_streaming_is_abandoned_and_becomes_text(name):
    whole = written(name, {"text": FILE, "edits": [1]})
    for completion in (whole[:400], whole[: whole.index("[1]") + 2]):
        parts = stream(new_parser(name), completion)
        assert [delta.status for part in parts for delta in part.call_deltas][-2:] == ["open", "abandoned"]
        assert "".join(part.text for part in parts) == completion and not any(part.calls for part in parts)


def test_a_call_after_an_abandoned_one_has_the_next_index():
    broken = written("hermes", {"text": FILE}).replace('"}}', '" oops}}')
    parts = stream(new_parser("hermes", parallel=False), broken + written("hermes", {"text": "a"}, {"text": FILE}))
    ends = [(delta.index, delta.status) for part in parts for delta in part.call_deltas if delta.status != "open"]
    assert ends == [(0, "abandoned"), (1, "complete")]


def test_arguments_that_come_before_the_name_wait_for_it():
    completion = f"<tool_call>{json.dumps({'arguments': {'text': FILE}, 'name': 'write'})}</tool_call>"
    assert parse(new_parser("hermes"), completion) == ("", "", [("write", {"text": FILE})])
    other = completion.replace("write", "other")
    assert not any(part.call_deltas for part in stream(new_parser("hermes"), other))


def test_a_short_xml_value_that_is_no_json_stays_a_string_in_a_streaming_call():
    arguments = {"text": FILE, "edits": "[a, b]"}
    assert parse(new_parser("qwen3_coder"), written("qwen3_coder", arguments))[2] == [("write", arguments)]


@each_format
def test_damaged_calls_give_the_same_deltas_in_any_chunking(name):
    def result(completion, size):
        parts, joined = stream(new_parser(name), completion, size), {}
        for delta in (delta for part in parts for delta in part.call_deltas):
            joined[delta.index] = (joined.get(delta.index, ("",))[0] + delta.arguments, delta.status)
        return "".join(part.text for part in parts), joined

    rng = random.Random(0)
    whole = written(name, {"maybe": FILE[:70], "edits": [FILE[:60], {"a": None}]}, {"text": FILE[:50]})
    for _ in range(40):
        start = rng.randrange(len(whole))
        completion = whole[:start] + whole[start + rng.choice([1, 2, 12, 1000]) :]
        assert result(completion, 1) == result(completion, rng.randint(2, 9)) == result(completion, 10_000)


@pytest.mark.parametrize(
    ("name", "opening", "piece"),
    [
        ("hermes", '<tool_call>{"name": "write", "arguments": {"text": "', "word\\n"),
        ("hermes", "", "<tool_call>{"),
        ("llama3_json", "", "<|python_start|>[write(a="),
        ("llama3_json", '[{"a": "', "<|python_tag|>["),
        ("qwen3_coder", "<function=write><parameter=text>", "<parameter="),
        ("qwen3_coder", "<function=write><parameter=text>", "</parameter> x"),
        ("qwen3_coder", "<function=write>", "<parameter=edits>[x</parameter>"),
    ],
)
def test_the_parsers_steps_grow_linearly(name, opening, piece):
    def steps(repeats):
        counted = [0]

        def count(*_):
            counted[0] += 1

        sys.setprofile(count)
        try:
            stream(new_parser(name), opening + piece * repeats, 5)
        finally:
            sys.setprofile(None)
        return counted[0]

    assert steps(400) < 4.5 * steps(100)
