"""What the Responses and Messages APIs share: a completion is a list of blocks, which open, grow and close in turn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from orjson import dumps

from splitfire.chat.tools.calls import ToolCallDelta
from splitfire.services.gateway.api.validation import Json
from splitfire.services.gateway.output import CompletionOutput
from splitfire.services.gateway.request import Request
from splitfire.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class BlockRenderer(ABC):
    """Renders one response as blocks. A whole one is a stream whose events are not sent, so the two cannot differ."""

    def __init__(self, *, stream: bool, shows_reasoning: bool) -> None:
        self.blocks: list[Json] = []
        self.finish_reason = FINISH_REASON_UNSPECIFIED
        self.stop_string = ""
        self.context_full = False
        self._stream = stream
        self._shows_reasoning = shows_reasoning
        self._events: list[bytes] = []
        self._kind: Kind | None = None  # of the last block, while it is open
        self._text = bytearray()  # of that block

    def start(self, request: Request) -> bytes:
        self._begin(request)
        return self._take_events()

    def events(self, outputs: Sequence[CompletionOutput]) -> bytes:
        self.gather(outputs)
        return self._take_events()

    def text_event(self, choice: int) -> None:
        """A block's text is kept for its closing event, so every token must pass through `events`."""
        return None

    def last_events(self, request: Request) -> bytes:
        self._end(request)
        return self._take_events()

    def gather(self, outputs: Sequence[CompletionOutput]) -> None:
        for output in outputs:
            if output.finish_reason:
                self.finish_reason, self.stop_string = output.finish_reason, output.stop_string
                self.context_full = output.context_full
            if output.scores:
                self._take_scores(output)
            pieces = output.tool_call_deltas if self._stream else ()
            if pieces and not pieces[0].first:
                self._write_call(pieces[0])
                pieces = pieces[1:]
            if output.reasoning and self._shows_reasoning:
                self._write(Kind.REASONING, output.reasoning)
            if output.text:
                self._write(Kind.TEXT, output.text)
            if output.tool_calls and not self._stream:
                pieces = [
                    ToolCallDelta(0, each.id, each.name, each.arguments, True, "complete") for each in output.tool_calls
                ]
            for piece in pieces:
                self._write_call(piece)
            if output.finish_reason:
                if not self.blocks:  # clients look at the first block without asking whether there is one
                    self._write(Kind.TEXT, "")
                self._close_block()

    def send(self, kind: str, **fields: Any) -> None:
        if self._stream:
            self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), dumps({"type": kind, **fields})))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _write(self, kind: Kind, text: str) -> None:
        if kind is not self._kind:
            self._close_block()
            self._kind = kind
            self._open(kind)
        self._text += text.encode()
        if self._stream:
            self._grow(kind, text)

    def _write_call(self, piece: ToolCallDelta) -> None:
        if piece.first:
            self._close_block()
            self._kind = Kind.CALL
            self._open_call(piece.id, piece.name)
        if piece.arguments:
            self._write(Kind.CALL, piece.arguments)
        if piece.status != "open":
            self._close_block(complete=piece.status == "complete")

    def _close_block(self, *, complete: bool = False) -> None:
        if self._kind is Kind.CALL:
            self._close_call(self._text.decode(), complete)
        elif self._kind:
            self._close(self._kind, self._text.decode())
        self._kind, self._text = None, bytearray()

    def _take_scores(self, output: CompletionOutput) -> None:  # noqa: B027
        """Sees a scored token before its text is written."""

    @abstractmethod
    def _begin(self, request: Request) -> None: ...

    @abstractmethod
    def _open(self, kind: Kind) -> None: ...

    @abstractmethod
    def _open_call(self, call_id: str, name: str) -> None: ...

    @abstractmethod
    def _grow(self, kind: Kind, text: str) -> None:
        """Sends the event for a piece of the open block."""

    @abstractmethod
    def _close(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _close_call(self, arguments: str, complete: bool) -> None:
        """A call that is not complete was cut off or malformed after its first piece had been streamed."""

    @abstractmethod
    def _end(self, request: Request) -> None: ...
