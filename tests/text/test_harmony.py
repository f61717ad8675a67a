"""Harmony, the format of gpt-oss: its parser, its grammars and its prompts."""

import json
import random
import re
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfire.chat.chat_format import OutputFormat
from splitfire.chat.reasoning import HARMONY_ANALYSIS
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.formats import HARMONY
from splitfire.grammar.constraints import Constraint
from splitfire.tokenizer.stops import StopMatcher, StopStrings
from support.tool_grammars import VARIED, Model
from support.tool_samples import CALLS, TOOLS, WEATHER_SCHEMA, check_deltas, parse

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = '{"city": "Huế", "days": 2}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}"
HEADERS = [
    "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.weather json<|message|>",
    "<|channel|>analysis to=functions.weather<|message|>",
    " to=functions.weather<|channel|>commentary json<|message|>",
    " to=functions.weather<|channel|>commentary <|constrain|>json<|message|>",
]
MALFORMED_HEADERS = [
    "<|channel|>commentary to=functions.weather<|channel|>commentary<|message|>",
    "<|channel|>commentary to=assistant<|channel|>analysis to=functions.weather code<|message|>",
    "<|channel|>commentary?? to=weather<|message|>",
    "<|channel|>commentary to=functions.weather json",
]


def new_parser(reasoning=HARMONY_ANALYSIS, stops=(), **use):
    parser = OutputFormat(reasoning, HARMONY, ToolUse(TOOLS, **use), {}).new_parser()
    parser.stops = StopMatcher(StopStrings(stops)) if stops else None
    return parser


def read(completion, **options):
    whole, by_character = (parse(new_parser(**options), pieces) for pieces in ([completion], completion))
    assert whole == by_character
    return whole


@pytest.mark.parametrize("header", HEADERS + MALFORMED_HEADERS)
def test_a_call_is_read_with_any_header(header):
    assert read(header + ARGUMENTS) == ("", "", CALLS[:1])
    assert read(f"{THOUGHT}{PREAMBLE}{header}{ARGUMENTS}<|call|>") == ("Hm.", "Wait.", CALLS[:1])


@pytest.mark.parametrize(
    ("completion", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL} a\n\nb ", "Hm.", " a\n\nb "),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}a<|end|>", "Hm.\nHm.", "Wait.\na"),
        (f"<|start|>assistant{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>{{}}", "Hm.", "{}"),
        (f"<|channel|>commentary{THOUGHT}<|channel|>commentary to=assistant{FINAL}a", "Hm.", "a"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}a", "Hm.", "a"),
        (f"<|channel|>We must answer.{NEXT}<|channel|>??<|message|>a", "We must answer.", "a"),
        (f"{THOUGHT}<|channel|>final No marker. " + "a" * 400, "Hm.", "No marker. " + "a" * 400),
        (f"<|channel|>analysis to=python code<|message|>1 + 1{NEXT}{FINAL}2", "1 + 1", "2"),
        (f"{FINAL}Write <|end|> or <|channel|>.", "", "Write <|end|> or <|channel|>."),
        (" No header.", "", " No header."),
    ],
)
def test_each_channel_goes_to_its_place(completion, reasoning, text):
    assert read(completion) == (reasoning, text, [])


def test_a_header_that_is_cut_off_is_no_text():
    for start, header in (("", "<|channel|>analysis<|message|>"), (THOUGHT, FINAL)):
        for end in range(len("<|channel|>"), len(header)):
            assert read(start + header[:end]) == ("Hm." * bool(start), "", [])


@pytest.mark.parametrize("call", [CALL[:-1], CALL.replace("weather", "other"), CALL.replace(ARGUMENTS, "[]")])
def test_a_call_that_the_client_cannot_run_comes_back_as_text(call):
    assert read(THOUGHT + call) == ("Hm.", call, [])
    assert read(THOUGHT + CALL, choice="none") == ("Hm.", CALL, [])


def test_stop_strings_cut_only_the_text():
    assert read(f"{THOUGHT}{FINAL}a.b", stops=[".", "final", "<|"]) == ("Hm.", "a", [])
    assert read(THOUGHT + PREAMBLE + CALL, stops=["\n", ",", "t.!"]) == ("Hm.", "Wait.", CALLS[:1])


def test_a_continued_answer_has_no_header():
    assert read(f" to={NEXT}{CALL}", reasoning=None) == ("", " to=", CALLS[:1])


def test_reasoning_text_and_long_arguments_arrive_as_they_are_written():
    parser, arguments = new_parser(), json.dumps({"city": "word " * 100})
    completion = (THOUGHT + PREAMBLE).replace(".", " and on" * 20) + CALL.replace(ARGUMENTS, arguments)
    parts = [parser.push(completion[at : at + 4], last=False) for at in range(0, len(completion), 4)]
    check_deltas(parts)
    pieces = [delta.arguments for part in parts for delta in part.call_deltas]
    assert "".join(pieces) == arguments and len(pieces) > 100
    assert max(len(part.reasoning + part.text) for part in parts) <= 5


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.data())
def test_any_split_gives_the_same_result(data):
    parts = [THOUGHT, PREAMBLE, FINAL, CALL, NEXT, "a" * 315, *re.findall(r"<[^<>]+>|\w+|\W", THOUGHT + CALL)]
    completion = "".join(data.draw(st.lists(st.sampled_from(parts[:6]) | st.sampled_from(parts), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(completion)), max_size=8)))
    options = {"stops": ["a.", "it"] * (len(cuts) % 2), "parallel": len(cuts) != 2}
    pieces = [completion[start:end] for start, end in pairwise([0, *cuts, len(completion)])]
    assert parse(new_parser(**options), pieces) == read(completion, **options)


@pytest.fixture(params=[True, False], ids=["special", "ordinary"])
def model(request):
    return Model("harmony", request.param, HARMONY_ANALYSIS)


def test_required_and_named_calls(model):
    required = model.form(TOOLS, HARMONY_ANALYSIS, choice="required").constrain(None)
    for header in HEADERS:
        assert model.accepts(required, header + ARGUMENTS) and model.accepts(required, THOUGHT + header + ARGUMENTS)
    assert model.accepts(required, CALL.replace("weather", "weather-now").replace(ARGUMENTS, "{}"))
    for wrong in (
        THOUGHT,
        f"{THOUGHT}{FINAL}a",
        THOUGHT * 2 + CALL,
        CALL.replace("2", '"2"'),
        CALL.replace("r <", "x <"),
    ):
        assert not model.accepts(required, wrong), wrong
    named = model.form(TOOLS, HARMONY_ANALYSIS, choice="required", only=["weather-now"]).constrain(None)
    assert not model.accepts(named, CALL)


def test_a_strict_tool_leaves_the_other_messages_free(model):
    assert model.form(TOOLS, HARMONY_ANALYSIS).constrain(None) is None
    tools = [Tool("weather", parameters=WEATHER_SCHEMA, strict=True)]
    strict, continued = (model.form(tools, each).constrain(None) for each in (HARMONY_ANALYSIS, None))
    for completion in (f"{FINAL}a < b", f"{THOUGHT}{PREAMBLE}{FINAL}", THOUGHT + PREAMBLE + CALL):
        assert model.accepts(strict, completion), completion
    assert not model.accepts(strict, THOUGHT + CALL.replace("2", "x"))
    assert model.accepts(continued, "a") and model.accepts(continued, f"a{NEXT}{CALL}")
    assert not model.accepts(continued, f"a{NEXT}{CALL.replace('2', 'x')}")


def test_a_constraint_holds_only_the_final_message(model):
    schema, answer = Constraint.json_schema({"const": {"a": 1}}, "schema"), '{"a": 1}'
    alone, beside_tools = (model.form(tools, HARMONY_ANALYSIS).constrain(schema) for tools in ([], TOOLS))
    for completion in (FINAL + answer, f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{answer}"):
        assert model.accepts(alone, completion) and model.accepts(beside_tools, completion)
    for wrong in (answer, f"{THOUGHT}{FINAL}a", PREAMBLE + FINAL + answer):
        assert not model.accepts(alone, wrong) and not model.accepts(beside_tools, wrong)
    assert model.accepts(beside_tools, THOUGHT + CALL) and not model.accepts(alone, THOUGHT + CALL)
    assert model.form([]).constrain(schema) is schema and model.accepts(model.form().constrain(schema), answer)


def test_whatever_the_grammar_allows_is_read_as_a_valid_call():
    model, rng = Model("harmony", True, HARMONY_ANALYSIS), random.Random(0)
    form = model.form([Tool("f", parameters=VARIED), Tool("f2")], HARMONY_ANALYSIS, choice="required")
    constraint = form.constrain(None)
    for _ in range(20):
        completion = model.random_completion(constraint, rng)
        _, text, [(name, arguments)] = parse(form.new_parser(), [completion])
        assert not text, completion
        jsonschema.validate(arguments, VARIED if name == "f" else {"const": {}})
