"""Traces in Mooncake's format: one JSON object a line, with each request's time, lengths and prefix ids."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from splitfire.errors import ConfigError

TRACE_BLOCK_TOKENS = 512  # each hash id stands for this many, the last for the rest
_FIELDS = ("timestamp", "input_length", "output_length", "hash_ids")


@dataclass(frozen=True)
class TracedRequest:
    arrival_s: float  # from the trace's first request
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...]


def read_trace(path: Path) -> list[TracedRequest]:
    """Reads a trace's requests, in order of arrival."""
    rows = []
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        rows.append(_read_line(line))
                except ValueError as error:
                    raise ConfigError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read the trace {path}: {error.strerror}") from None
    if not rows:
        raise ConfigError(f"the trace {path} has no requests")
    rows.sort(key=lambda row: row[0])
    return [TracedRequest((row[0] - rows[0][0]) / 1e3, *row[1:]) for row in rows]


def _read_line(line: str) -> tuple[float, int, int, tuple[int, ...]]:
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError:
        record = None
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object a line, in UTF-8")
    if missing := [name for name in _FIELDS if name not in record]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    timestamp_ms, ids = record["timestamp"], record["hash_ids"]
    if type(timestamp_ms) not in (int, float) or timestamp_ms < 0:
        raise ValueError(f"timestamp must be a number of milliseconds, 0 or more, not {_shown(timestamp_ms)}")
    prompt_tokens = _whole(record["input_length"], "input_length", least=1)
    output_tokens = _whole(record["output_length"], "output_length", least=0)
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list, not {_shown(ids)}")
    if len(ids) != (blocks := math.ceil(prompt_tokens / TRACE_BLOCK_TOKENS)):
        rule = f"one for each {TRACE_BLOCK_TOKENS} tokens"
        raise ValueError(f"it has {len(ids)} hash_ids, but an input_length of {prompt_tokens} needs {blocks}, {rule}")
    return timestamp_ms, prompt_tokens, output_tokens, tuple(_whole(each, "each of hash_ids") for each in ids)


def _whole(value: Any, name: str, least: int | None = None) -> int:
    # Data frames write 5 as 5.0. Beyond 2**53, two different ids could be read as one.
    is_whole = type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53)
    if not is_whole or (least is not None and value < least):
        bound = "" if least is None else f", {least} or more"
        raise ValueError(f"{name} must be a whole number{bound}, not {_shown(value)}")
    return int(value)


def _shown(value: Any) -> str:
    return orjson.dumps(value).decode()[:40]
