"""Parses and formats sizes such as 64MiB, and counts such as 8k."""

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


def parse_count(text: str) -> int:
    """Parses a count from 1 up, as vLLM does: k, m, g and t are powers of 1,000, and their capitals of 1,024."""
    match = re.fullmatch(r"\+?(\d+(?:_\d+)*(?:\.\d+(?=[a-z]))?)([kmgtKMGT]?)", text.strip())
    count = match and int(Decimal(match[1]) * _UNITS[match[2].lower() + "i" * match[2].isupper()])
    if not count:
        raise ValueError(f"{text!r} is not a count from 1 up, such as 8192, 8k (8,000) or 8K (8,192)")
    return count


def format_size(size_bytes: int) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size_bytes >= (unit_bytes := _UNITS[unit.lower()]):
            return f"{size_bytes / unit_bytes:.1f}".removesuffix(".0") + unit
    return f"{size_bytes}B"
