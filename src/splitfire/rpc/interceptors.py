"""Turns a handler's exceptions into gRPC statuses, and gives its call a span."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
import structlog

from splitfire.errors import Code, RequestError
from splitfire.telemetry import tracing
from splitfire.telemetry.logs import describe_failure

log = structlog.get_logger()

_FRONT_DOOR = "/splitfire.v1.GatewayService/"
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}
# By whether the request and the response stream.
_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class ErrorInterceptor(grpc.aio.ServerInterceptor):
    """A RequestError becomes its own status. Any other exception is logged, and the caller sees only INTERNAL."""

    def __init__(self) -> None:
        self._guarded: dict[str, Any] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if method not in self._guarded:
            handler = await continuation(handler_call_details)
            if handler is None:
                return None
            kind, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
            self._guarded[method] = make_handler(
                _guard(method, getattr(handler, kind)), handler.request_deserializer, handler.response_serializer
            )
        return self._guarded[method]


def _guard(method: str, behavior: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    async def guarded(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        span = _server_span(method, context)
        with span.active():
            try:
                result = behavior(request, context)
                if not inspect.isasyncgen(result):
                    return await result
                # This loop replaces gRPC's own, so a message costs no more. Unlike gRPC's, it runs the generator's
                # `finally` as soon as the caller hangs up, not when the garbage collector finds it.
                async with aclosing(result):
                    async for response in result:
                        await context.write(response)
            except grpc.aio.BaseError:  # the handler aborted, or the caller has gone
                raise
            except RequestError as error:
                span.end(error.code.name)
                await context.abort(_STATUS_CODES[error.code], str(error))
            except Exception as error:
                log.error("call failed", method=method, exception=describe_failure(error))
                span.end(Code.INTERNAL.name)
                await context.abort(grpc.StatusCode.INTERNAL, "internal error; the server's log has the cause")
            finally:
                span.end()

    return guarded


def _server_span(method: str, context: grpc.aio.ServicerContext[Any, Any]) -> tracing.Span:
    """Only the front door begins traces. Probes and polls would each make their own."""
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    caller = tracing.remote(metadata.get("traceparent"), metadata.get("tracestate"))
    if not (caller.traceparent or method.startswith(_FRONT_DOOR)):
        return caller
    name = method.removeprefix("/")
    return caller.child(name, {"rpc.system.name": "grpc", "rpc.method": name}, server=True)
