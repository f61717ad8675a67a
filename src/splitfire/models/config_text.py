"""The frozen text of a model's settings, which its config digest hashes, and so every key of a stored KV block.

Each class of settings writes its own `record`. The labels are a stored format: when a class or a field is renamed, its
label stays. A new field goes through `added`, so that older models keep their text. Nothing else may change, unless it
corrects a wrong result.
"""

from typing import Protocol, runtime_checkable

from splitfire.kernels.shapes import Activation, Routing
from splitfire.kv.spec import Window


@runtime_checkable
class Recorded(Protocol):
    def config_text(self) -> str: ...


def record(label: str, /, **fields: object) -> str:
    """Returns the text of one object's settings, in the order given."""
    return f"{label}({', '.join(f'{name}={_text(value)}' for name, value in fields.items())})"


def added(**fields: object) -> dict[str, object]:
    """Returns those of a record's newer fields that are set. Each one's default must be None, False or 0."""
    return {name: value for name, value in fields.items() if value}


def _text(part: object) -> str:
    match part:
        case None | bool() | int() | float():
            return str(part)
        case str():
            return f"'{part}'"
        case tuple():
            return f"({', '.join(map(_text, part))}{',' if len(part) == 1 else ''})"
        case Window():
            return record("Window", tokens=part.tokens, chunked=part.chunked)
        case Activation():
            return record("Activation", kind=part.kind, alpha=part.alpha, limit=part.limit)
        case Routing():
            return record(
                "Routing",
                experts=part.experts,
                top_k=part.top_k,
                groups=part.groups,
                top_groups=part.top_groups,
                biased=part.biased,
                normalise=part.normalise,
                scale=part.scale,
                softmax=part.softmax,
            )
        case Recorded():
            return part.config_text()
    raise TypeError(f"{type(part).__name__} has no frozen text")
