"""Parses the arguments of Qwen's XML tool calls, and writes them as JSON while they arrive.

XML has no quotes and no escapes here. So a value may spell a tag, and a model may leave a closing tag out: what follows
a tag decides whether it ends the value.
"""

import re

from splitfire.chat.cursor import Cursor, Malformed, Step
from splitfire.chat.tools.calls import Schema
from splitfire.chat.tools.formats import KEY_CHARS, Slot
from splitfire.chat.tools.literals import Write, copy_value, escaped, to_json
from splitfire.chat.tools.streaming import HELD_CHARS
from splitfire.chat.tools.values import ParameterType, properties

_OPENING, _CLOSING = "<parameter=", "</parameter>"
_END_OF_FUNCTION, _END_OF_CALL = "</function>", "</tool_call>"
_KEY = re.compile(KEY_CHARS[Slot.XML] + "*")
_PLAIN_KEY = re.compile(r"[^<>\n]*")


class XmlArguments:
    """A parser of one call's parameters, up to and including `</function>`."""

    _closing = _CLOSING  # of a value
    _followers: tuple[str, ...] = (_OPENING.removesuffix("="), _END_OF_FUNCTION, _END_OF_CALL)  # the tags after that

    def __init__(self, cursor: Cursor, schema: Schema, write: Write, *, constrained: bool) -> None:
        """`constrained` says that a grammar holds the call to its schema, so that no tag is missing."""
        self._cursor = cursor
        self._schema = schema
        self._write = write
        self._constrained = constrained
        self._seen: set[str] = set()

    def read(self) -> Step[None]:
        cursor = self._cursor
        while not (yield from cursor.accept_word(_END_OF_FUNCTION)) and not (
            yield from cursor.is_next((_END_OF_CALL,))
        ):
            yield from cursor.expect(_OPENING)
            key = yield from cursor.span(_KEY)
            yield from cursor.expect(">")
            self._write(f"{', ' if self._seen else ''}{to_json(key)}: ")
            self._seen.add(key)
            kind = ParameterType(key, self._schema, constrained=self._constrained)
            on_own_line = yield from cursor.accept("\n")
            if not (kind.is_literal((yield from cursor.peek())) and (yield from self._read_literal())):
                yield from self._read_text(TextValue(kind, self._write), on_own_line=on_own_line)

    def _read_literal(self) -> Step[bool]:
        """Copies a value that is JSON. If it proves not to be before any is written, goes back and returns False."""
        cursor, start, value = self._cursor, self._cursor.position, _JsonValue(self._write)
        try:
            yield from copy_value(cursor, value.add)
            if not (yield from cursor.accept_word(self._closing)) and not (yield from cursor.is_next(self._followers)):
                raise Malformed
        except ValueError:
            if value.streaming:
                raise
            cursor.move_to(start)
            return False
        value.flush()
        return True

    def _read_text(self, value: "TextValue", *, on_own_line: bool) -> Step[None]:
        cursor = self._cursor
        # A grammar puts the closing tag on its own line, and may put the tag's text in a JSON string.
        tags: tuple[str, ...] = ("\n" + _CLOSING,) if self._constrained else (_CLOSING, _OPENING, _END_OF_FUNCTION)
        while True:
            tag = yield from cursor.copy_until(tags, value.add)
            start = cursor.position
            cursor.at += len(tag)
            if self._constrained:
                value.add("\n")
                break
            if tag == _CLOSING:
                if (yield from cursor.is_next(self._followers)):
                    break
                tags = (_CLOSING,)  # the value quotes this format, so its other tags prove nothing
            elif (value.at_line_start or not on_own_line) and (yield from self._ends_unclosed_value(tag)):
                cursor.move_to(start)
                break
            cursor.move_to(start + len(tag))
            value.add(tag)
        value.flush()

    def _ends_unclosed_value(self, tag: str) -> Step[bool]:
        """Returns whether the tag that was just passed opens another of the tool's parameters, or ends the call."""
        cursor = self._cursor
        if tag == _END_OF_FUNCTION:
            return (yield from cursor.accept_word(_END_OF_CALL, or_cut_short=True))
        key, declared = (yield from cursor.span(_PLAIN_KEY)), properties(self._schema)
        return key not in self._seen and (key in declared or not declared) and (yield from cursor.accept(">"))


class _JsonValue:
    """A value's JSON, held back while it is short, so that a malformed one can still be read again as a string."""

    def __init__(self, write: Write) -> None:
        self.streaming = False
        self._write = write
        self._held = ""

    def add(self, text: str) -> None:
        self._held += text
        self.streaming = self.streaming or len(self._held) > HELD_CHARS
        if self.streaming:
            self.flush()

    def flush(self) -> None:
        self._write(self._held)
        self._held = ""


class TextValue:
    """A value's text, which is streamed once its start shows that it is a string."""

    def __init__(self, kind: ParameterType, write: Write, *, drops_last_break: bool = True) -> None:
        self.at_line_start = True
        self._drops_last_break = drops_last_break
        self._kind = kind
        self._write = write
        self._held: list[str] = []
        self._chars = 0
        self._line_break = ""  # held until more text follows
        self._streaming = False

    def add(self, text: str) -> None:
        if not text:
            return
        self.at_line_start = text.endswith("\n")
        if self._drops_last_break:
            text, self._line_break = self._line_break + text.removesuffix("\n"), "\n" * self.at_line_start
        if self._streaming:
            self._write(escaped(text))
            return
        self._held.append(text)
        was_short, self._chars = self._chars < HELD_CHARS, self._chars + len(text)
        if was_short and self._chars >= HELD_CHARS and self._kind.is_string((held := "".join(self._held))[:HELD_CHARS]):
            self._streaming = True
            self._write('"' + escaped(held))

    def flush(self) -> None:
        self._write('"' if self._streaming else to_json(self._kind.parse("".join(self._held))))
