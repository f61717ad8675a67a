"""Parses the tool calls that follow a marker. Any amount of white space may stand between the parts of a layout."""

import re
from typing import Any

from splitfire.chat.cursor import Cursor, Malformed, Step
from splitfire.chat.tools.calls import NAME_CHAR, ToolUse
from splitfire.chat.tools.formats import CALL_ID, KEY_CHARS, Format, Omissible, Slot
from splitfire.chat.tools.gemma_arguments import copy_gemma_members
from splitfire.chat.tools.literals import (
    copy_members,
    copy_value,
    has_item,
    parse_literal,
    read_key,
    read_value,
    to_json,
)
from splitfire.chat.tools.pair_arguments import PairArguments
from splitfire.chat.tools.streaming import CallStream
from splitfire.chat.tools.xml_arguments import XmlArguments

_NAME = re.compile(NAME_CHAR + "*")
_KEYWORD = re.compile(KEY_CHARS[Slot.KEYWORDS] + "*")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = {"name", "type", "id"}  # that a call without arguments may have


class CallReader:
    """Parses one completion's tool calls into a `CallStream`."""

    def __init__(self, cursor: Cursor, format: Format, use: ToolUse, calls: CallStream) -> None:
        self.in_slot = False  # it is in the middle of a name or of arguments
        self._cursor = cursor
        self._format = format
        self._use = use
        self._tools = {tool.name: tool for tool in use.allowed()}
        self._calls = calls
        self._committed = False  # the current variant has given the client a call, or a part of one

    def read_calls(self, lead: str) -> Step[None]:
        """Takes from the cursor all that belongs to well-formed calls. What it has passed beyond that is text.

        `lead` is the marker that was just passed, or the next character for calls with no marker. Each variant of the
        format that can start so is tried in turn.
        """
        cursor = self._cursor
        start = furthest = cursor.position
        self._committed = False
        for variant in self._format.readable:
            if lead in variant.markers or lead == variant.bare_start:
                cursor.move_to(start)
                try:
                    yield from self._read_run(variant)
                except (ValueError, RecursionError):
                    self._committed |= self._calls.started
                    self._calls.abandon()
                    self.in_slot = False
                if self._committed:
                    return
                furthest = max(furthest, cursor.position)
        cursor.move_to(furthest)

    def _read_run(self, format: Format) -> Step[None]:
        cursor = self._cursor
        for literal in format.opening:
            yield from cursor.expect(literal)
        while True:
            yield from self._read_call(format)
            self._complete()
            closed = False
            for literal in filter(None, (*format.closing, format.trailer)):
                if (yield from cursor.accept_word(literal, or_cut_short=True)):
                    cursor.take()
                    closed = True
            if closed:
                return
            for literal in format.between:
                yield from cursor.accept_word(literal)

    def _read_call(self, format: Format) -> Step[None]:
        cursor, calls, has_arguments = self._cursor, self._calls, False
        for part in format.call:
            if isinstance(part, str):
                # Once the arguments are whole, nothing is lost if the completion ends.
                found = yield from cursor.accept_word(part, or_cut_short=has_arguments)
                if not found and not isinstance(part, Omissible):
                    raise Malformed
                continue
            yield from cursor.skip_space()
            self.in_slot = True
            match part:
                case Slot.NAME:
                    self._set_name((yield from cursor.span(_NAME)))
                case Slot.NUMBER | Slot.CALL_ID:
                    if part is Slot.NUMBER or (yield from cursor.accept(CALL_ID)):
                        yield from cursor.span(_NAME)
                case Slot.OBJECT:
                    yield from self._read_objects(format)
                case Slot.JSON:
                    yield from cursor.expect("{")
                    yield from copy_members(cursor, calls.write)
                case Slot.KEYWORDS:
                    yield from self._read_keywords()
                case Slot.GEMMA:
                    yield from cursor.expect("{")
                    yield from copy_gemma_members(cursor, calls.write)
                case Slot.XML | Slot.PAIRS:
                    tool = self._tools[calls.name]
                    constrained = self._use.constrains(tool)
                    parser = XmlArguments if part is Slot.XML else PairArguments
                    yield from parser(cursor, tool.schema, calls.write, constrained=constrained).read()
            has_arguments = has_arguments or part is format.arguments
            self.in_slot = False

    def _read_objects(self, format: Format) -> Step[None]:
        """Reads one call's object, or the list that small models put in its place. The last call is left open."""
        cursor = self._cursor
        is_list = not format.bare_start and (yield from cursor.accept("["))
        yield from self._read_object()
        while is_list and (yield from has_item(cursor, "]", first=False)):
            self._complete()
            yield from self._read_object()

    def _read_object(self) -> Step[None]:
        cursor, calls = self._cursor, self._calls
        keys: set[str] = set()
        has_arguments = False
        yield from cursor.expect("{")
        while (yield from has_item(cursor, "}", first=not keys)):
            keys.add(key := (yield from read_key(cursor)))
            if key == "name":
                self._set_name((yield from read_value(cursor)))
            elif key in _ARGUMENTS_KEYS and not has_arguments:
                has_arguments = True
                yield from self._read_arguments()
            elif key in _ARGUMENTS_KEYS:
                raise Malformed
            else:
                yield from copy_value(cursor, lambda _: None)
        if not calls.name or not (has_arguments or keys <= _OTHER_KEYS):
            raise Malformed

    def _read_arguments(self) -> Step[None]:
        """Reads an object, or a string that holds one."""
        if (yield from self._cursor.accept_word("{")):
            yield from copy_members(self._cursor, self._calls.write)
            return
        text = yield from read_value(self._cursor)
        if not isinstance(text, str) or not isinstance(arguments := parse_literal(text), dict):
            raise Malformed
        self._calls.write(to_json(arguments)[1:-1])

    def _read_keywords(self) -> Step[None]:
        cursor, write, separator = self._cursor, self._calls.write, ""
        yield from cursor.expect("(")
        while (yield from has_item(cursor, ")", first=not separator)):
            key = yield from cursor.span(_KEYWORD)
            yield from cursor.expect("=")
            write(f"{separator}{to_json(key)}: ")
            yield from copy_value(cursor, write)
            separator = ", "

    def _set_name(self, name: Any) -> None:
        if not isinstance(name, str) or name not in self._tools or self._calls.name not in ("", name):
            raise Malformed
        self._calls.set_name(name)

    def _complete(self) -> None:
        self._committed = True
        self._calls.complete()
        self._cursor.take()
