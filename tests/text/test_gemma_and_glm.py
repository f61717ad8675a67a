"""What is particular to the calls and the reasoning of Gemma 4, GLM and Granite."""

import random
from itertools import product

import jsonschema
import pytest

from splitfire.chat.output_parser import OutputParser
from splitfire.chat.reasoning import find_reasoning
from splitfire.chat.tools.calls import Tool, ToolUse
from splitfire.chat.tools.formats import PARSERS
from splitfire.chat.tools.writing import write_calls
from splitfire.errors import RequestError
from splitfire.grammar.constraints import Constraint
from support.tool_grammars import Model
from support.tool_samples import CALLS, SAMPLES, TOOLS, parse

CHANNEL = find_reasoning("<|channel>")
GLM_45 = find_reasoning(r"{{ '\n<think></think>' }}")
THOUGHT = "<|channel>thought\nHm.\n<channel|>"


def read(name, completion, reasoning=None, tools=TOOLS):
    whole, by_character = (
        parse(OutputParser(reasoning, PARSERS[name], ToolUse(tools)), pieces) for pieces in ([completion], completion)
    )
    assert whole == by_character
    return whole


def gemma(arguments):
    """Spells a call of f. A backtick stands for Gemma's quote."""
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("`", '<|"|>')


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ('{a:`"x", \\n}\n<tool_call|>`,b:``}', {"a": '"x", \\n}\n<tool_call|>', "b": ""}),
        ("{a:{b:[1,-2.5e1,true,null,None,[],{}]}}", {"a": {"b": [1, -25.0, True, None, None, [], {}]}}),
        ("{ `a:b`: 1, \"c\": \"d\\n\",\n 'e' : 'f', g h: 2, }", {"a:b": 1, "c": "d\n", "e": "f", "g h": 2}),
        ("{a:New York,b:[c,d]}", {"a": "New York", "b": ["c", "d"]}),
    ],
)
def test_gemmas_values_become_json(arguments, value):
    assert read("gemma4", gemma(arguments), tools=[Tool("f")]) == ("", "", [("f", value)])


@pytest.mark.parametrize("arguments", ["{a:}", "{a}", "{:1}", "{a:`b}", "{a:1", "{a:" + "[" * 300 + "]" * 300 + "}"])
def test_gemmas_malformed_arguments_are_text(arguments):
    assert read("gemma4", gemma(arguments), tools=[Tool("f")]) == ("", gemma(arguments), [])


def test_gemmas_thought_channel():
    on, off, opened = map(CHANNEL.after, ("<|turn>model\n", "<|channel>thought\n<channel|>", "<|channel>thought\n"))
    assert read("gemma4", f"{THOUGHT}a", on) == ("Hm.", "a", [])
    assert read("gemma4", "thought so<channel|>a", opened) == ("thought so", "a", [])
    assert read("gemma4", f"<|channel>thought\nHm.{SAMPLES['gemma4']}", on) == ("Hm.", "", CALLS)
    assert read("gemma4", f"{THOUGHT}a{THOUGHT}b", on) == ("Hm.\nHm.", "ab", [])
    for completion in (
        "a<channel|>",
        "<channel|>a",
        "<|channel>thought\n<channel|>a",
        "a<|channel>thought\n<channel|>",
    ):
        assert read("gemma4", completion, off) == ("", "a", [])
    assert read("gemma4", "a <|channel> <channel|> b", off) == ("", "a <|channel> <channel|> b", [])


@pytest.mark.parametrize("special", [True, False])
def test_a_constraint_allows_the_reasoning_as_the_model_opens_it(special):
    schema = Constraint.json_schema({"const": 1}, "schema")
    for name, reasoning, block in (("gemma4", CHANNEL, THOUGHT), ("glm45", GLM_45, "\n<think>Hm.</think>\n")):
        model = Model(name, special, reasoning)
        on, off = (model.form([], reasoning.after(end)).constrain(schema) for end in ("", reasoning.closing))
        assert model.accepts(on, block + "1") and model.accepts(on, "1") and not model.accepts(on, block + "2")
        assert model.accepts(off, "1") and not model.accepts(off, block + "1")
        strict = model.form([Tool("weather-now", strict=True), TOOLS[0]], reasoning).constrain(None)
        assert model.accepts(strict, f"{block}So.\n{SAMPLES[name]}") and model.accepts(strict, "\nSo.")


NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
PETS = [{"type": "object", "properties": {"kind": {"const": kind}, kind: {"type": "boolean"}}} for kind in ("a", "b")]
SHAPES = [
    ({"type": "string", "minLength": 1, "maxLength": 2}, ['`"`', "`é\n`"], ["``", "`abc`", '"a"', "1"]),
    ({"type": ["integer", "string", "null"], "minimum": 2, "maxLength": 1}, ["2", "`a`", "null"], ["1", "true"]),
    ({"enum": ["a", "ab", 1, {"k": "v"}]}, ["`a`", "`ab`", "1", "{k:`v`}"], ["`b`", "2"]),
    ({"type": "string", "pattern": "^a+$", "maxLength": 3}, ['"aa"'], ['"b"', "`b`"]),
    ({"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 2}, ["[`a`]", "[`a`,`a`]"], ["[]", "[1]"]),
    ({"$ref": "#/$defs/node"}, ["{}", "{next:{next:null}}"], ["{next:1}", "{other:null}"]),
    (
        {"properties": {"b": {"const": 1}, "A:": {"const": 2}}, "required": ["b"]},
        ["{b:1}", "{`A:`:2,b:1}"],
        ["{}", "{b:1,b:1}"],
    ),
    (
        {"properties": {"b": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
        ["{b:1,bc:true,d e:false}", "{c:true}"],
        ["{b:true}", "{c:1}"],
    ),
    ({"oneOf": PETS, "discriminator": {"propertyName": "kind"}}, ["{a:true,kind:`a`}", "{kind:`b`}"], ["{a:true}"]),
    ({"anyOf": [PETS[0], {"type": "object", "minProperties": 1, "additionalProperties": {"const": 1}}]}, [], ["{c:2}"]),
]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(("schema", "valid", "invalid"), SHAPES)
def test_gemmas_grammar_holds_nested_values_to_their_schema(schema, valid, invalid, special):
    whole = {"properties": {"v": schema}, "required": ["v"], "$defs": {"node": NODE}}
    model, rng = Model("gemma4", special), random.Random(0)
    form = model.form([Tool("f", parameters=whole)], choice="required", parallel=False)
    constraint = form.constrain(None)
    for value in valid + invalid:
        assert model.accepts(constraint, gemma(f"{{v:{value}}}")) == (value in valid), value
    for _ in range(5):
        [(_, arguments)] = parse(form.new_parser(), [model.random_completion(constraint, rng)])[2]
        jsonschema.validate(arguments, whole)


def test_gemma_is_held_to_json_where_parameters_depend_on_each_other():
    schema, model = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, Model("gemma4", True)
    constraint = model.form([Tool("f", parameters=schema, strict=True)], choice="required").constrain(None)
    assert model.accepts(constraint, gemma('{"b": 1}')) and not model.accepts(constraint, gemma("{}"))


@pytest.mark.parametrize(
    "value", [" a\n", "\n", "7", "a</arg_value> b", "<arg_key>b</arg_key></tool_call>", "long\n" * 30]
)
@pytest.mark.parametrize("name", ["glm45", "glm47"])
def test_a_glm_string_comes_back_as_it_was_written(name, value):
    completion = write_calls(PARSERS[name], [{"name": "weather", "arguments": {"city": value, "days": 2}}])
    for parser in ("glm45", "glm47"):
        assert read(parser, completion) == ("", "", [("weather", {"city": value, "days": 2})])


def test_a_glm_call_is_whole_only_with_its_closing_tag():
    first = SAMPLES["glm47"].partition("</tool_call>")[0]
    for completion in (first, first.partition("<arg_key>days")[0], "<tool_call>weather"):
        assert read("glm47", completion) == ("", completion, [])


def test_a_parameter_that_glm_cannot_write_is_refused():
    with pytest.raises(RequestError, match="which the glm47 format cannot write"):
        Model("glm47", False).form([Tool("f", parameters={"required": ["a<b"]})], choice="required").constrain(None)


def test_glms_line_break_before_an_answer_is_dropped():
    assert read("glm45", "\n<think>Hm.</think>\nSo.", GLM_45.after("<|assistant|>")) == ("Hm.", "So.", [])
    assert read("glm45", "\nSo.", GLM_45.after("\n<think></think>")) == ("", "So.", [])


def test_granites_two_ways_to_think():
    older, newer = find_reasoning("", "granite"), find_reasoning("<think></think> <response></response>", "granite")
    for first, second in product(("Here is", "Here's"), repeat=2):
        completion = f"{first} my thought process:\nHm.\n{second} my response:\nSo."
        assert read("granite", completion, older) == ("Hm.", "So.", [])
    assert read("granite", "Here is my plan.", older) == ("", "Here is my plan.", [])
    answer = "<response>a</response>b</response>"
    assert read("granite", f"<think>Hm.</think>{answer}", newer) == ("Hm.", "a</response>b", [])
    assert read("granite", answer, newer) == ("", answer, [])
