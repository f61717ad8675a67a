"""Typed access to a JSON object, with errors that name the field. Null is the same as absent."""

from typing import Any, TypeVar

import orjson

from splitfire.errors import RequestError
from splitfire.services.gateway.sampling import check_count, check_range

T = TypeVar("T")

_KIND_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


def expect(value: Any, kind: type[T], field: str) -> T:
    """An integer is also a number, and so is 3.0 an integer. True is neither."""
    found = type(value)
    if kind is int and found is float and value.is_integer():
        value = int(value)
    elif found is not kind and not (kind is float and found is int):
        raise RequestError(f"{field} must be {_KIND_NAMES[kind]}, not {_KIND_NAMES[found]}", field=field)
    checked: T = value
    return checked


def expect_items(values: list[Any], kind: type[T], field: str) -> list[T]:
    if set(map(type, values)) <= {kind}:  # no Python runs for each item of a long, correct array
        return values
    return [expect(value, kind, f"{field}[{index}]") for index, value in enumerate(values)]


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        self.raw: dict[str, Any] = expect(value, dict, path or "the body")
        self._path = path

    @classmethod
    def parse(cls, body: bytearray) -> "Fields":
        """The parser also refuses NaN, infinities, lone surrogates and deep nesting."""
        try:
            return cls(orjson.loads(body))
        except orjson.JSONDecodeError as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def get(self, name: str, kind: type[T]) -> T | None:
        value = self.raw.get(name)
        return None if value is None else expect(value, kind, self.path(name))

    def require(self, name: str, kind: type[T]) -> T:
        value = self.get(name, kind)
        if value is None:
            raise RequestError(f"{self.path(name)} is required", field=self.path(name))
        return value

    def number(self, name: str, kind: type[int] | type[float], bounds: tuple[float, float]) -> Any:
        value = self.get(name, kind)
        if value is not None:
            check_range(self.path(name), value, bounds)
        return value

    def items(self, name: str, kind: type[T], limit: int) -> list[T]:
        values = self.get(name, list) or []
        check_count(self.path(name), values, limit)
        return expect_items(values, kind, self.path(name))

    def objects(self, name: str, limit: int) -> list["Fields"]:
        path = self.path(name)
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(self.items(name, dict, limit))]

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self.path(name))
