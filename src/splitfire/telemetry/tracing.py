"""Starts and ends OpenTelemetry's spans, with None in the place of a span where there is no trace.

OpenTelemetry is imported only once an exporter is set up or a caller sends a trace context. With no exporter, the
caller's span stands in for all of its children, so that logs and calls to other services still carry its trace.

No attribute may hold a prompt, a completion, a key or an error's message.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal

from splitfire.errors import ClientDisconnected, Code, RequestError

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

CANCELLED, WORKER_LOST = "CANCELLED", "WORKER_LOST"
# The values of `error.type` that are the caller's own doing, and so do not give a span the status ERROR.
_NOT_SERVER_ERRORS = {CANCELLED, *(code.name for code in Code if code not in (Code.INTERNAL, Code.UNAVAILABLE))}

tracer: Tracer | None = None  # set once spans are exported
_current: ContextVar[Span | None] = ContextVar("span", default=None)


def remote_span(traceparent: str | None, tracestate: str | None = None) -> Span | None:
    """Returns the span that another process's W3C headers name. A malformed header counts as none."""
    if not traceparent:
        return None
    from opentelemetry.trace import get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers = {"traceparent": traceparent} | ({"tracestate": tracestate} if tracestate else {})
    span = get_current_span(TraceContextTextMapPropagator().extract(headers))
    return span if span.get_span_context().is_valid else None


def start_span(
    name: str,
    parent: Span | None,
    attributes: Mapping[str, Any] | None = None,
    kind: Literal["INTERNAL", "SERVER", "CLIENT"] = "INTERNAL",
) -> Span | None:
    """Starts a child of `parent`. Only a SERVER span can begin a trace."""
    if not tracer or not (parent or kind == "SERVER"):
        return parent
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind, set_span_in_context

    context = set_span_in_context(parent, Context()) if parent else Context()
    return tracer.start_span(name, context, SpanKind[kind], attributes)


def end_span(span: Span | None, error_type: str | None = None, attributes: Mapping[str, Any] | None = None) -> None:
    """Ends a span, with its last attributes. Later calls do nothing."""
    if span and span.is_recording():
        span.set_attributes(attributes or {})
        if error_type:
            span.set_attribute("error.type", error_type)
        if is_server_error(error_type):
            from opentelemetry.trace import StatusCode

            span.set_status(StatusCode.ERROR)
        span.end()


@contextmanager
def use_span(span: Span | None) -> Iterator[None]:
    """Makes a span the current one, to which log lines and gRPC calls belong."""
    token = _current.set(span)
    try:
        yield
    finally:
        _current.reset(token)


def current_span() -> Span | None:
    return _current.get()


def trace_id(span: Span | None) -> str:
    return f"{span.get_span_context().trace_id:032x}" if span else ""


def traceparent(span: Span | None) -> str:
    """Returns the W3C header that names a span."""
    if not span:
        return ""
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(span))
    return headers.get("traceparent", "")


def server_attributes(address: str) -> dict[str, Any]:
    """Returns the attributes by which a CLIENT span names the service at HOST:PORT."""
    host, _, port = address.rpartition(":")
    return {"server.address": host.strip("[]"), "server.port": int(port)}


def error_type(error: BaseException) -> str:
    """Returns a failure's `error.type`, which is the name of a gRPC status code."""
    if isinstance(error, RequestError):
        return error.code.name
    return CANCELLED if isinstance(error, ClientDisconnected) or not isinstance(error, Exception) else "INTERNAL"


def is_server_error(error_type: str | None) -> bool:
    return bool(error_type) and error_type not in _NOT_SERVER_ERRORS
