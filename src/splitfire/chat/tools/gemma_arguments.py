"""Parses and writes the arguments of Gemma 4's tool calls, such as `{city:<|"|>Paris<|"|>,days:[1,2]}`.

They are JSON whose keys are bare, and whose strings stand between two of a token, with no escapes. The parser also
takes JSON's and Python's quotes, and a word with none as a string, since the models write all of these.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from splitfire.chat.cursor import Cursor, Malformed, Step
from splitfire.chat.tools.formats import GEMMA_QUOTE
from splitfire.chat.tools.literals import (
    MAX_DEPTH,
    QUOTES,
    Write,
    copy_value,
    escaped,
    has_item,
    parse_literal,
    to_json,
)

_WORD = r"""[^\s\x00-\x1f:,{}\[\]"'<]+"""
BARE_KEY = f"{_WORD}( {_WORD})*"  # a key that needs no quotes, as a regular expression of both Python and Rust
_KEY = re.compile(r"[^:,{}<\n]*")
_SCALAR = re.compile(r"[^,\]}<\n]*")


def copy_gemma_members(cursor: Cursor, write: Write, depth: int = 0) -> Step[None]:
    """Passes the rest of an object after its opening brace, and writes its members as JSON, without either brace."""
    separator = ""
    while (yield from has_item(cursor, "}", first=not separator)):
        write(separator)
        if not (yield from _copy_string(cursor, write)):
            if not (key := (yield from cursor.span(_KEY)).strip()):
                raise Malformed
            write(to_json(key))
        yield from cursor.expect(":")
        write(": ")
        yield from _copy_value(cursor, write, depth + 1)
        separator = ", "


def _copy_value(cursor: Cursor, write: Write, depth: int) -> Step[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    if (yield from cursor.accept_word("{")):
        write("{")
        yield from copy_gemma_members(cursor, write, depth)
        write("}")
    elif (yield from cursor.accept("[")):
        write("[")
        separator = ""
        while (yield from has_item(cursor, "]", first=not separator)):
            write(separator)
            yield from _copy_value(cursor, write, depth + 1)
            separator = ", "
        write("]")
    elif not (yield from _copy_string(cursor, write)):
        value: Any = (yield from cursor.span(_SCALAR)).strip()
        if not value:
            raise Malformed
        with suppress(ValueError):
            value = parse_literal(value)
        write(to_json(value))


def _copy_string(cursor: Cursor, write: Write) -> Step[bool]:
    """Passes a string in any kind of quotes and writes its JSON, if one is next."""
    if (yield from cursor.peek()) in QUOTES:
        yield from copy_value(cursor, write)
        return True
    if not (yield from cursor.accept(GEMMA_QUOTE)):
        return False
    write('"')
    yield from cursor.copy_until((GEMMA_QUOTE,), lambda text: write(escaped(text)))
    cursor.at += len(GEMMA_QUOTE)
    write('"')
    return True


def write_gemma(value: Any) -> str:
    """Returns a JSON value in Gemma's notation."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{write_key(key)}:{write_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) and GEMMA_QUOTE not in value else to_json(value)


def write_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else write_gemma(key)
