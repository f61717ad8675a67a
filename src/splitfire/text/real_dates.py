"""llguidance's formats allow the year 0, February 29 of any year, and a 60th second in any minute.

Validators and date parsers refuse those, so a pattern beside each such format rules them out.
"""

from typing import Any

_YEAR = "([1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(1.-..|0[^2]-..|02-[01].|02-2[0-8])|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "..:..:[0-5]"
_PATTERNS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}.{_TIME}"}

_VALUES = ("const", "enum", "default", "examples")  # keywords that hold data, which may look like a schema
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def with_real_dates(schema: Any) -> Any:
    """The schema is the client's, so anything may be amiss: that is left for llguidance to name."""
    if isinstance(schema, list):
        return list(map(with_real_dates, schema))
    if not isinstance(schema, dict):
        return schema
    narrowed = {keyword: _under(keyword, value) for keyword, value in schema.items()}
    name, others = schema.get("format"), narrowed.get("allOf", [])
    if isinstance(name, str) and name in _PATTERNS and isinstance(others, list):
        narrowed["allOf"] = [*others, {"pattern": _PATTERNS[name]}]
    return narrowed


def _under(keyword: str, value: Any) -> Any:
    if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
        return {name: with_real_dates(schema) for name, schema in value.items()}
    return value if keyword in _VALUES else with_real_dates(value)
