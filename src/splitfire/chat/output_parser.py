"""Splits a chat's completion into reasoning, text and tool calls, as it arrives. Every API gets its results."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from splitfire.chat.cursor import Cursor, Step
from splitfire.chat.reasoning import Reasoning
from splitfire.chat.tools.calls import ToolCall, ToolCallDelta, ToolUse
from splitfire.chat.tools.formats import Format
from splitfire.chat.tools.reading import CallReader
from splitfire.chat.tools.streaming import CallStream
from splitfire.tokenizer.stops import StopMatcher

_Test = Callable[[str], object]


class Parsed(NamedTuple):
    """What one piece of a completion has made certain.

    A delta that continues an open call comes before the reasoning and the text, and the other deltas after them.
    """

    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]  # those that are now whole
    call_deltas: tuple[ToolCallDelta, ...]  # the same calls, and any that is still open, for streaming


class OutputParser:
    """An incremental parser of one completion.

    A call that turns out malformed or is cut off becomes text, even if some of its deltas have been given.

    White space around the reasoning, and between calls and the ends of the completion, is dropped. Stop strings are
    looked for only in the text, so they cut neither the reasoning nor a call.
    """

    def __init__(self, reasoning: Reasoning | None, format: Format, use: ToolUse) -> None:
        self.called = False
        self.complete = False  # the one call that was allowed has been made
        self.in_reasoning = bool(reasoning and reasoning.opened)  # the next piece would be a part of the reasoning
        self.stops: StopMatcher | None = None  # may be set before the first piece
        self._parallel = use.parallel
        self._cursor = Cursor()
        self._reasoning = self._text = ""
        self._space = _TrailingSpace()
        self._reasoning_space = _TrailingSpace()
        self._trims_start = bool(reasoning and reasoning.closed)
        self._has_text = False
        self._passes_through: _Test | None = None  # while nothing is held: whether a piece needs no parsing
        self._calls = CallStream(self._on_call_start, self._on_call_complete) if use.allowed() else None
        self._reader = CallReader(self._cursor, format, use, self._calls) if self._calls else None
        # A grammar closes the reasoning before any call that it holds to a schema.
        self._unclosed = _UnclosedCalls(format, use) if reasoning and self._calls and not use.needs_grammar() else None
        self._steps = self._read(reasoning, format, self._reader)

    @property
    def in_reasoning_or_call(self) -> bool:
        """Whether the next piece would become a part of the reasoning, or of a call's name or arguments."""
        return self.in_reasoning or bool(self._reader and self._reader.in_slot)

    def push(self, piece: str, *, last: bool) -> Parsed:
        """Takes the next piece of text, and returns what is now certain."""
        if self._passes_through and not last and self._passes_through(piece):
            # Most tokens take this path, and a named tuple's own constructor would double its cost.
            return tuple.__new__(Parsed, (piece, "", (), ()) if self.in_reasoning else ("", piece, (), ()))
        self._passes_through = None
        self._cursor.feed(piece, last=last)
        next(self._steps, None)
        calls, deltas = self._calls.take() if self._calls else ((), ())
        parsed = Parsed(self._reasoning, self._text, calls, deltas)
        self._reasoning = self._text = ""
        return parsed

    def close(self) -> None:
        """Breaks the reference cycles that would keep the request's tools in memory until a full collection."""
        self._steps.close()
        self._reader = self._calls = None
        if self._unclosed:
            self._unclosed.release()

    def _read(self, reasoning: Reasoning | None, format: Format, reader: CallReader | None) -> Step[None]:
        cursor, stops = self._cursor, self.stops
        tags = (yield from self._read_start(reasoning)) if reasoning else ()
        if reader and format.bare_starts and not (stops and stops.stopped):
            yield from cursor.skip_space()
            self._add_text(cursor.take())
            if (first := (yield from cursor.peek())) in format.bare_starts:
                yield from reader.read_calls(first)
        markers = (*(format.all_markers if reader else ()), *tags)
        while True:
            marker = cursor.seek(markers)
            self._add_text(cursor.take())
            if marker:
                self._stop_at(marker)
            if stops and stops.stopped:
                break
            if reasoning and marker and marker in tags:
                yield from self._read_tag(marker, reasoning)
            elif reader and marker:
                cursor.at += len(marker)
                if marker in format.text_tags:
                    cursor.take()
                yield from reader.read_calls(marker)
            elif cursor.ended:
                break
            else:
                yield from self._wait_for_text(markers)
        self._end_text()

    def _wait_for_text(self, markers: tuple[str, ...]) -> Step[None]:
        if self._has_text and self._cursor.drained and not (self.stops or self._space or self.complete):
            self._passes_through = plain_test(markers)
        yield

    def _end_text(self) -> None:
        if self.stops:
            self._give(self.stops.flush())
        if not self.called:
            self._text += self._space.take()

    def _read_start(self, reasoning: Reasoning) -> Step[tuple[str, ...]]:
        """Reads the reasoning that opens the completion. Returns the tags that the text may have besides calls'."""
        if reasoning.recurs or not reasoning.closed:
            yield from self._read_reasoning(reasoning)
        if reasoning.answer_tags and self._trims_start:
            opening, closing = reasoning.answer_tags
            if (yield from self._cursor.accept_word(opening)):
                self._cursor.take()
                return (closing,)
        return (reasoning.opening + reasoning.label, reasoning.closing) if reasoning.recurs else ()

    def _read_tag(self, tag: str, reasoning: Reasoning) -> Step[None]:
        """Reads a later block of reasoning, or a closing tag, which is dropped if it stands at an end of the text."""
        cursor = self._cursor
        if tag.startswith(reasoning.opening):
            yield from self._read_reasoning(reasoning)
            return
        cursor.at += len(tag)
        yield from cursor.skip_space()
        if not self._has_text or not (yield from cursor.peek()):
            cursor.take()

    def _read_reasoning(self, reasoning: Reasoning) -> Step[None]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (yield from cursor.accept_any(reasoning.openings)):
            yield from cursor.accept(reasoning.label.rstrip())
        elif not reasoning.opened:
            return
        self._trims_start = self.in_reasoning = True
        yield from cursor.skip_space()
        cursor.take()
        space, unclosed = self._reasoning_space, self._unclosed
        markers = (*reasoning.closings, *(unclosed.markers if unclosed else ()))
        while True:
            marker = cursor.seek(markers)
            text = cursor.take()
            self._reasoning += space.hold_from(unclosed.push(text) if unclosed else text)
            if unclosed and marker and marker not in reasoning.closings:
                cursor.at += len(marker)
                self._reasoning += space.hold_from(unclosed.push_marker(cursor.take()))
            elif marker or cursor.ended:
                break
            else:
                if cursor.drained and not (space or (unclosed and unclosed.holding)):
                    self._passes_through = plain_test(markers)
                yield
        if closing := (yield from cursor.accept_any(reasoning.closings)):
            self._stop_at(closing)
        self.in_reasoning = False
        if unclosed:
            draft = yield from self._settle(unclosed)
            self._reasoning += space.hold_from(draft)
        cursor.take()

    def _settle(self, unclosed: "_UnclosedCalls") -> Step[str]:
        """Makes the calls that ended the reasoning, if no answer follows. Otherwise returns their text: a draft."""
        calls = [] if self.stops and self.stops.stopped else unclosed.final_calls()
        held = unclosed.release()
        if not calls or not self._calls:
            return held
        yield from self._cursor.skip_space()
        if (yield from self._cursor.peek()):
            return held
        for call in calls:
            self._calls.set_name(call.name)
            self._calls.write(call.arguments[1:-1])
            self._calls.complete()
        return ""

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

    def _on_call_start(self) -> bool:
        if self.complete or (self.stops and self.stops.stopped):
            return False
        if self.stops:
            self._give(self.stops.flush())
        return True

    def _on_call_complete(self) -> None:
        if not self._has_text:
            self._space.take()
        self.called = self._trims_start = True
        self.complete = not self._parallel


@cache
def plain_test(markers: tuple[str, ...]) -> _Test:
    """Returns a test for a piece in which no marker can start, and which does not end with white space."""
    starts = re.escape("".join({marker[0] for marker in markers}))
    return re.compile((f"[^{starts}]" if starts else "(?s:.)") + r"++(?<!\s)").fullmatch


class _UnclosedCalls:
    """Holds back the calls within a block of reasoning, since models sometimes call without closing the block first.

    They are real if the completion ends with them. Any others are the model's drafts, and stay a part of its reasoning.
    """

    def __init__(self, format: Format, use: ToolUse) -> None:
        self.markers = format.all_markers
        self._format = format
        self._use = replace(use, parallel=True)
        self._parser: OutputParser | None = None  # of the held text
        self._held: list[str] = []
        self._calls: list[ToolCall] = []

    @property
    def holding(self) -> bool:
        return self._parser is not None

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
        """Returns the held calls, at the reasoning's end, unless text follows them."""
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

    def __bool__(self) -> bool:
        return bool(self._pieces)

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
