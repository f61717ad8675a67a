import re
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.chat.output_parser import OutputParser
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.formats import PARSERS
from splitfire.chat.tools.writing import write_calls
from splitfire.tokenizer.stops import StopMatcher, StopStrings
from support.tool_samples import CALLS, SAMPLES, TOOLS, parse

THINK = Reasoning("<think>", "</think>")
each_format = pytest.mark.parametrize("name", SAMPLES)


def read(name, pieces, reasoning=THINK, tools=TOOLS, stops=(), **use):
    parser = OutputParser(reasoning, PARSERS[name], ToolUse(tools, **use))
    parser.stops = StopMatcher(StopStrings(stops)) if stops else None
    return parse(parser, pieces)


@each_format
def test_each_format_is_read_and_written(name):
    assert read(name, SAMPLES[name]) == ("", "", CALLS)
    assert read(name, f"<think>\nHm.\n</think>\n\n{SAMPLES[name]}\n") == ("Hm.", "", CALLS)
    assert read(name, SAMPLES[name], parallel=False) == ("", "", CALLS[:1])
    assert read(name, SAMPLES[name], choice="none") == ("", SAMPLES[name], [])
    assert write_calls(PARSERS[name], [{"name": tool, "arguments": given} for tool, given in CALLS]) == SAMPLES[name]


@pytest.mark.parametrize(
    ("name", "completion", "text"),
    [
        ("hermes", 'Look.\n<tool_call>{"arguments":{"city":"a"},"name":"weather"}', "Look."),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"a\\"}"}</tool_call> Done', "Done"),
        ("hermes", "<tool_call>[{'name': 'weather', 'arguments': {'city': 'a'}}]</tool_", ""),
        ("hermes", '<tool_call>{<tool_call>{"name": "weather", "arguments": {"city": "a"}}', "<tool_call>{"),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "a"}}', ""),
        ("pythonic", "<|python_start|>[weather( city = 'a', )]<|python_end|>", ""),
        ("granite", ' [{"name": "weather", "arguments": {"city": "a"}}]', ""),
        ("mistral_list", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "a"}, "id": "a1b2c3d4e"}]', ""),
        ("mistral_args", 'So[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "a"}', "So"),
    ],
)
def test_what_models_also_write(name, completion, text):
    assert read(name, completion) == ("", text, [("weather", {"city": "a"})])


CITY, DAYS = "<parameter=city>\nHuế\n", "<parameter=days>\n2\n"
OBJECTS = SAMPLES["llama3_json"].split("; ")
SECOND = "\n<tool_call>\n<function=weather-now>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "completion", "text"),
    [
        ("qwen3_coder", "Listing.\n\n" + SAMPLES["qwen3_coder"].removeprefix("<tool_call>\n"), "Listing."),
        ("qwen3_coder", SAMPLES["qwen3_coder"].replace("<tool_call>", ""), ""),
        ("qwen3_coder", SAMPLES["qwen3_coder"].replace("</tool_call>", ""), ""),
        ("qwen3_coder", re.sub("</?tool_call>", "", SAMPLES["qwen3_coder"]) + " Done.", "Done."),
        ("qwen3_coder", SAMPLES["qwen3_coder"].replace("</function>", ""), ""),
        ("qwen3_coder", f"<function=weather>\n{CITY}{DAYS}</parameter>\n</function>\n</tool_call>{SECOND}", ""),
        ("qwen3_coder", f"<function=weather>\n{CITY}</parameter>\n{DAYS}</function>\n</tool_call>{SECOND}", ""),
        ("qwen3_coder", f"<function=weather><parameter=city>Huế<parameter=days>2</function></tool_call>{SECOND}", ""),
        ("kimi_k2", SAMPLES["kimi_k2"].replace("functions.", ""), ""),
        *(
            (name, completion, text)
            for name in ("llama3_json", "pythonic")
            for completion, text in [
                (SAMPLES["pythonic"], ""),
                (SAMPLES["llama3_json"], ""),
                (f"[{', '.join(OBJECTS)}]", ""),
                (f"<|python_start|>[{', '.join(OBJECTS)}]<|python_end|>", ""),
                (f"So <|python_start|>{SAMPLES['pythonic']}<|python_end|>", "So"),
                (f"<|python_start|><|python_end|>{''.join(OBJECTS)}", ""),
                (f"<|python_start|>[1] I will look.<|python_end|>{''.join(OBJECTS)}", "[1] I will look."),
            ]
        ),
    ],
)
def test_the_variants_that_models_write(name, completion, text):
    assert read(name, completion) == read(name, [completion]) == ("", text, CALLS)


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> b",
        "a\n</parameter>\nb\n<parameter=days>\nc",
        "a\n<parameter=other>\nb",
        "a\n<parameter=city>\nb",
        "use <parameter=days> here",
        "a\n</function>\nb",
    ],
)
def test_an_xml_value_may_spell_the_tags(value):
    completion = write_calls(PARSERS["qwen3_coder"], [{"name": "weather", "arguments": {"city": value, "days": 2}}])
    assert read("qwen3_coder", completion) == ("", "", [("weather", {"city": value, "days": 2})])


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r'"\u00e9\ud83d\ude00\/\b"', "é😀/\b"),
        (r"'\xe9\U0001f600\'\d\users'", "é😀'\\d\\users"),
        ('"""a "b" c"""', 'a "b" c'),
        (r'r"\n\""', r"\n\""),
        ("(1e3, -2, True, null, {3: ''},)", [1000.0, -2, True, None, {"3": ""}]),
    ],
)
def test_json_and_python_literals_become_json(literal, value):
    assert read("pythonic", f"[weather(city={literal})]") == ("", "", [("weather", {"city": value})])


@each_format
def test_a_malformed_call_comes_back_as_text(name):
    sample = SAMPLES[name]
    unknown = sample.replace("weather", "other")
    cut_short = [sample[:end] for end in range(sample.index("2") + 1)]
    for completion in (unknown, *cut_short, "[1] {a} <b> it's\n"):
        assert read(name, completion) == ("", completion, [])


@pytest.mark.parametrize(
    "arguments",
    ["[]", "7", '"a"', '{"a": NaN}', '{"a": {1}}', '{"a": "\\ud800"}', '{"a": f()}', '{"a":' * 2000 + "1" + "}" * 2000],
    ids=lambda text: text[:16],
)
def test_arguments_must_be_a_json_object(arguments):
    completion = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    assert read("hermes", [completion]) == ("", completion, [])


def test_long_numbers_and_bare_line_breaks_are_kept():
    completion = f'[TOOL_CALLS]weather[ARGS]{{"city": "a\nb", "days": {10**30 + 1}}}'
    assert read("mistral_args", completion)[2] == [("weather", {"city": "a\nb", "days": 10**30 + 1})]


def test_a_call_is_given_as_soon_as_it_is_whole():
    parser = OutputParser(None, PARSERS["hermes"], ToolUse(TOOLS))
    first = SAMPLES["hermes"].partition("\n<tool_call>")[0]
    assert parser.push(f"Hi {first[:-1]}", last=False) == ("", "Hi", (), ())
    assert [call.name for call in parser.push(">", last=False).calls] == ["weather"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '"7"\n', '"7"\n'),
        ({"type": "string", "format": "date"}, "2024", "2024"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, '"use strict"', '"use strict"'),
        ({"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}, '  """a\\n"""  # b', '  """a\\n"""  # b'),
        ({"type": "string", "pattern": "a"}, "'a'", "'a'"),
        ({"type": "string", "$comment": "a"}, "null", "null"),
        ({"type": ["string", "integer"]}, '"7"', '"7"'),
        ({"description": "anything"}, '"a"', '"a"'),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "integer"}, "many", "many"),
    ],
)
def test_the_schema_gives_xml_its_types(schema, text, value):
    tool = Tool("f", parameters={"properties": {"a": schema}, "$defs": {"word": {"type": "string"}}})
    completion = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert read("qwen3_coder", completion, tools=[tool])[2] == [("f", {"a": value})]


def test_reasoning():
    opened = THINK.after("<|assistant|><think>\n")
    assert read("hermes", "a\n\nb</think> c ", opened) == ("a\n\nb", "c ", [])
    assert read("hermes", "<think>a</thi", opened) == ("a</thi", "", [])
    assert read("hermes", f"<think>{SAMPLES['hermes']}</think>No.") == (SAMPLES["hermes"], "No.", [])
    assert read("hermes", " a <think>b</think>") == ("", " a <think>b</think>", [])
    assert THINK.after("<think>\n\n</think>\n\n") is None


@each_format
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.data())
def test_any_split_gives_the_same_result(name, data):
    sample = SAMPLES[name]
    words = [*re.findall(r"<[^<>]+>|\[[A-Z_]+\]|\w+|\W", sample), "<think>", "</think>", "\\", "'"]
    slices = st.tuples(st.integers(0, len(sample)), st.integers(0, len(sample))).map(lambda ends: sample[slice(*ends)])
    starts = st.integers(0, len(sample)).map(lambda end: sample[:end])
    completion = "".join(data.draw(st.lists(st.just(sample) | starts | slices | st.sampled_from(words), max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(completion)), max_size=8)))
    options = {"reasoning": THINK.after(data.draw(st.sampled_from(["", "", "<think>"]))), "parallel": len(cuts) != 1}
    options["stops"] = data.draw(st.lists(st.sampled_from(words), max_size=2)) if len(cuts) % 2 else ()
    whole = read(name, [completion], **options)
    assert read(name, completion, **options) == whole
    assert (
        read(name, [completion[start:end] for start, end in pairwise([0, *cuts, len(completion)])], **options) == whole
    )
    if not whole[2] and "think>" not in completion and not options["reasoning"].opened and not options["stops"]:
        assert whole == ("", completion, [])


@each_format
def test_stop_strings_cut_only_the_text(name):
    stops, sample = ["\n", '"', ",", "weather", "city"], SAMPLES[name]
    assert read(name, f"<think>a,\nb</think>\n\n{sample}\nSo, no", stops=stops) == ("a,\nb", "So", CALLS)
    assert read(name, f"So, {sample}", stops=stops) == ("", "So", [])
    malformed = sample.replace("weather", "other")
    assert read(name, malformed + sample, stops=["other"]) == ("", malformed.partition("other")[0], [])


def test_text_that_was_held_for_a_stop_string_comes_before_the_call():
    assert read("hermes", f"So{SAMPLES['hermes']}on", stops=["Soon"]) == ("", "Soon", CALLS)


@pytest.mark.parametrize(
    ("name", "opening", "piece"),
    [
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "', "word "),
        ("qwen3_coder", "<tool_call><function=weather><parameter=city>", "word "),
        ("hermes", "", " \n"),
        ("hermes", "a", " \n"),
        ("hermes", "<think>a", " \n"),
    ],
)
def test_a_piece_does_not_copy_the_text_that_is_held(name, opening, piece):
    parser = OutputParser(THINK, PARSERS[name], ToolUse(TOOLS))
    parser.push(opening + piece * 50_000, last=False)
    allocated = []
    tracemalloc.start()
    for _ in range(21):
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        parser.push(piece, last=False)
        allocated.append(tracemalloc.get_traced_memory()[1] - before)
    tracemalloc.stop()
    assert sorted(allocated)[10] < 5000


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e9, 1e9) | st.text(max_size=6)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner), max_leaves=4
)


@each_format
@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.text("a\"'\\\n <>/{}(),é", max_size=8), VALUES)
def test_any_arguments_survive(name, text, value):
    tool = Tool("f", parameters={"properties": {"from": {"type": "string"}, "-i": {"type": "array"}}})
    arguments = {"from": text, "-i": [value]}
    completion = write_calls(PARSERS[name], [{"name": "f", "arguments": arguments}])
    assert read(name, completion, tools=[tool]) == ("", "", [("f", arguments)])


@each_format
def test_calls_in_reasoning_count_only_if_the_completion_ends_with_them(name):
    def parse_reasoning(text, **use):
        whole, by_character = (read(name, pieces, THINK.after("<think>"), **use) for pieces in ([text], text))
        assert whole == by_character
        return whole

    marker = PARSERS[name].markers[0]
    calls = marker + SAMPLES[name].removeprefix(marker)
    assert parse_reasoning(f"Use {marker}?\n{calls}\n") == (f"Use {marker}?", "", CALLS)
    assert parse_reasoning(f"Hm. {calls}\n</think>\n") == ("Hm.", "", CALLS)
    assert parse_reasoning(f"Hm. {calls}", parallel=False) == ("Hm.", "", CALLS[:1])
    assert parse_reasoning(f"Hm. {calls}</think> No.") == (f"Hm. {calls}", "No.", [])
    assert parse_reasoning(f"Hm. {calls}</think>{calls}") == (f"Hm. {calls}", "", CALLS)
    for text in (f"{calls} or not", f"Hm. {calls[: calls.rindex('-now')]}"):
        assert parse_reasoning(text) == (text, "", [])
    assert parse_reasoning(calls, choice="required") == (calls, "", [])
