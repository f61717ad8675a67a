"""Schema normalisation: tightens a JSON schema where llguidance would allow what validators refuse.

Schemas are the client's, so anything may be amiss in them: that is left for llguidance to name.
"""

from collections.abc import Callable
from typing import Any

# llguidance's formats allow the year 0, February 29 of any year, and a 60th second in any minute.
_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(1.-..|0[^2]-..|02-[01].|02-2[0-8])|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}

# llguidance keeps numbers as doubles, which round larger integers.
_MAX_EXACT = (1 << 53) - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # each with its outer side

_VALUES = ("const", "enum", "default", "examples")  # keywords that hold data, which may look like a schema
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class Inexact(Exception):
    """The schema asks for a number that a grammar would round."""


def map_schemas(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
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


def normalise(schema: dict[str, Any]) -> None:
    """Tightens one schema in place, but not those within it."""
    name, others = schema.get("format"), schema.get("allOf", [])
    if isinstance(name, str) and name in _PATTERNS and isinstance(others, list):
        schema["allOf"] = [*others, {"pattern": _PATTERNS[name]}]
    for keyword, side in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and side * bound > _MAX_EXACT:
            schema[keyword] = side * _MAX_EXACT
    for keyword in (*_BOUNDS, "const", "enum"):
        if _is_inexact(schema.get(keyword)):
            raise Inexact(f"its {keyword} has a number beyond ±{_MAX_EXACT}: use a string")


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _MAX_EXACT
