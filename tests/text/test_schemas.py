"""What pydantic and zod emit is accepted, and completions satisfy every keyword that is not named as unenforced."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from splitfire.errors import RequestError
from splitfire.grammar.check import compile_error
from splitfire.grammar.constraints import Constraint
from splitfire.grammar.schemas import map_schemas
from support.cluster import FULL

BYTES = LLTokenizer("byte")
COMPLETIONS = 100 if FULL else 10


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "dark blue (c++)"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    value: int = 0


class Branch(BaseModel):
    kind: Literal["branch", "fork"] = "branch"
    child: "Tree | None" = Field(None, deprecated=True)


Tree = Annotated[Leaf | Branch, Field(discriminator="kind")]
Branch.model_rebuild()

# Types whose schema says all that pydantic checks.
PARSED = [
    *(bool, bytes, Any, Colour, Path, Tree, Leaf | None, tuple[()], tuple[int, str], list[Tree]),
    *(uuid.UUID, pydantic.UUID1, pydantic.UUID4, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes),
    *(datetime.date, datetime.datetime, ipaddress.IPv4Address, ipaddress.IPv6Address, pydantic.IPvAnyAddress),
    *(dict[Colour, int], dict[Literal["a", "b"], bool], dict[pydantic.UUID4, int], dict[str, list[int]]),
    dict[Annotated[str, Field(min_length=2, max_length=3)], int],
    Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    Annotated[set[int], Field(max_length=1)],
    Annotated[int, Field(ge=0, lt=2**64, multiple_of=5)],
    Annotated[float, Field(gt=1e-9, lt=1e30)],
    Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)(?=.*[A-Z])(?!\.)\w{4,8}\Z"))],
]
OTHER_TYPES = {
    **dict.fromkeys((Decimal, complex, datetime.time, datetime.timedelta, pydantic.HttpUrl, pydantic.ByteSize), ()),
    Fraction: (),
    **dict.fromkeys((set[str], frozenset[Colour]), ("uniqueItems",)),
    **dict.fromkeys((ipaddress.IPv4Network, pydantic.FilePath, pydantic.PostgresDsn, re.Pattern), ("format",)),
    pydantic.Json[int]: ("contentSchema",),
    dict[datetime.date, int]: ("propertyNames",),
    dict[Annotated[str, Field(pattern="^a", max_length=3)], int]: ("propertyNames",),
    Annotated[dict[str, int], Field(min_length=2)]: ("minProperties",),
}


def text(pattern, **others):
    return {"type": "string", "pattern": pattern, **others}


def record(names, **others):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "number"}, **others}


def tagged(value, required=("k",)):
    return {"type": "object", "properties": {"k": {"const": value}}, "required": list(required)}


# The shapes that zod and other releases of pydantic emit, and then some that people write.
SHAPES = [
    (record({"type": "string"}), ()),
    (record({"type": "string", "enum": ["a", "b"]}, required=["a", "b"]), ()),
    (record({"enum": ["a", "b.", "c"]}, minProperties=1, maxProperties=2), ()),
    (record(text(r"^-?\d+$")), ()),
    (record(text("^(?=.*a)[a-c]+$")), ("propertyNames",)),
    ({"type": "array", "items": {"anyOf": [{"not": {}}, {"type": "boolean"}]}}, ()),
    (text("^[cC][0-9a-z]{6,}$", format="cuid"), ()),
    ({"type": "string", "format": "ends_with", "allOf": [{"pattern": r"^a\-"}, {"pattern": "[b-z]$"}]}, ()),
    (text(r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$", format="email"), ()),
    ({"type": "string", "format": "jwt"}, ("format",)),
    ({"type": "integer", "format": "int64"}, ()),
    (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ()),
    (text(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"), ("pattern",)),
    (text(r"^(a|b)\1\b"), ("pattern",)),
    ({"oneOf": [tagged("a"), tagged("b", ()), {"type": "null"}, {"enum": [1, "a"]}, {"const": True}]}, ()),
    ({"oneOf": [tagged("a", ()), tagged("b", ())]}, ("oneOf",)),
    ({"oneOf": [tagged(1), tagged(1.0)]}, ("oneOf",)),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ("oneOf",)),
    ({"type": "object", "properties": {"a": {}, "b": {}}, "maxProperties": 1, "additionalProperties": False}, ()),
    ({"type": "object", "properties": {"a": {}, "b": {}}, "maxProperties": 1}, ("maxProperties",)),
    ({"type": "object", "patternProperties": {r"\bx": {"type": "null"}}}, ("patternProperties",)),
    ({"type": "integer", "not": {"const": 1}, "if": {"minimum": 3}, "then": {"maximum": 5}}, ("if", "not", "then")),
    ({"type": "object", "properties": {"not": {"const": {"uniqueItems": True}}}, "example": {"if": 1}}, ()),
    ({"type": "null", "$defs": {"unused": {"uniqueItems": True}}}, ()),
]


def random_completion(grammar, rng):
    """Samples allowed bytes at random, and leans towards those that end a value, more so as the text grows."""
    matcher, data = LLMatcher(BYTES, grammar, log_level=0), bytearray()
    while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3)):
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256]).tolist()
        assert not matcher.is_error() and len(data) < 5000, matcher.get_error() or data
        if not allowed:
            break
        chance = 0.2 + len(data) / 200 if len(allowed) < 40 else 0.1  # in a string, most closers close nothing
        closers = [byte for byte in b'"]},' if byte in allowed and rng.random() < chance]
        data.append(closers[0] if closers else rng.choice([byte for byte in allowed if byte < 128] or allowed))
        matcher.consume_token(data[-1])
    return data.decode()


def check(schema, unenforced):
    """Returns random completions of a schema, having checked them against all its keywords but `unenforced`."""
    constraint = Constraint.json_schema(schema, "schema")
    assert (constraint.unenforced, compile_error(constraint.grammar)) == (unenforced, "")
    if unenforced:
        with pytest.raises(RequestError, match=f"cannot be enforced: {', '.join(unenforced)}"):
            Constraint.json_schema(schema, "schema", strict=True)
    else:
        assert Constraint.json_schema(schema, "schema", strict=True) == constraint

    def without_unenforced(part):
        for keyword in part.keys() & unenforced:
            value = part.pop(keyword)
            part |= {"anyOf": value} if keyword == "oneOf" else {}

    kind = jsonschema.validators.validator_for(schema)
    validator = kind(map_schemas(schema, without_unenforced), format_checker=kind.FORMAT_CHECKER)
    rng = random.Random(0)
    completions = [random_completion(constraint.grammar, rng) for _ in range(COMPLETIONS)]
    for completion in completions:
        validator.validate(json.loads(completion))
    return completions


def model_of(kind):
    return pydantic.create_model("Answer", value=(kind, ...), __config__=pydantic.ConfigDict(extra="forbid"))


@pytest.mark.parametrize("kind", PARSED, ids=str)
def test_pydantic_parses_every_completion(kind):
    model = model_of(kind)
    for completion in check(model.model_json_schema(), ()):
        model.model_validate_json(completion)


@pytest.mark.parametrize("kind", OTHER_TYPES, ids=str)
def test_pydantics_other_types_are_accepted(kind):
    check(model_of(kind).model_json_schema(), OTHER_TYPES[kind])


@pytest.mark.parametrize(("schema", "unenforced"), SHAPES, ids=str)
def test_other_shapes_are_accepted(schema, unenforced):
    check(schema, unenforced)


def test_the_clients_schema_is_not_changed():
    schema = record(text("^a"), uniqueItems=True)
    Constraint.json_schema(schema, "schema")
    assert schema == record(text("^a"), uniqueItems=True)


def test_a_malformed_schema_is_left_for_llguidance_to_refuse():
    rng = random.Random(0)
    keywords = ["$ref", "type", "enum", "const", "format", "pattern", "required", "properties", "patternProperties"]
    keywords += ["propertyNames", "propertyName", "discriminator", "oneOf", "allOf", "not", "minProperties", "maxItems"]
    scalars = [None, True, 2, 0.5, "", "#", "#/oneOf/0", "#/oneOf/\u00b2", "object", "string", "uuid4", "(?!a", "a**"]

    def value(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(scalars)
        parts = [value(depth - 1) for _ in range(rng.randint(0, 4))]
        return parts if rng.random() < 0.4 else {rng.choice(keywords): part for part in parts}

    for _ in range(20_000 if FULL else 2000):
        schema = {keyword: value(3) for keyword in rng.sample(keywords, 4)}
        assert set(Constraint.json_schema(schema, "schema").unenforced) <= {*keywords, "additionalProperties"}


def random_pattern(rng, depth=0):
    def item():
        if depth < 2 and rng.random() < 0.25:
            return f"{rng.choice(['(', '(?:', '(?=', '(?!'])}{random_pattern(rng, depth + 1)})"
        if rng.random() < 0.1:
            return rng.choice(["^", "$", r"\b", "(?<!a)"])
        return rng.choice(["a", "b", r"\.", "[ab]", "[^a]", "."]) + rng.choice(["", "", "", "*", "?", "{,2}"])

    def branch():
        leads = [f"(?{rng.choice('=!!')}{rng.choice(['', '.*'])}{item()}{rng.choice(['', 'a', '$'])})"] * (not depth)
        return rng.choice(["", "^", "^" + "".join(leads)]) + "".join(item() for _ in range(rng.randint(1, 3)))

    return "|".join(branch() + rng.choice(["", "$"]) for _ in range(rng.choice([1, 1, 1, 2])))


def test_a_pattern_allows_what_pythons_does_and_more_only_if_it_is_named():
    rng, exact_lookaheads = random.Random(0), 0
    strings = ["".join(each) for length in range(4) for each in itertools.product("ab.", repeat=length)]
    for _ in range(3000 if FULL else 300):
        pattern = random_pattern(rng)
        if not (expected := {each for each in strings if re.search(pattern, each)}):
            continue
        constraint = Constraint.json_schema(text(pattern), "schema")
        matcher = LLMatcher(BYTES, constraint.grammar, log_level=0)
        assert not matcher.is_error(), (pattern, matcher.get_error())
        allowed = {each for each in strings if matcher.validate_tokens(list(f'"{each}"'.encode())) == len(each) + 2}
        assert allowed >= expected if constraint.unenforced else allowed == expected, pattern
        exact_lookaheads += "(?!" in pattern and not constraint.unenforced
    assert exact_lookaheads >= 3


@pytest.mark.parametrize(("pattern", "value"), [(r"^[^[\]]+$", "a"), ("^[[]{a}$", "[{a}"), (r"^\<[^]\>$", "<\n>")])
def test_javascripts_spellings_are_understood(pattern, value):
    matcher = LLMatcher(BYTES, Constraint.json_schema(text(pattern), "schema", strict=True).grammar)
    assert matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()
