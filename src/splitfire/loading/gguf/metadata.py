"""Typed access to a GGUF's metadata, whose errors name the key."""

import math
from collections.abc import Mapping
from typing import Any

from splitfire.errors import CheckpointError

_MAX_COUNT = 1 << 20  # no width or number of heads comes near it


class Metadata:
    """The keys under one prefix. It notes which were asked for. A key with no default is required."""

    def __init__(self, source: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self._source, self._prefix = source, prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._unread = dict.fromkeys(self._values)

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self._source, self._values, prefix)

    def has(self, key: str) -> bool:
        return key in self._values

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_COUNT) -> int:
        return self._checked_count(key, self._get(key, default), least, most)

    def counts(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Reads a size for each layer, from an array of them or from one for all."""
        values = self.items(key, int, layers) if self.is_array(key) else [self.count(key, default)] * layers
        return [self._checked_count(key, value, 1, _MAX_COUNT) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.error(key, f"must be a number, not {value!r:.80}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self._get(key, default)) is not bool:
            raise self.error(key, f"must be true or false, not {value!r:.80}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self._get(key, default), str):
            raise self.error(key, f"must be a string, not {value!r:.80}")
        return value

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        value = self._get(key, None)
        # An array's items have one type.
        if not isinstance(value, list) or (value and type(value[0]) is not kind) or length not in (None, len(value)):
            raise self.error(key, f"must be an array of {f'{length} ' if length else ''}{kind.__name__} values")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Refuses a value that would change the arithmetic in a way that is not implemented."""
        if self.has(key) and (value := self._get(key, None)) not in supported:
            raise self.error(key, f"= {value!r:.80} is not supported")

    def refuse_unread(self, *harmless: str) -> None:
        """Refuses any key that nothing has asked for. It is for prefixes under which any key may change a result."""
        for key in self._unread:
            if key not in harmless:
                raise self.error(key, f"= {self._values[key]!r:.80} is not supported")

    def error(self, key: str, message: str) -> CheckpointError:
        return CheckpointError(f"{self._source}: {self._prefix}{key} {message}")

    def _checked_count(self, key: str, value: object, least: int, most: int) -> int:
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"must be a whole number from {least} to {most}, not {value!r:.80}")
        return value

    def _get(self, key: str, default: object) -> Any:
        self._unread.pop(key, None)
        if key not in self._values and default is None:
            raise self.error(key, "is missing")
        return self._values.get(key, default)
