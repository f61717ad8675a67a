"""Splits a chat's completion into reasoning, text and tool calls, as it arrives. Every API gets its results."""

from dataclasses import replace
from typing import NamedTuple

from splitfire.chat.cursor import Cursor, Step
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import ToolCall, ToolUse
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.reading import CallReader
from splitfire.tokenizer.stops import StopMatcher


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class OutputParser:
    """An incremental parser of one completion.

    A call is given only once it is whole, since until then it may turn out malformed, and so be text.

    White space around the reasoning, and between calls and the ends of the completion, is dropped. Stop strings are
    looked for only in the text, so they cut neither the reasoning nor a call.
    """

    def __init__(self, reasoning: Reasoning | None, format: Format, use: ToolUse) -> None:
        self.called = False
        self.stops: StopMatcher | None = None  # may be set before the first piece
        self._parallel = use.parallel
        self._cursor = Cursor()
        self._reasoning = self._text = ""
        self._calls: list[ToolCall] = []
        self._space = _TrailingSpace()
        self._trims_start = False
        self._has_text = False
        self._thinking = bool(reasoning and reasoning.opened)
        self._reader = CallReader(self._cursor, format, use, self._on_call) if use.allowed() else None
        # A grammar closes the reasoning before any call that it holds to a schema.
        calls_unclosed = self._reader and format.ends_reasoning and not use.needs_grammar()
        self._unclosed = _UnclosedCalls(format, use) if calls_unclosed else None
        self._steps = self._read(reasoning, format, self._reader)

    @property
    def complete(self) -> bool:
        """Whether the one call that was allowed has been made."""
        return self.called and not self._parallel

    @property
    def in_reasoning(self) -> bool:
        return self._thinking

    @property
    def in_reasoning_or_call(self) -> bool:
        """Whether the next piece would become a part of the reasoning, or of a call's name or arguments."""
        return self._thinking or bool(self._reader and self._reader.in_slot)

    def push(self, piece: str, *, last: bool) -> Parsed:
        """Takes the next piece of text, and returns what is now certain."""
        self._cursor.feed(piece, last=last)
        next(self._steps, None)
        parsed = Parsed(self._reasoning, self._text, tuple(self._calls))
        self._reasoning = self._text = ""
        self._calls.clear()
        return parsed

    def close(self) -> None:
        """Breaks the reference cycles that would keep the request's tools in memory until a full collection."""
        self._steps.close()
        self._reader = None
        if self._unclosed:
            self._unclosed.release()

    def _read(self, reasoning: Reasoning | None, format: Format, reader: CallReader | None) -> Step[None]:
        cursor, stops = self._cursor, self.stops
        if reasoning:
            yield from self._read_reasoning(reasoning)
        if reader and format.bare_start and not (stops and stops.stopped):
            yield from cursor.skip_space()
            self._add_text(cursor.take())
            if (yield from cursor.peek()) == format.bare_start:
                yield from reader.read_calls()
        markers = format.markers if reader else ()
        while True:
            marker = cursor.seek(markers)
            self._add_text(cursor.take())
            if marker:
                self._stop_at(marker)
            if stops and stops.stopped:
                break
            if reader and marker:
                cursor.at += len(marker)
                yield from reader.read_calls()
            elif cursor.ended:
                break
            else:
                yield
        if stops:
            self._give(stops.flush())
        if not self.called:
            self._text += self._space.take()

    def _read_reasoning(self, reasoning: Reasoning) -> Step[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if not (yield from cursor.accept(reasoning.opening)) and not reasoning.opened:
            return
        self._trims_start = self._thinking = True
        yield from cursor.skip_space()
        cursor.take()
        space, unclosed = _TrailingSpace(), self._unclosed
        markers = (reasoning.closing, *(unclosed.markers if unclosed else ()))
        while True:
            marker = cursor.seek(markers)
            text = cursor.take()
            self._reasoning += space.hold_from(unclosed.push(text) if unclosed else text)
            if unclosed and marker and marker != reasoning.closing:
                cursor.at += len(marker)
                self._reasoning += space.hold_from(unclosed.push_marker(cursor.take()))
            elif marker or cursor.ended:
                break
            else:
                yield
        if unclosed:
            calls = [] if marker else unclosed.final_calls()
            held = unclosed.release()
            self._reasoning += space.hold_from("" if calls else held)
            for call in calls:
                self._on_call(call)
        if (yield from cursor.accept(reasoning.closing)):
            self._stop_at(reasoning.closing)
        cursor.take()
        self._thinking = False

    def _stop_at(self, marker: str) -> None:
        """Obeys a stop string that is the marker after the reasoning or before a call, since it cuts neither."""
        if (stops := self.stops) and not stops.stopped and marker in stops.stops.strings:
            stops.stopped = marker

    def _add_text(self, text: str) -> None:
        if self._trims_start and not self._has_text:
            text = text.lstrip()
        if text and not self.complete:
            self._has_text = self._has_text or not text.isspace()
            if stops := self.stops:
                text = "" if stops.stopped else stops.push(text)
            self._give(text)

    def _give(self, text: str) -> None:
        self._text += self._space.hold_from(text)

    def _on_call(self, call: ToolCall) -> None:
        if self.complete or (self.stops and self.stops.stopped):
            return
        if self.stops:
            self._give(self.stops.flush())
        if not self._has_text:
            self._space.take()
        self._calls.append(call)
        self.called = self._trims_start = True


class _UnclosedCalls:
    """Holds back the calls within a block of reasoning. They are real if the completion ends with them, block unclosed.

    Any others are the model's drafts, and stay a part of its reasoning.
    """

    def __init__(self, format: Format, use: ToolUse) -> None:
        self.markers = format.markers
        self._format = format
        self._use = replace(use, parallel=True)
        self._parser: OutputParser | None = None  # of the held text
        self._held: list[str] = []
        self._calls: list[ToolCall] = []

    def push_marker(self, marker: str) -> str:
        self._parser = self._parser or OutputParser(None, self._format, self._use)
        return self.push(marker)

    def push(self, text: str) -> str:
        """Returns the text that is now known to be reasoning."""
        if not self._parser:
            return text
        self._held.append(text)
        parsed = self._parser.push(text, last=False)
        self._calls += parsed.calls
        return self.release() if parsed.text.strip() else ""

    def final_calls(self) -> list[ToolCall]:
        """Returns the held calls, at the completion's end, unless text follows them."""
        if not self._parser:
            return []
        parsed = self._parser.push("", last=True)
        return [] if parsed.text.strip() else [*self._calls, *parsed.calls]

    def release(self) -> str:
        """Returns the held text, and forgets it."""
        if self._parser:
            self._parser.close()
        held = "".join(self._held)
        self._parser, self._held, self._calls = None, [], []
        return held


class _TrailingSpace:
    """White space that is held until text follows it."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def hold_from(self, text: str) -> str:
        """Returns what was held and `text`, up to the last character that is not white space."""
        kept = text.rstrip()
        certain = self.take() + kept if kept and self._pieces else kept
        if len(kept) < len(text):
            self._pieces.append(text[len(kept) :])
        return certain

    def take(self) -> str:
        pieces, self._pieces = self._pieces, []
        return "".join(pieces)
