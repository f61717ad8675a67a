"""Arguments in the formats that are not JSON: what a schema says of each one, and what its text means."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from splitfire.chat.tools.calls import Schema
from splitfire.chat.tools.literals import parse_literal
from splitfire.grammar.schemas import target_of

_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_MAY_BE_SCALAR = re.compile(r"[-+.\deE\s]*|(?i:true|false|null|none)\s*")
_MAX_REFERENCES = 8
_UNIONS = ("anyOf", "oneOf")
# A grammar can apply these only to JSON, so it writes such a string in quotes.
_QUOTING_KEYWORDS = {"pattern", "format", "allOf", "not", "if", *_UNIONS}
_STRING_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", *_QUOTING_KEYWORDS}


def resolve(schema: Any, root: Schema) -> Schema:
    """Follows references within `root`. The schema is the client's, so anything may be amiss: that gives {}."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        if not isinstance(target := target_of(reference, root), Mapping):
            break
        schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
    return {}


def properties(root: Schema) -> Mapping[str, Any]:
    listed = resolve(root, root).get("properties")
    return listed if isinstance(listed, Mapping) else {}


class PlainString(NamedTuple):
    """A parameter that a grammar writes as XML's models do, without quotes."""

    schema: Schema
    nullable: bool


def plain_string(schema: Any, root: Schema) -> PlainString | None:
    if not schema:
        return PlainString({}, nullable=False)
    own = resolve(schema, root)
    options = _options(own, root)
    others = [option for option in options if _declared(option) != {"null"}]
    nullable = len(others) < len(options)
    if len(others) == 1 and len(own.keys() & _STRING_KEYWORDS) == 1:  # a union, and nothing beside it
        own = others[0]
    if _declared(own) - {"null"} != {"string"} or own.keys() & _QUOTING_KEYWORDS:
        return None
    listed = [own["const"]] if "const" in own else own.get("enum")
    return PlainString(own, nullable or ("null" in _declared(own) and (not isinstance(listed, list) or None in listed)))


class ParameterType:
    """What a tool's schema says of one argument of an XML call. XML has no quotes, so only this can tell 7 from "7"."""

    def __init__(self, key: str, root: Schema, *, constrained: bool) -> None:
        """`constrained` says that a grammar wrote the argument."""
        schema = properties(root).get(key)
        own, plain = resolve(schema, root), plain_string(schema, root)
        self._types = _types(own).union(*(_types(option) or {"any"} for option in _options(own, root))) or {"any"}
        self._always_string = bool(plain and schema and not plain.nullable)
        self._always_json = constrained and not plain

    def is_literal(self, first_character: str) -> bool:
        """Returns whether a value that starts so is meant as JSON, whatever follows."""
        return self._always_json or (first_character in ("[", "{") and not self._types & {"string", "any"})

    def is_string(self, start: str) -> bool:
        """Returns whether a long value that starts so is a string, whatever follows."""
        if self._always_string:
            return True
        if self._always_json or _MAY_BE_SCALAR.fullmatch(start := start.lstrip()):
            return False
        if start[0] in "[({" and self._types & {"array", "object", "any"}:
            return False
        return bool(self._types & {"string", "any"})

    def parse(self, text: str) -> Any:
        """Returns the value of a whole argument. Text that fits none of the types stays a string."""
        if self._always_string:
            return text
        try:
            value = parse_literal(text)
        except ValueError:
            return text
        if self._always_json:
            return value
        if isinstance(value, str):  # its quotes, escapes and comments are a part of it
            return text if self._types & {"string", "any"} else value
        return text if "string" in self._types and not self._types & {"any", *_TYPE_NAMES[type(value)]} else value


def _options(schema: Schema, root: Schema) -> list[Schema]:
    unions = [schema[keyword] for keyword in _UNIONS if isinstance(schema.get(keyword), list)]
    return [resolve(option, root) for union in unions for option in union]


def _declared(schema: Schema) -> set[str]:
    declared = schema.get("type")
    return {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}


def _types(schema: Schema) -> set[str]:
    values = listed if isinstance(listed := schema.get("enum"), list) else []
    return _declared(schema).union(*(_TYPE_NAMES[type(value)] for value in values))
