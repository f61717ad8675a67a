"""Spans, as the rest of the code sees them. While tracing is off, they only carry the caller's context along."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from splitfire.errors import ClientDisconnected, RequestError

Value = str | int | float | Sequence[str]
Attributes = Mapping[str, Value]

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?=-|$)")


class Span:
    """A span that records nothing. No attribute may hold a prompt, a completion, a key or an error's message."""

    def __init__(self, traceparent: str = "", tracestate: str = "") -> None:
        self.traceparent = traceparent
        self.tracestate = tracestate

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    def child(self, name: str, attributes: Attributes | None = None, *, server: bool = False) -> "Span":
        """Starts a child span. A `server` span answers another process, and only it can begin a trace."""
        if _recorder and (server or self.traceparent):
            return _recorder(self, name, attributes, server)
        return Span(self.traceparent, self.tracestate)

    def set(self, attributes: Attributes) -> None:
        pass

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        pass

    def end(self, error_type: str | None = None) -> None:
        """Ends the span. Later calls do nothing."""

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the current span, to which log lines and gRPC calls belong."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


NO_SPAN = Span()

_current = ContextVar("span", default=NO_SPAN)
_recorder: Callable[[Span, str, Attributes | None, bool], Span] | None = None


def record_with(recorder: Callable[[Span, str, Attributes | None, bool], Span]) -> None:
    global _recorder
    _recorder = recorder


def current() -> Span:
    return _current.get()


def remote(traceparent: str | None, tracestate: str | None = None) -> Span:
    """Returns another process's span. As W3C Trace Context asks, a malformed header counts as none."""
    match = _TRACEPARENT.match(traceparent or "")
    return Span(match[0], tracestate or "") if match else NO_SPAN


def error_type(error: BaseException) -> str:
    if isinstance(error, RequestError):
        return error.code.name
    return "CANCELLED" if isinstance(error, ClientDisconnected) or not isinstance(error, Exception) else "INTERNAL"
