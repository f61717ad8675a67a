"""Flags in groups, so that each is declared once however many commands take it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of a dataclass parameter as a flag, and gives `command` the dataclass."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flags += (
                inspect.Parameter(field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
                for field in dataclasses.fields(parameter.annotation)
            )
        else:
            flags.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    def flat(**values: Any) -> None:
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**gathered, **values)

    flat.__doc__ = command.__doc__
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    flat.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return flat
