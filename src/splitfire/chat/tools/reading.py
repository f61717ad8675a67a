"""Reads the calls that follow a marker. Any amount of white space may stand between the parts of a layout."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from splitfire.chat.cursor import Cursor, Step
from splitfire.chat.tools.calls import NAME_CHAR, Tool, ToolCall, ToolUse
from splitfire.chat.tools.formats import CALL_ID, KEY_CHARS, Format, Slot
from splitfire.chat.tools.values import from_literal, from_text

_NAME = re.compile(NAME_CHAR + "*")
_KEYWORD, _XML_KEY = (re.compile(KEY_CHARS[slot] + "*") for slot in (Slot.KEYWORDS, Slot.XML))
_OUTSIDE_STRINGS = re.compile(r"""[^][(){}"',<]*""")
_INSIDE_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_END_OF_PARAMETER = "</parameter>"


class Malformed(ValueError):
    """The text since the last call is no call."""


class CallReader:
    def __init__(self, cursor: Cursor, format: Format, use: ToolUse, on_call: Callable[[ToolCall], None]) -> None:
        self._cursor = cursor
        self._format = format
        self._use = use
        self._tools = {tool.name: tool for tool in use.allowed()}
        self._on_call = on_call
        self.in_slot = False  # it is in the middle of a name or of arguments

    def read_calls(self) -> Step[None]:
        """Takes from the cursor all that belongs to well-formed calls. What it has passed beyond that is text."""
        cursor, format = self._cursor, self._format
        try:
            for literal in format.opening:
                yield from self._expect(literal)
            while True:
                for call in (yield from self._call()):
                    self._on_call(call)
                cursor.take()
                if (yield from self._closing()):
                    return
                for literal in format.between:
                    yield from self._accept(literal)
        except (ValueError, RecursionError):
            self.in_slot = False

    def _closing(self) -> Step[bool]:
        closed = False
        for literal in filter(None, (*self._format.closing, self._format.trailer)):
            if (yield from self._accept(literal, or_cut_short=True)):
                self._cursor.take()
                closed = True
        return closed

    def _call(self) -> Step[list[ToolCall]]:
        cursor, name = self._cursor, ""
        calls: list[ToolCall] = []
        for part in self._format.call:
            if isinstance(part, str):
                # Once the arguments are whole, nothing is lost if the completion ends.
                yield from self._expect(part, or_cut_short=bool(calls))
                continue
            yield from cursor.skip_space()
            self.in_slot = True
            if part is Slot.NAME:
                name = self._tool((yield from cursor.span(_NAME))).name
            elif part is Slot.NUMBER or (part is Slot.CALL_ID and (yield from cursor.accept(CALL_ID))):
                yield from cursor.span(_NAME)
            elif part is Slot.OBJECT:
                # Small models put a list where one call should be.
                value = yield from self._bracketed("{" if self._format.bare_start else "{[")
                calls = [self._from_object(item) for item in (value if value and isinstance(value, list) else [value])]
            elif part is Slot.JSON:
                calls = [_new_call(name, (yield from self._bracketed("{")))]
            elif part is Slot.KEYWORDS:
                calls = [_new_call(name, (yield from self._keywords()))]
            elif part is Slot.XML:
                calls = [_new_call(name, (yield from self._parameters(self._tools[name])))]
            self.in_slot = False
        return calls

    def _from_object(self, value: Any) -> ToolCall:
        if not isinstance(value, dict):
            raise Malformed
        arguments = value.get("arguments", value.get("parameters"))
        if isinstance(arguments, str):
            arguments = from_literal(arguments)
        if arguments is None and value.keys() <= {"name", "type", "id"}:
            arguments = {}
        return _new_call(self._tool(value.get("name")).name, arguments)

    def _tool(self, name: Any) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise Malformed
        return self._tools[name]

    def _keywords(self) -> Step[dict[str, Any]]:
        arguments = {}
        yield from self._expect("(")
        while not (yield from self._accept(")")):
            key = yield from self._cursor.span(_KEYWORD)
            yield from self._expect("=")
            arguments[key] = from_literal((yield from self._literal(bracketed=False)))
            yield from self._accept(",")
        return arguments

    def _parameters(self, tool: Tool) -> Step[dict[str, Any]]:
        cursor, held, arguments = self._cursor, self._use.holds(tool), {}
        # A grammar puts the tag on its own line, and may put its text in a JSON string.
        end = "\n" * held + _END_OF_PARAMETER
        while not (yield from self._accept("</function>")):
            yield from self._expect("<parameter=")
            key = yield from cursor.span(_XML_KEY)
            yield from self._expect(">")
            start = cursor.position
            while not cursor.seek([end]):
                if cursor.ended:
                    raise Malformed
                yield
            cursor.at += len(end)
            text = cursor.since(start).removesuffix(_END_OF_PARAMETER).removeprefix("\n").removesuffix("\n")
            arguments[key] = from_text(text, key, tool.schema, held=held)
        return arguments

    def _bracketed(self, brackets: str) -> Step[Any]:
        if (yield from self._cursor.peek()) not in set(brackets):
            raise Malformed
        return from_literal((yield from self._literal(bracketed=True)))

    def _literal(self, *, bracketed: bool) -> Step[str]:
        """Passes one value of JSON or Python. Unless it is in brackets, a comma or a parenthesis follows it."""
        cursor, depth = self._cursor, 0
        start = cursor.position
        while True:
            yield from cursor.span(_OUTSIDE_STRINGS)
            character = yield from cursor.peek()
            if character in ("", "<"):  # the end, or a marker after a bracket was left open
                raise Malformed
            if not depth and character in ",)]}":
                break
            cursor.at += 1
            if character in _INSIDE_STRING:
                yield from self._rest_of_string(character)
            depth += (character in "([{") - (character in ")]}")
            if bracketed and not depth:
                break
        return cursor.since(start)

    def _rest_of_string(self, quote: str) -> Step[None]:
        cursor = self._cursor
        while True:
            yield from cursor.span(_INSIDE_STRING[quote])
            if (yield from cursor.accept(quote)):
                return
            if not (yield from cursor.accept("\\")) or not (yield from cursor.peek()):
                raise Malformed
            cursor.at += 1

    def _accept(self, literal: str, *, or_cut_short: bool = False) -> Step[bool]:
        if literal.isspace():
            return True
        yield from self._cursor.skip_space()
        return (yield from self._cursor.accept(literal, or_cut_short=or_cut_short))

    def _expect(self, literal: str, *, or_cut_short: bool = False) -> Step[None]:
        if not (yield from self._accept(literal, or_cut_short=or_cut_short)):
            raise Malformed


def _new_call(name: str, arguments: Any) -> ToolCall:
    if not isinstance(arguments, dict):
        raise Malformed
    return ToolCall(f"call_{secrets.token_hex(12)}", name, json.dumps(arguments, ensure_ascii=False))
