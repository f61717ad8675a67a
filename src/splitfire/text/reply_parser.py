"""Splits a chat's reply into reasoning, text and tool calls, as it arrives. Every front door gets its results."""

from typing import NamedTuple

from splitfire.text.cursor import Cursor, Step
from splitfire.text.reasoning import Reasoning
from splitfire.text.tools.calls import ToolCall, ToolUse
from splitfire.text.tools.formats import Format
from splitfire.text.tools.reading import CallReader


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class ReplyParser:
    """A call is given only once it is whole, since until then it may turn out malformed, and so be text.

    White space around the reasoning, and between calls and the ends of the reply, is dropped.
    """

    def __init__(self, reasoning: Reasoning | None, format: Format, use: ToolUse) -> None:
        self.called = False
        self._parallel = use.parallel
        self._cursor = Cursor()
        self._reasoning = self._text = ""
        self._calls: list[ToolCall] = []
        self._space = ""  # held until text follows it
        self._trims_start = False
        self._has_text = False
        tools = use.allowed()
        reader = CallReader(self._cursor, format, use, self._on_call) if tools else None
        self._steps = self._read(reasoning, format, reader)

    @property
    def complete(self) -> bool:
        """The one call that was allowed has been made."""
        return self.called and not self._parallel

    def push(self, piece: str, *, last: bool) -> Parsed:
        """What is now certain."""
        self._cursor.text += piece
        self._cursor.ended = last
        next(self._steps, None)
        parsed = Parsed(self._reasoning, self._text, tuple(self._calls))
        self._reasoning = self._text = ""
        self._calls.clear()
        return parsed

    def _read(self, reasoning: Reasoning | None, format: Format, reader: CallReader | None) -> Step[None]:
        cursor = self._cursor
        if reasoning:
            yield from self._read_reasoning(reasoning)
        if reader and format.bare_start:
            yield from cursor.skip_space()
            self._add_text(cursor.take())
            if (yield from cursor.peek()) == format.bare_start:
                yield from reader.read_calls()
        markers = format.markers if reader else ()
        while True:
            marker = cursor.seek(markers)
            self._add_text(cursor.take())
            if reader and marker:
                cursor.at += len(marker)
                yield from reader.read_calls()
            elif cursor.ended:
                break
            else:
                yield
        if not self.called and (self._has_text or not self._trims_start):
            self._text += self._space

    def _read_reasoning(self, reasoning: Reasoning) -> Step[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if not (yield from cursor.accept(reasoning.opening)) and not reasoning.opened:
            return
        self._trims_start = True
        yield from cursor.skip_space()
        cursor.take()
        space = ""
        while True:
            closed = cursor.seek([reasoning.closing])
            thought = space + cursor.take()
            self._reasoning += (kept := thought.rstrip())
            space = thought[len(kept) :]
            if closed or cursor.ended:
                break
            yield
        yield from cursor.accept(reasoning.closing)
        cursor.take()

    def _add_text(self, text: str) -> None:
        if self.complete:
            return
        text = self._space + text
        kept = text.rstrip()
        self._space = text[len(kept) :]
        if kept:
            self._text += kept.lstrip() if self._trims_start and not self._has_text else kept
            self._has_text = True

    def _on_call(self, call: ToolCall) -> None:
        if not self.complete:
            self._calls.append(call)
            self.called = self._trims_start = True
