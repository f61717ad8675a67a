"""A route's handler as an ASGI application, with its span and its errors."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import structlog
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from splitfire.errors import ClientDisconnected, Code, RequestError
from splitfire.services.gateway.api.context import CONTEXT, RequestContext
from splitfire.services.gateway.api.validation import Model
from splitfire.services.gateway.observability import log_failure
from splitfire.telemetry import tracing
from splitfire.telemetry.logs import describe_failure

log = structlog.get_logger()

Handler = Callable[[RequestContext], Awaitable[None]]


def route(method: str, path: str, handler: Handler, body: type[Model] | None = None) -> Route:
    """Returns a route. /openapi.json describes it by the handler's docstring and the model of its body."""
    return Route(path, Endpoint(method, path, handler, body), methods=[method])


class Endpoint:
    """One method of one path."""

    def __init__(self, method: str, path: str, handler: Handler, body: type[Model] | None) -> None:
        self.method = method
        self.path = path
        self.handler = handler
        self.body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope["state"][CONTEXT]
        span: Span = INVALID_SPAN
        if self.method == "POST":  # not the probes and scrapes
            caller = tracing.caller_context(context.header("traceparent"), context.header("tracestate"))
            url = {"url.path": scope["path"], "url.scheme": scope["scheme"]}
            attributes = {"http.request.method": "POST", "http.route": self.path, **url}
            span = tracing.tracer.start_span(f"POST {self.path}", caller, SpanKind.SERVER, attributes)
        with structlog.contextvars.bound_contextvars(request_id=context.request_id), tracing.use_span(span):
            try:
                await self._answer(context)
            finally:
                status = context.status
                error_type = str(status.value) if status and status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
                tracing.end_span(span, error_type, {"http.response.status_code": status.value} if status else None)

    async def _answer(self, context: RequestContext) -> None:
        try:
            with context.body_share:
                await self.handler(context)
            return
        except ClientDisconnected:
            return
        except RequestError as error:
            if self.method == "POST":  # not the health probes
                log_failure(error)
            # The answer may wait for the rest of the body, and the traceback's frames hold what has been read of it.
            failure = error.with_traceback(None)
        except Exception as error:
            log.error("request failed", exception=describe_failure(error))
            failure = RequestError("internal error; the server's log has the cause", Code.INTERNAL)
        await context.respond_error(failure)
