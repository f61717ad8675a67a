"""The server interceptor of workers and stores: authentication, tracing, and the status of a failed call."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError
from opentelemetry.trace import SpanKind

from splitfire.errors import Code, RequestError
from splitfire.rpc import health
from splitfire.rpc.auth import Guard, RefusalLog
from splitfire.rpc.channels import protocol_mismatch
from splitfire.rpc.messages import malformed
from splitfire.rpc.statuses import set_status, status_code
from splitfire.telemetry import tracing
from splitfire.telemetry.logs import describe_failure

log = structlog.get_logger()

# The others, status and reflection, are for operators' tools too, whatever the version.
_VERSIONED = ("/splitfire.v1.WorkerService/", "/splitfire.v1.KvStoreService/")
# By whether the request and the response stream.
_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class ClusterInterceptor(grpc.aio.ServerInterceptor):
    """Admits holders of the cluster token that speak our protocol, before any of their messages is read."""

    def __init__(self, guard: Guard, on_mismatch: Callable[[str], None]) -> None:
        self._guard = guard
        self._on_mismatch = on_mismatch
        self._refusals = RefusalLog()
        self._wrapped: dict[str, Any] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        if method.startswith(health.METHOD_PREFIX):
            return await continuation(handler_call_details)
        try:
            self._guard.admit(headers_of(metadata).get)
            if method.startswith(_VERSIONED) and (cause := protocol_mismatch(metadata, "the caller", "the service")):
                self._on_mismatch(cause)
                # With this code, a caller of any version shows the cause and does not retry.
                raise RequestError(cause, Code.UNAUTHENTICATED)
        except RequestError as error:
            return grpc.stream_stream_rpc_method_handler(partial(self._refuse, error.with_traceback(None)))
        if method not in self._wrapped:
            if (handler := await continuation(handler_call_details)) is None:
                return None
            self._wrapped[method] = _wrap(method, handler)
        return self._wrapped[method]

    async def _refuse(self, error: RequestError, _requests: object, context: Any) -> None:
        self._refusals.note(context.peer(), error)
        set_status(context, error)


def headers_of(metadata: Any) -> dict[str, Any]:
    return dict(metadata or ())


def behavior_of(handler: Any) -> Callable[..., Any]:
    behavior: Callable[..., Any] = getattr(handler, _KINDS[handler.request_streaming, handler.response_streaming][0])
    return behavior


@contextmanager
def traced(method: str, headers: dict[str, Any], *, begins_trace: bool) -> Iterator[None]:
    """Gives a call its span, and lets only a RequestError out of it. Any other failure is logged, and is INTERNAL.

    Probes and polls should begin no trace, or each would make its own.
    """
    name, status = method.removeprefix("/"), "OK"
    caller = tracing.caller_context(headers.get("traceparent"), headers.get("tracestate"))
    tracer = tracing.tracer if begins_trace else tracing.tracer_within(caller)
    span = tracer.start_span(name, caller, SpanKind.SERVER, {"rpc.system.name": "grpc", "rpc.method": name})
    with tracing.use_span(span):
        try:
            yield
        except (grpc.aio.BaseError, asyncio.CancelledError):  # the handler aborted, or the caller has gone
            status = tracing.CANCELLED
            raise
        except RequestError as error:
            status = error.code.name
            raise
        except DecodeError:
            status = Code.INVALID_ARGUMENT.name
            raise malformed() from None
        except Exception as error:
            log.error("call failed", method=method, exception=describe_failure(error))
            status = Code.INTERNAL.name
            raise RequestError("internal error; the server's log has the cause", Code.INTERNAL) from None
        finally:
            failed = status != "OK" and tracing.is_server_error(status)
            tracing.end_span(span, status if failed else None, {"rpc.response.status_code": status})


def _wrap(method: str, handler: Any) -> Any:
    behavior = behavior_of(handler)
    # gRPC would parse a single request outside the handler, and log a traceback for a malformed one.
    parse = None if handler.request_streaming else handler.request_deserializer

    async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            with traced(method, headers_of(context.invocation_metadata()), begins_trace=False):
                result = behavior(parse(request) if parse else request, context)
                if not inspect.isasyncgen(result):
                    return await result
                # This loop replaces gRPC's own, so a message costs no more. Unlike gRPC's, it runs the generator's
                # `finally` as soon as the caller hangs up, not when the garbage collector finds it.
                async with aclosing(result):
                    async for response in result:
                        await context.write(response)
        except RequestError as error:
            await context.abort(status_code(error), str(error))

    _, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
    return make_handler(handle, None if parse else handler.request_deserializer, handler.response_serializer)
