"""Rewrites the JSON or Python literals that a model writes as standard JSON, piece by piece as they arrive.

The output is what `json.dumps` gives for the value, so it does not depend on the model's quotes or white space.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import Any

from splitfire.chat.cursor import Cursor, Malformed, Step

Write = Callable[[str], None]

QUOTES = ('"', "'")
MAX_DEPTH = 200
_BRACKETS = {"[": "]", "(": ")"}
_SCALAR = re.compile(r"""[^][(){}"',:<\s]*""")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in QUOTES}
_ESCAPES = {'"': '"', "'": "'", "\\": "\\", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile("[0-9a-fA-F]+")
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)
_JSON_NAMES = {"true": True, "false": False, "null": None}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """Returns `text` as it stands between the quotes of a JSON string."""
    return encode_basestring(text)[1:-1]


def parse_literal(text: str) -> Any:
    """Parses a whole text of JSON, Python or a mix of the two into a value that JSON can hold. Raises ValueError."""
    try:
        try:
            value = json.loads(text, strict=False)  # models leave line breaks unescaped
        except json.JSONDecodeError:
            with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which Python keeps
                value = ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), mode="eval")))
        # This refuses NaN, sets and half of a surrogate pair, and turns tuples into lists.
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (SyntaxError, TypeError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(error) from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def read_value(cursor: Cursor) -> Step[Any]:
    """Passes one value and returns it."""
    pieces: list[str] = []
    yield from copy_value(cursor, pieces.append)
    return json.loads("".join(pieces))


def copy_value(cursor: Cursor, write: Write, depth: int = 0) -> Step[None]:
    """Passes one value, and writes its JSON. Raises ValueError if it is malformed or cut off."""
    if depth > MAX_DEPTH:
        raise Malformed
    yield from cursor.skip_space()
    if (yield from cursor.accept("{")):
        write("{")
        yield from copy_members(cursor, write, depth)
        write("}")
    elif closing := _BRACKETS.get((yield from cursor.peek())):
        cursor.at += 1
        write("[")
        separator = ""
        while (yield from has_item(cursor, closing, first=not separator)):
            write(separator)
            yield from copy_value(cursor, write, depth + 1)
            separator = ", "
        write("]")
    else:
        word = yield from cursor.span(_SCALAR)
        if word in ("", "r") and (quote := (yield from cursor.peek())) in QUOTES:
            yield from _copy_string(cursor, write, quote, raw=bool(word))
        else:
            write(to_json(parse_literal(word)))


def copy_members(cursor: Cursor, write: Write, depth: int = 0) -> Step[None]:
    """Passes the rest of an object after its opening brace, and writes its members without either brace."""
    separator = ""
    while (yield from has_item(cursor, "}", first=not separator)):
        write(f"{separator}{to_json((yield from read_key(cursor)))}: ")
        yield from copy_value(cursor, write, depth + 1)
        separator = ", "


def has_item(cursor: Cursor, closing: str, *, first: bool) -> Step[bool]:
    """Passes the comma before a container's next item, or else its closing bracket. A trailing comma is allowed."""
    if not first and not (yield from cursor.accept_word(",")):
        yield from cursor.expect(closing)
        return False
    return not (yield from cursor.accept_word(closing))


def read_key(cursor: Cursor) -> Step[str]:
    """Passes a member's key and its colon, and returns the key. Python's may be a number."""
    if (yield from cursor.peek()) in ("{", *_BRACKETS):
        raise Malformed
    key = yield from read_value(cursor)
    yield from cursor.expect(":")
    return key if isinstance(key, str) else to_json(key)


def _copy_string(cursor: Cursor, write: Write, quote: str, *, raw: bool) -> Step[None]:
    cursor.at += 1
    closing = quote * 3 if (yield from cursor.accept(quote * 2)) else quote
    write('"')
    while True:
        write(escaped(cursor.advance(_UNESCAPED[quote])))
        if cursor.drained:
            if cursor.ended:
                raise Malformed
            yield
        elif (yield from cursor.accept(closing)):
            break
        elif cursor.text[cursor.at] == quote:
            cursor.at += 1
            write(escaped(quote))
        else:
            write(escaped((yield from _read_escape(cursor, quote, raw=raw))))
    write('"')


def _read_escape(cursor: Cursor, quote: str, *, raw: bool) -> Step[str]:
    """Passes an escape sequence and returns its text. An unknown one, such as a regex's `\\d`, keeps its backslash."""
    sequence = yield from cursor.peek(2)
    letter = sequence[1:]
    if not raw and letter in _HEX_DIGITS and (code := (yield from _read_code(cursor, letter))) is not None:
        if code in _HIGH_SURROGATES and (low := (yield from _read_code(cursor, "u"))) and low in _LOW_SURROGATES:
            return chr(0x10000 + (code - _HIGH_SURROGATES.start) * 0x400 + low - _LOW_SURROGATES.start)
        if code in _HIGH_SURROGATES or code in _LOW_SURROGATES or code > 0x10FFFF:
            raise Malformed
        return chr(code)
    cursor.at += len(sequence)
    if raw:
        return sequence
    return letter if letter == "/" and quote == '"' else _ESCAPES.get(letter, sequence)


def _read_code(cursor: Cursor, letter: str) -> Step[int | None]:
    """Passes a hexadecimal escape with this letter, if one is next, and returns its number."""
    sequence = yield from cursor.peek(chars := 2 + _HEX_DIGITS[letter])
    if len(sequence) < chars or sequence[:2] != "\\" + letter or not _HEX.fullmatch(sequence, 2):
        return None
    cursor.at += chars
    return int(sequence[2:], 16)
