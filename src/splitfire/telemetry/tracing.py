"""The OpenTelemetry tracer, and what all of our spans have in common: W3C headers, errors and addresses.

With no exporter, the caller's span stands in for all of its children, so that logs and calls to other services still
carry its trace. No attribute may hold a prompt, a completion, a key or an error's message.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from splitfire.errors import ClientDisconnected, Code, RequestError

CANCELLED, WORKER_LOST = "CANCELLED", "WORKER_LOST"
# The values of `error.type` that are the caller's own doing, and so do not give a span the status ERROR.
_NOT_SERVER_ERRORS = {CANCELLED, *(code.name for code in Code if code not in (Code.INTERNAL, Code.UNAVAILABLE))}
_W3C = TraceContextTextMapPropagator()

tracer = trace.ProxyTracerProvider().get_tracer("splitfire")
# By default, OpenTelemetry would record an exception's message, which may quote a request.
use_span = partial(trace.use_span, record_exception=False, set_status_on_exception=False)


def caller_context(traceparent: str | None, tracestate: str | None = None) -> Context:
    """Returns the context that another process's W3C headers name. It is empty if they are absent or malformed."""
    return _W3C.extract({"traceparent": traceparent, "tracestate": tracestate}) if traceparent else Context()


def tracer_within(context: Context | None = None) -> trace.Tracer:
    """Returns a tracer that makes no span outside a trace, for work that should never begin one of its own."""
    return tracer if trace.get_current_span(context).get_span_context().is_valid else trace.NoOpTracer()


def end_span(span: Span, error_type: str | None = None, attributes: Mapping[str, Any] | None = None) -> None:
    """Ends a span with its outcome and its last attributes. Later calls do nothing."""
    if span.is_recording():
        span.set_attributes(attributes or {})
        if error_type:
            span.set_attribute("error.type", error_type)
        if is_server_error(error_type):
            span.set_status(StatusCode.ERROR)
        span.end()


def trace_id(span: Span) -> str:
    context = span.get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else ""


def traceparent(span: Span) -> str:
    """Returns the W3C header that names a span, or nothing outside a trace."""
    headers: dict[str, str] = {}
    _W3C.inject(headers, trace.set_span_in_context(span))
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
