"""Walks JSON schemas. They are the client's, so anything may be amiss in them: that is left for llguidance to name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_VALUES = ("const", "enum", "default", "examples")  # keywords that hold data, which may look like a schema
_DEFINITIONS = ("$defs", "definitions")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
# The keywords whose schemas llguidance compiles, besides those of named properties.
_COMPILED = ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties")


def map_schemas(schema: Any, edit: Callable[[Schema], None]) -> Any:
    """Returns a copy in which `edit` has changed each schema, the innermost first."""
    if isinstance(schema, list):
        return [map_schemas(item, edit) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: map_schemas(each, edit) for name, each in value.items()}
        elif keyword not in _VALUES:
            copy[keyword] = map_schemas(value, edit)
    edit(copy)
    return copy


def target_of(reference: Any, root: Mapping[str, Any]) -> Any:
    """Returns the part of `root` that a `$ref` points to, or None if it is no JSON pointer to one."""
    if not isinstance(reference, str):
        return None
    document, _, pointer = reference.partition("#")
    if document not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    target: Any = root
    for step in pointer.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = target[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
    return target


def compiled_schemas(root: Schema) -> Iterator[Schema]:
    """Yields, once each, the schemas in `root` that become a part of its grammar. Unused definitions do not."""
    pending: list[Any] = [root]
    definitions: list[Any] = []
    seen: set[int] = set()
    has_other_references = False  # such as one to an `$anchor`, which may lead to any definition
    while pending or (has_other_references and definitions):
        schema = (pending or definitions).pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            pending += [schema[keyword] for keyword in _COMPILED if keyword in schema]
            pending += [*members(schema, "properties").values(), *members(schema, "patternProperties").values()]
            definitions += [each for keyword in _DEFINITIONS for each in members(schema, keyword).values()]
            if "$ref" in schema:
                target = target_of(schema["$ref"], root)
                pending += [target] * isinstance(target, dict)
                has_other_references |= target is None
            yield schema


def members(schema: Schema, keyword: str) -> Schema:
    """Returns a keyword's object, or an empty one."""
    return value if isinstance(value := schema.get(keyword), dict) else {}


def listed(schema: Schema, keyword: str) -> list[Any]:
    """Returns a keyword's array, or an empty one."""
    return value if isinstance(value := schema.get(keyword), list) else []
