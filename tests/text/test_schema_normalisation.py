"""A schema's dates, times and numbers are those that a validator takes."""

import json

import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher, LLTokenizer

from splitfire.grammar.constraints import Constraint

YEARS = ("0000", "0001", "0400", "1900", "1996", "2000", "2023", "2024")
DATES = [f"{year}-{day}" for year in YEARS for day in ("01-31", "02-09", "02-28", "02-29", "02-30", "04-31", "12-29")]
TIMES = ["00:00:00Z", "23:59:59.5+01:00", "12:30:60Z", "24:00:00Z", "12:30:00"]
SAMPLES = {"date": DATES, "time": TIMES, "date-time": [f"{date}T{time}" for date in DATES[-14:] for time in TIMES]}


def allowed(schema, values):
    matcher = LLMatcher(LLTokenizer("byte"), Constraint.json_schema(schema, "schema").grammar)
    assert not matcher.is_error(), matcher.get_error()
    texts = [list(json.dumps(value).encode()) for value in values]
    return [value for value, text in zip(values, texts, strict=True) if matcher.validate_tokens(text) == len(text)]


@pytest.mark.parametrize("name", SAMPLES)
def test_formats_agree_with_a_validator(name):
    own = {"type": ["string", "null"], "format": name, "pattern": "^[0-9]"}
    schema = {"properties": {"default": {"items": {"$ref": "#/$defs/enum"}}}, "$defs": {"enum": own}}
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    values = [{"default": [each]} for each in (*SAMPLES[name], None)]
    valid = list(filter(validator.is_valid, values))
    assert allowed(schema, values) == valid and 1 < len(valid) < len(values)


def test_data_that_looks_like_a_schema_stays_as_it_is():
    assert allowed({"const": {"format": "date"}}, [{"format": "date"}])


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_beyond_a_doubles_integers_move_inward(kind):
    edge = (1 << 53) - 1
    values = [-edge - 2, -edge, 0, edge, edge + 2]
    assert allowed({"type": kind, "minimum": -(1 << 63), "maximum": 1e20}, values) == allowed(
        {"enum": values[1:4]}, values
    )
