"""Each format's grammar, run by llguidance on a vocabulary of bytes and markers."""

import random

import jsonschema
import pytest

from splitfire.chat.reasoning import find_reasoning
from splitfire.chat.tools.calls import Tool
from splitfire.chat.tools.writing import write_calls
from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint
from support.tool_grammars import THINK, VARIED, Model
from support.tool_samples import SAMPLES, TOOLS, WEATHER_SCHEMA, parse


@pytest.fixture(params=[(name, special) for name in SAMPLES for special in (False, True)], ids=str)
def model(request):
    return Model(*request.param)


def test_required_and_named_calls(model):
    sample = SAMPLES[model.name]
    required = model.form(choice="required").constrain(None)
    assert model.accepts(required, sample)
    for wrong in ("", "Hi", sample.replace("2", '"2"'), sample.replace("city", "town"), sample.replace("-now", "-x")):
        assert not model.accepts(required, wrong), wrong
    assert not model.accepts(model.form(choice="required", parallel=False).constrain(None), sample)
    assert not model.accepts(model.form(choice="required", only=["weather"]).constrain(None), sample)


def test_whatever_the_grammar_allows_is_read_as_valid_calls(model):
    form, rng = model.form([Tool("f", parameters=VARIED), Tool("f2")], choice="required"), random.Random(0)
    constraint, seen = form.constrain(None), set()
    while not seen >= VARIED["properties"].keys():
        completion = model.random_completion(constraint, rng)
        _, text, calls = parse(form.new_parser(), [completion])
        assert calls and not text, completion
        for name, arguments in calls:
            jsonschema.validate(arguments, VARIED if name == "f" else {"const": {}})
            seen |= arguments.keys()


def test_a_strict_tool_leaves_text_free(model):
    assert model.form().constrain(None) is None
    sample = SAMPLES[model.name]
    strict = model.form([Tool("weather", parameters=WEATHER_SCHEMA, strict=True), TOOLS[1]], THINK).constrain(None)
    marked = sample if model.format.writes_marker else model.format.markers[0] + sample
    for completion in ("", "a < b [c]", sample, f"Well.\n{marked}", f"<think>a</think>\n\n{sample}"):
        assert model.accepts(strict, completion), completion
        assert "2" not in completion or not model.accepts(strict, completion.replace("2", "x"))


def written(model, arguments):
    return write_calls(model.format, [{"name": "f", "arguments": arguments}])


def test_a_tool_that_is_not_strict_takes_any_arguments_beside_a_strict_one(model):
    loose = Tool("f", parameters={"properties": {"path": {"type": "string"}, "text": {"type": "string"}}})
    form = model.form([loose, Tool("g", strict=True)])
    for arguments in ({}, {"text": "a\nb", "path": "c"}, {"other-key": [1], "on": True, "path": "c"}):
        assert model.accepts(form.constrain(None), completion := written(model, arguments))
        assert parse(form.new_parser(), [completion])[2] == [("f", arguments)]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$ref": "#n"}}, "$defs": {"b": {"$anchor": "n", "type": "integer"}}},
        {"$id": "urn:x:y", "properties": {"a": {"$ref": "urn:x:y#/$defs/b"}}, "$defs": {"b": {"type": "integer"}}},
        {"properties": {"a": {"type": "integer"}}, "required": ["unlisted"]},
    ],
)
def test_a_schema_keeps_its_meaning_among_others(model, schema):
    other = {"properties": {"a": {"$ref": "#n"}}, "$defs": {"b": {"$anchor": "n", "type": "array"}}}
    tools = [Tool("e", parameters=other), Tool("f", parameters=schema), Tool("g", parameters=other)]
    constraint = model.form(tools, choice="required").constrain(None)
    rest = dict.fromkeys(schema.get("required", ()), "x")
    assert [model.accepts(constraint, written(model, {"a": value} | rest)) for value in (1, [])] == [True, False]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}, '"use strict"', '"use strict"'),
        ({"type": ["string", "null"], "minLength": 9}, "null", None),
        ({"type": "string", "pattern": "x"}, '"x </parameter> y"', "x </parameter> y"),
    ],
)
def test_xml_has_quotes_only_where_a_grammar_needs_them(schema, text, value):
    model = Model("qwen3_coder", False)
    form = model.form([Tool("f", parameters={"properties": {"a": schema}})], choice="required")
    assert model.accepts(form.constrain(None), completion := written(model, {"a": text}))
    assert parse(form.new_parser(), [completion])[2] == [("f", {"a": value})]


def test_a_constraint_applies_after_the_reasoning_and_beside_tools(model):
    schema = Constraint.json_schema(
        {"properties": {"name": {"enum": ["a"]}}, "required": ["name"], "type": "object"}, ""
    )
    answer, sample = '{"name": "a"}', SAMPLES[model.name]
    assert model.form([]).constrain(schema) is schema
    opened = model.form([], THINK.after("<think>")).constrain(schema)
    assert model.accepts(opened, f"a < b\n</think>\n\n{answer}") and model.accepts(opened, f"</think>{answer}")
    assert not model.accepts(opened, answer) and not model.accepts(opened, "a</think>b")
    either = model.form(reasoning=THINK).constrain(schema)
    for completion in (answer, sample, f"<think>a</think>{answer}", f"<think>a</think>{sample}"):
        assert model.accepts(either, completion), completion
    assert not model.accepts(either, "Hi")


@pytest.mark.parametrize("first", ["Here is", "Here's"])
@pytest.mark.parametrize("second", ["Here is", "Here's"])
def test_a_constraint_applies_after_either_spelling_of_granites_reasoning(model, first, second):
    schema = Constraint.json_schema({"type": "integer"}, "")
    constraint = model.form([], find_reasoning("", "granite")).constrain(schema)
    thought = f"{first} my thought process:\nHm.\n{second} my response:\n"
    assert model.accepts(constraint, f"{thought}7")
    assert not model.accepts(constraint, f"{thought}So. Here is my response:\n7")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a>b": {}}}, "cannot write"),
        ({"required": "a"}, "required list"),
        ({"properties": {"a": {"type": "string", "enum": [1]}}}, "enum"),
        ({"properties": {"a": {"type": "string", "maxLength": "1})/"}}}, "length"),
        ({"properties": {f"a{at}": {"$ref": "#"} for at in range(3000)}}, "too large"),
    ],
)
def test_what_xml_cannot_be_held_to_is_refused(schema, cause):
    with pytest.raises(RequestError, match=cause):
        Model("qwen3_coder", False).form([Tool("f", parameters=schema)], choice="required").constrain(None)


def test_a_keyword_that_cannot_be_enforced_is_named_and_is_an_error_only_in_a_strict_tool(model):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    form = model.form([Tool("f", parameters=schema), Tool("g", strict=True)], choice="required")
    assert form.constrain(None).unenforced == ("uniqueItems",)
    assert model.accepts(form.constrain(None), written(model, {"a": [1, 1]}))
    content = Constraint.json_schema({"not": {"const": 1}}, "schema")
    assert model.form([Tool("f", parameters=schema)], THINK).constrain(content).unenforced == ("not",)
    with pytest.raises(RequestError, match=r"in tools, f is strict.*uniqueItems"):
        model.form([Tool("f", parameters=schema, strict=True)]).constrain(None)


def test_an_optional_parameter_that_allows_nothing_is_never_written(model):
    schema = {"properties": {"a": {"not": {}}, "b": {"type": "integer"}, "c": False}}
    constraint = model.form([Tool("f", parameters=schema, strict=True)], choice="required").constrain(None)
    assert [model.accepts(constraint, written(model, {key: 1})) for key in "abc"] == [False, True, False]


def test_xml_cannot_be_held_to_a_union_of_parameters():
    model, schema = Model("qwen3_coder", False), {"anyOf": [{"required": ["a"]}]}
    constraint = model.form([Tool("f", parameters=schema)], choice="required").constrain(None)
    assert constraint.unenforced == ("anyOf",) and model.accepts(constraint, written(model, {"a": "x"}))
    with pytest.raises(RequestError, match="cannot be enforced: anyOf"):
        model.form([Tool("f", parameters=schema, strict=True)]).constrain(None)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("name", "completion"),
    [
        ("qwen3_coder", "Listing.\n\n" + SAMPLES["qwen3_coder"].removeprefix("<tool_call>\n")),
        ("llama3_json", SAMPLES["pythonic"]),
        ("llama3_json", f"[{SAMPLES['llama3_json'].replace(';', ',')}]"),
        ("llama3_json", f"<|python_start|>So.<|python_end|>{SAMPLES['llama3_json'].replace('; ', '')}"),
        ("pythonic", SAMPLES["llama3_json"]),
    ],
)
def test_a_strict_tool_is_held_to_its_schema_in_a_variant_too(name, completion, special):
    model = Model(name, special)
    strict = model.form([Tool("weather", parameters=WEATHER_SCHEMA, strict=True), TOOLS[1]]).constrain(None)
    assert model.accepts(strict, completion) and not model.accepts(strict, completion.replace("2", '"x"'))
