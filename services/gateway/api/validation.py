"""Checks JSON against the typed request models, with errors that name the field."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from splitfire.errors import RequestError

Json = dict[str, Any]
T = TypeVar("T")

SCHEMA_REFERENCE = "#/components/schemas/{name}"

_INT64_MIN = -(2**63)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
# Each kind of JSON value: its name, and the types that can take it.
_KINDS: dict[type, tuple[str, tuple[type[inspect.Type], ...]]] = {
    str: ("a string", (inspect.StrType, inspect.LiteralType)),
    bool: ("true or false", (inspect.BoolType,)),
    int: ("an integer", (inspect.IntType,)),
    float: ("a number", (inspect.FloatType,)),
    list: ("an array", (inspect.ListType,)),
    dict: ("an object", (inspect.DictType, inspect.StructType)),
    type(None): ("null", ()),
}


class Model(msgspec.Struct, gc=False):
    """A JSON object in a request. Unknown fields are ignored, and an optional field that is null is unset."""


def within(bounds: tuple[float, float]) -> Meta:
    return Meta(ge=bounds[0], le=bounds[1])


def any_of(*models: type[Model]) -> Meta:
    """Documents an open union: an object that is checked against one of `models` if its `type` is a known one."""
    known = [{"$ref": SCHEMA_REFERENCE.format(name=model.__name__)} for model in models]
    return Meta(extra_json_schema={"anyOf": [*known, {"type": "object"}]})


def convert(value: Any, kind: type[T], path: str = "") -> T:
    """Returns a parsed JSON value as `kind`, or raises RequestError. `path` is the value's place in the body."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause = str(error)
    raise _explain(cause, value, _type_info(kind), path)  # type: ignore[arg-type]


def whole_number(value: Any) -> Any:
    """Returns 3.0 as 3, and anything else as it is. Some clients' JSON writers have only one type of number.

    The parser rounds the integers just below a seed's range to its lowest value, as a float, so that one stays a float.
    """
    return int(value) if type(value) is float and value.is_integer() and value != _INT64_MIN else value


def token_ids(values: list[Any], path: str) -> list[int]:
    if set(map(type, values)) <= {int}:  # no Python runs for each item of a long, correct array
        return values
    return convert(list(map(whole_number, values)), list[int], path)


def required(value: T | None, field: str) -> T:
    """Returns the value of a field that only other fields make necessary."""
    if value is None:
        raise RequestError(f"{field} is required", field=field)
    return value


def wrong_type(path: str, kind: str, taken: str) -> RequestError:
    field = f"{path}.type"
    return RequestError(f"{field} is {kind[:40]!r}, but this server takes only {taken}", field=field)


_type_info = cache(inspect.type_info)


def _explain(cause: str, value: Any, kind: inspect.Type, path: str) -> RequestError:
    """Follows the path in msgspec's message, and says in JSON's words what that place takes."""
    problem, _, place = cause.rpartition(" - at `$")
    options = _options(kind)
    for name, index in _STEP.findall(place if problem else ""):
        value, path = (value[name], f"{path}.{name}") if name else (value[int(index)], f"{path}[{index}]")
        options = [each for option in options for child in _children(option, name) for each in _options(child)]
    if missing := _MISSING.match(cause):
        path, value = f"{path}.{missing[1]}", None
    field = path.removeprefix(".") or None
    if value is None and path and not path.endswith("]"):
        return RequestError(f"{field} is required", field=field)
    return RequestError(f"{field or 'the body'} {_complaint(value, options)}", field=field)


def _options(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _options(kind.type)
    return [each for one in kind.types for each in _options(one)] if isinstance(kind, inspect.UnionType) else [kind]


def _children(kind: inspect.Type, name: str) -> list[inspect.Type]:
    if isinstance(kind, inspect.StructType):
        return [field.type for field in kind.fields if field.encode_name == name]
    return [kind.item_type] if isinstance(kind, inspect.ListType) and not name else []


def _complaint(value: Any, options: Sequence[inspect.Type]) -> str:
    for option in options:
        match option, value:
            case (inspect.IntType(), int()) | (inspect.FloatType(), int() | float()) if not isinstance(value, bool):
                return f"must be from {option.ge} to {option.le}, not {value}"  # type: ignore[attr-defined]
            case inspect.IntType(ge=low, le=high), float() if value == _INT64_MIN and low is not None:
                return f"must be an integer from {low} to {high}"
            case inspect.ListType(max_length=limit), list():
                return f"has {len(value)} entries, but the limit is {limit}"
            case inspect.LiteralType(values=values), str():
                return f"must be one of {', '.join(map(str, values))}, not {value[:40]!r}"
    taken = [name for name, kinds in _KINDS.values() if any(isinstance(option, kinds) for option in options)]
    return f"must be {' or '.join(taken)}, not {_KINDS[type(value)][0]}"
