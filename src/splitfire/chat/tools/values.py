"""Arguments in the formats that are not JSON: what a schema says of each one, and what its text means."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from splitfire.chat.tools.calls import Schema

_TYPE_NAMES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_JSON_NAMES = {"true": True, "false": False, "null": None}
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
        target: Any = root
        document, _, place = reference.partition("#")
        for key in place.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        if not isinstance(target, Mapping) or document not in ("", root.get("$id")) or place[:1] not in ("", "/"):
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


def from_text(text: str, key: str, root: Schema, *, held: bool) -> Any:
    """Parses the value of an XML tool call's argument by its schema.

    XML has no quotes, so only the schema can tell 7 from "7". `held` says that a grammar wrote the text.
    """
    schema = properties(root).get(key)
    own = resolve(schema, root)
    types = _types(own).union(*(_types(option) or {"any"} for option in _options(own, root))) or {"any"}
    plain = plain_string(schema, root)
    if plain and schema and not plain.nullable:
        return text
    try:
        value = from_literal(text)
    except ValueError:
        return text
    if held and not plain:
        return value
    if isinstance(value, str):  # its quotes, escapes and comments are a part of it
        return text if types & {"string", "any"} else value
    return text if "string" in types and not types & {"any", *_TYPE_NAMES[type(value)]} else value


def from_literal(text: str) -> Any:
    """Parses JSON, Python or a mix of the two into a value that JSON can hold. Raises ValueError."""
    try:
        try:
            value = json.loads(text, strict=False)  # models leave line breaks unescaped
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which Python keeps
                value = ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), mode="eval")))
        # This refuses NaN, sets and half of a surrogate pair, and turns tuples into lists.
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (SyntaxError, TypeError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(error) from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _options(schema: Schema, root: Schema) -> list[Schema]:
    unions = [schema[keyword] for keyword in _UNIONS if isinstance(schema.get(keyword), list)]
    return [resolve(option, root) for union in unions for option in union]


def _declared(schema: Schema) -> set[str]:
    declared = schema.get("type")
    return {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}


def _types(schema: Schema) -> set[str]:
    values = listed if isinstance(listed := schema.get("enum"), list) else []
    return _declared(schema).union(*(_TYPE_NAMES[type(value)] for value in values))
