"""Collects a completion's tool calls as they are parsed, both whole and as the deltas that are streamed."""

import secrets
from collections.abc import Callable
from io import StringIO

from splitfire.chat.tools.calls import CallStatus, ToolCall, ToolCallDelta

# A call is held back until its arguments are longer than this. A delta cannot be taken back, so a short call that
# turns out malformed is then only text, and holding it costs the client a few tokens' time.
HELD_CHARS = 64


class CallStream:
    """The tool calls of one completion. One call is open at a time.

    A call's closing brace is written only once the call is known to be well-formed, so the deltas of an abandoned
    call never join to valid JSON.
    """

    def __init__(self, on_start: Callable[[], bool], on_complete: Callable[[], None]) -> None:
        """`on_start` is called before a call's first delta, and returns whether the client is to get the call."""
        self._on_start = on_start
        self._on_complete = on_complete
        self._calls: list[ToolCall] = []
        self._deltas: list[ToolCallDelta] = []
        self._index = 0
        self._reset()

    def set_name(self, name: str) -> None:
        self.name = name
        self.write("")

    def write(self, members: str) -> None:
        """Adds JSON text to the open call's arguments, whose own braces are left out."""
        self._arguments.write(members)
        if not self.started and self.name and self._arguments.tell() >= HELD_CHARS:
            self._start()

    def complete(self) -> None:
        """Ends the open call, which is well-formed."""
        self._arguments.write("}")
        if not self.started:
            self._start()
        if self._id:
            self._calls.append(ToolCall(self._id, self.name, self._arguments.getvalue()))
            self._on_complete()
        self._end("complete")

    def abandon(self) -> None:
        """Ends the open call, which is malformed or cut off."""
        self._end("abandoned")

    def take(self) -> tuple[tuple[ToolCall, ...], tuple[ToolCallDelta, ...]]:
        """Returns the calls that were completed since the last `take`, and all the new deltas."""
        if self._id and self._arguments.tell() > self._sent_chars:
            self._add_delta("open")
        calls, deltas = tuple(self._calls), tuple(self._deltas)
        self._calls.clear()
        self._deltas.clear()
        return calls, deltas

    def _start(self) -> None:
        self.started = True
        if self._on_start():
            self._id = f"call_{secrets.token_hex(12)}"

    def _end(self, status: CallStatus) -> None:
        if self._id:
            self._add_delta(status)
            self._index += 1
        self._reset()

    def _add_delta(self, status: CallStatus) -> None:
        self._arguments.seek(self._sent_chars)
        piece = self._arguments.read()
        self._deltas.append(ToolCallDelta(self._index, self._id, self.name, piece, not self._sent_chars, status))
        self._sent_chars += len(piece)

    def _reset(self) -> None:
        self.name = ""
        self.started = False  # the open call can no longer be taken back
        self._id = ""  # once it has started, unless the client is not to get it
        self._arguments = StringIO()
        self._arguments.write("{")
        self._sent_chars = 0
