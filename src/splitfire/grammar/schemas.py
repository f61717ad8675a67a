"""Walks JSON schemas. They are the client's, so anything may be amiss: that is left for llguidance to name."""

from collections.abc import Callable
from typing import Any

_VALUES = ("const", "enum", "default", "examples")  # keywords that hold data, which may look like a schema
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def map_schemas(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `edit` has changed each schema, the innermost first."""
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
