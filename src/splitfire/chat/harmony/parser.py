"""Splits a completion in the Harmony format into reasoning, text and tool calls, as it arrives."""

import re
from typing import NamedTuple

from splitfire.chat.cursor import Step
from splitfire.chat.harmony import (
    ANALYSIS,
    CALL,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    ROLE,
    START,
)
from splitfire.chat.output_parser import OutputParser, plain_test
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import NAME_CHAR, ToolUse
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.literals import copy_members
from splitfire.chat.tools.reading import CallReader

_MAX_HEADER_CHARS = 320  # room for the longest name of a tool
_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=")
_HEADER_WORDS = (*_HEADER_STARTS, ROLE, ANALYSIS, COMMENTARY, FINAL, "json")
_WELL_FORMED = re.compile(rf"(?:\s*(?:to={NAME_CHAR}*|{'|'.join(map(re.escape, _HEADER_WORDS))}))*\s*")
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*({ANALYSIS}|{COMMENTARY}|{FINAL})")
_RECIPIENT = re.compile(rf"to=({NAME_CHAR}+)")
# The models sometimes begin the next message without ending their reasoning.
_ENDS_OF_REASONING = (END, START, CHANNEL)


class _Header(NamedTuple):
    channel: str
    recipient: str = ""


class HarmonyParser(OutputParser):
    """An incremental parser of one Harmony completion. Messages of one kind are joined by a line break.

    gpt-oss-20b often writes a malformed header, so a header is searched for its channel and its recipient, and the
    rest of it is ignored.
    """

    def __init__(self, reasoning: Reasoning | None, format: Format, use: ToolUse) -> None:
        """With no `reasoning`, the completion starts in the middle of an answer."""
        super().__init__(reasoning, format, use)
        self._names = {tool.name for tool in use.allowed()}
        self._has_reasoning = False
        self._in_text = reasoning is None

    @property
    def in_reasoning_or_call(self) -> bool:
        return not self._in_text

    def _read(self, reasoning: Reasoning | None, format: Format, reader: CallReader | None) -> Step[None]:
        cursor = self._cursor
        if not reasoning:
            yield from self._read_text()
        while not (self.stops and self.stops.stopped) and (yield from cursor.peek()):
            channel, recipient = yield from self._read_header()
            name = recipient.removeprefix(FUNCTIONS)
            if name in self._names:
                if not (yield from self._read_call(name)):
                    yield from self._read_text()
            elif channel == ANALYSIS and name == recipient:  # with the calls of tools that it was trained to think with
                yield from self._read_analysis()
            else:
                if not recipient:  # a call that the client does not get keeps its header
                    cursor.take()
                yield from self._read_text()
        self._end_text()

    def _read_header(self) -> Step[_Header]:
        """Passes a message's header, and leaves its text to be taken. A message with no header is an answer."""
        cursor = self._cursor
        if (yield from cursor.accept_word(START + ROLE)):
            cursor.take()
        elif not (yield from cursor.is_next(_HEADER_STARTS)):
            cursor.move_to(0)
            return _Header(FINAL)
        while not (marker := cursor.seek((MESSAGE, END))) and not cursor.ended and cursor.position <= _MAX_HEADER_CHARS:
            yield
        text = cursor.since(0)[:_MAX_HEADER_CHARS]
        if marker == MESSAGE and cursor.position <= _MAX_HEADER_CHARS:
            cursor.at += len(MESSAGE)
        else:
            text = _header_part(text)
            cursor.move_to(len(text))
        # A channel that is garbled is most likely the one that comes next in a well-formed completion.
        channels = _CHANNEL.findall(text) or [ANALYSIS if CHANNEL in text and not self._has_reasoning else FINAL]
        return _Header(channels[-1], next((each for each in _RECIPIENT.findall(text) if each != ROLE), ""))

    def _read_analysis(self) -> Step[None]:
        cursor, space = self._cursor, self._reasoning_space
        self.in_reasoning = True
        yield from cursor.skip_space()
        cursor.take()
        if self._has_reasoning:
            space.take()
            space.hold_from("\n")
        while True:
            marker = cursor.seek(_ENDS_OF_REASONING)
            if text := space.hold_from(cursor.take()):
                self._reasoning += text
                self._has_reasoning = True
            if marker or cursor.ended:
                break
            if self._has_reasoning and cursor.drained and not space:
                self._passes_through = plain_test(_ENDS_OF_REASONING)
            yield
        yield from cursor.accept(END)
        cursor.take()
        self.in_reasoning = False

    def _read_text(self) -> Step[None]:
        """Reads an answer or a preamble. It may spell `<|end|>`, which ends it only if no more text follows."""
        cursor, stops = self._cursor, self.stops
        self._in_text = True
        if self._has_text and (cursor.position or (yield from cursor.peek())):
            self._give((stops.flush() if stops else "") + "\n")
        while True:
            marker = cursor.seek((END,))
            self._add_text(cursor.take())
            if (stops and stops.stopped) or (not marker and cursor.ended):
                break
            if not marker:
                yield from self._wait_for_text((END,))
                continue
            cursor.at += len(END)
            if (yield from cursor.is_next((START, CHANNEL))) or not (yield from cursor.peek()):
                cursor.take()
                break
        self._in_text = False

    def _read_call(self, name: str) -> Step[bool]:
        """Reads a call's arguments. If they are malformed, returns False, and leaves the call's text to be taken."""
        cursor, calls = self._cursor, self._calls
        assert calls
        try:
            yield from cursor.expect("{")
            calls.set_name(name)
            yield from copy_members(cursor, calls.write)
        except (ValueError, RecursionError):
            calls.abandon()
            return False
        calls.complete()
        for ending in (CALL, END):
            yield from cursor.accept_word(ending, or_cut_short=True)
        cursor.take()
        return True


def _header_part(text: str) -> str:
    """Returns the start of a message with no `<|message|>` that is its header, which may be cut off within a word."""
    match = _WELL_FORMED.match(text)
    assert match
    return text if any(word.startswith(text[match.end() :]) for word in _HEADER_WORDS) else match[0]
