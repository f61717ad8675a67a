"""A config on its way to a child process."""

import dataclasses
from enum import Enum
from typing import Any, TypeVar

from splitfire.config import GatewayConfig, StoreConfig, WorkerConfig

Config = TypeVar("Config", bound=GatewayConfig | WorkerConfig | StoreConfig)


def config_from_json(kind: type[Config], values: dict[str, Any]) -> Config:
    """Undoes `dataclasses.asdict` and a trip through JSON, which has neither enums nor tuples."""
    for field in dataclasses.fields(kind):
        if isinstance(field.default, Enum | tuple):
            values[field.name] = type(field.default)(values[field.name])
        elif dataclasses.is_dataclass(field.default):
            values[field.name] = dataclasses.replace(field.default, **values[field.name])  # type: ignore[type-var]
    return kind(**values)
