"""Typed access to config.json, whose errors name the setting."""

import math
from dataclasses import dataclass
from typing import Any

from splitfire.errors import CheckpointError


@dataclass(frozen=True)
class Settings:
    """One object of config.json. A null counts as unset, except in a flag. A setting with no default is required."""

    values: dict[str, Any]
    source: str

    def with_defaults(self, **defaults: object) -> "Settings":
        """Returns these settings with a family's own values for the keys that are left out. A null stays null."""
        return Settings(defaults | self.values, self.source)

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(name, default)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.error(f"{name} must be a whole number from {least}, not {value!r}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        """Reads a boolean. A null is false, as it is to `transformers`."""
        value = self._get(name, default and name not in self.values)
        if not isinstance(value, int):
            raise self.error(f"{name} must be true or false, not {value!r}")
        return bool(value)

    def items(self, name: str) -> list[Any]:
        value = self._get(name, [])
        if not isinstance(value, list):
            raise self.error(f"{name} must be a list, not {value!r}")
        return value

    def section(self, name: str) -> "Settings":
        value = self._get(name, {})
        if not isinstance(value, dict):
            raise self.error(f"{name} must be an object, not {value!r}")
        return Settings(value, f"{self.source}: {name}")

    def require(self, name: str, *supported: object) -> None:
        """Refuses a setting that would change the arithmetic in a way that is not implemented."""
        if self.has(name) and self.values[name] not in supported:
            raise self.error(f"{name} = {self.values[name]!r} is not supported")

    def refuse_unknown(self, *known: str) -> None:
        """Refuses any other setting. It is for sections in which any key may change the arithmetic."""
        for name, value in self.values.items():
            if name not in known and not name.startswith("_") and value not in (None, [], {}):
                raise self.error(f"the setting {name!r} is not supported: remove it only if it changes no result")

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {message}")

    def _get(self, name: str, default: object) -> Any:
        if not self.has(name) and default is None:
            raise self.error(f"{name} is missing")
        return self.values[name] if self.has(name) else default
