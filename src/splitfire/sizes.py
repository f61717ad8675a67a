"""Parses and formats sizes such as 64MiB."""

import re
from decimal import Decimal

_UNITS: dict[str, int] = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}b"), 1000**_power)
    _UNITS |= dict.fromkeys((f"{_prefix}i", f"{_prefix}ib"), 1024**_power)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{text!r} is not a size such as 64MiB, 1.5GB or 0")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def format_size(size_bytes: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size_bytes >= (unit_bytes := _UNITS[unit.lower()]):
            return f"{size_bytes / unit_bytes:.1f}".removesuffix(".0") + unit
    return f"{size_bytes}B"
