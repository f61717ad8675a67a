"""What the Responses and Messages APIs share: a reply is a list of blocks, which open, grow and close in turn."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from orjson import dumps

from splitfire.chat.tools.calls import ToolCall
from splitfire.services.gateway.output import CompletionOutput, Usage
from splitfire.v1.sampling_pb2 import FINISH_REASON_UNSPECIFIED

# A long call is sent only once it is whole. Meanwhile, a client must not take the stream for dead.
KEEP_ALIVE_TOKENS = 128

Json = dict[str, Any]


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()


class BlockRenderer(ABC):
    """For one response. A whole one is a stream whose events are not sent, so that the two cannot differ."""

    def __init__(self, *, stream: bool) -> None:
        self.blocks: list[Json] = []
        self.finish_reason = FINISH_REASON_UNSPECIFIED
        self.stop_string = ""
        self.context_full = False
        self.reasoning_tokens = 0
        self._stream = stream
        self._events: list[bytes] = []
        self._kind: Kind | None = None  # of the last block, while it is open
        self._text = bytearray()  # of that block
        self._tokens = self._silent_tokens = 0

    def first_events(self, usage: Usage) -> bytes:
        self._begin(usage)
        return self._take_events()

    def events(self, deltas: Sequence[CompletionOutput]) -> bytes:
        self.gather(deltas)
        return self._take_events()

    def last_events(self, usage: Usage) -> bytes:
        self._end(usage)
        return self._take_events()

    def gather(self, deltas: Sequence[CompletionOutput]) -> None:
        for delta in deltas:
            self._tokens += delta.token_id is not None
            self._silent_tokens += 1
            self.finish_reason, self.stop_string = delta.finish_reason, delta.stop_string
            if delta.reasoning:
                self.reasoning_tokens = self._tokens
                self._write(Kind.REASONING, delta.reasoning)
            if delta.text:
                self._write(Kind.TEXT, delta.text)
            for call in delta.tool_calls:
                self._close_block()
                self._call(call)
            if delta.finish_reason:
                self.context_full = delta.context_full
                if not self.blocks:  # clients look at the first block without asking whether there is one
                    self._write(Kind.TEXT, "")
                self._close_block()
            elif self._silent_tokens >= KEEP_ALIVE_TOKENS:
                self._keep_alive()

    def send(self, kind: str, **fields: Any) -> None:
        self._silent_tokens = 0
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
        self._grow(kind, text)

    def _close_block(self) -> None:
        if self._kind:
            self._close(self._kind, self._text.decode())
            self._kind, self._text = None, bytearray()

    @abstractmethod
    def _begin(self, usage: Usage) -> None: ...

    @abstractmethod
    def _open(self, kind: Kind) -> None: ...

    @abstractmethod
    def _grow(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _close(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _call(self, call: ToolCall) -> None: ...

    @abstractmethod
    def _keep_alive(self) -> None: ...

    @abstractmethod
    def _end(self, usage: Usage) -> None: ...
