"""Arguments in the formats that are not JSON: what a schema says of each one, and what its text means."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

from splitfire.text.tools.calls import Schema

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
# What leaves a string free to be written without quotes.
_PLAIN_KEYWORDS = {"type", "enum", "const", "minLength", "maxLength", "title", "description", "default", "examples"}


def resolve(schema: Any, root: Schema) -> Schema:
    """Follows references within `root`. The schema is the client's, so anything may be amiss: that gives {}."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            break
        if not isinstance(reference := schema.get("$ref"), str):
            return schema
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        if not isinstance(target, Mapping) or not reference.startswith("#"):
            break
        schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
    return {}


def properties(root: Schema) -> Mapping[str, Any]:
    listed = resolve(root, root).get("properties")
    return listed if isinstance(listed, Mapping) else {}


def is_plain_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _PLAIN_KEYWORDS


def from_text(text: str, key: str, root: Schema) -> Any:
    """XML has no quotes, so only the schema can tell 7 from "7"."""
    schema = resolve(properties(root).get(key), root)
    if is_plain_string(schema):
        return text
    try:
        value = from_literal(text)
    except ValueError:
        return text
    types = _types(schema)
    for keyword in ("anyOf", "oneOf"):
        if isinstance(options := schema.get(keyword), list):
            types.update(*(_types(resolve(option, root)) or {"any"} for option in options))
    return text if "string" in types and not types & {"any", *_TYPE_NAMES[type(value)]} else value


def from_literal(text: str) -> Any:
    """JSON, Python or a mix of the two, as a value that JSON can hold. Raises ValueError."""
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


def _types(schema: Schema) -> set[str]:
    declared = schema.get("type")
    types = {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    if isinstance(values := schema.get("enum"), list):
        types.update(*(_TYPE_NAMES[type(value)] for value in values))
    return types
