"""The interceptor of the gateway's gRPC port: each call's API key, limits, request id, span and status."""

import asyncio
import inspect
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import structlog

from splitfire.errors import RequestError
from splitfire.rpc import health
from splitfire.rpc.auth import RefusalLog
from splitfire.rpc.interceptors import behavior_of, headers_of, traced
from splitfire.rpc.messages import MessageReader, ReaderBusy, check_small, counting
from splitfire.rpc.server import MAX_MESSAGE_BYTES
from splitfire.rpc.statuses import set_status
from splitfire.services.gateway.access import Access
from splitfire.services.gateway.admission import BODY_TIMEOUT_S, BodyBudget, BodyShare, let_streams_run
from splitfire.services.gateway.api.grpc.relay import Relays
from splitfire.services.gateway.api.grpc.wire import check_wire
from splitfire.services.gateway.connections import WRITE_TIMEOUT_S
from splitfire.services.gateway.observability import log_failure
from splitfire.services.gateway.params import REQUEST_ID_HEADER, choose_request_id
from splitfire.v1 import gateway_pb2

SERVICE = gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"]
# The messages that are being received at once. Each may be compressed, and then grow to the limit on its size.
READ_SLOTS = 16
# A read that gains less than this between two checks counts as stalled.
_PROGRESS_BYTES = 4096


@dataclass(frozen=True)
class CallContext:
    """What the interceptor knows of a call, for the servicer."""

    request_id: str
    tenant: bytes
    headers: dict[str, Any]
    body: BodyShare  # of the request message


# The call that this task serves.
CALL: ContextVar[CallContext] = ContextVar("call")


class GatewayInterceptor(grpc.aio.ServerInterceptor):
    """Runs every method but health's as a bidirectional stream, to decide when its request is read.

    No header is sent before the first response, so a refusal is trailers-only and a client's retry policy applies.
    """

    def __init__(self, access: Access, bodies: BodyBudget, relays: Relays) -> None:
        self._access = access
        self._bodies = bodies
        self._relays = relays
        self._reads: Counter[str] = Counter()  # by peer
        self._reader = MessageReader(READ_SLOTS, max_waiting=4096, patience_s=1, deadline_s=BODY_TIMEOUT_S)
        # Tools leave reflection's streams open, and those must not take the API's slots.
        self._small_reader = MessageReader(slots=8, max_waiting=256, patience_s=1, deadline_s=math.inf)
        self._refusals = RefusalLog()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method, handler = handler_call_details.method, await continuation(handler_call_details)
        if method.startswith(health.METHOD_PREFIX):
            return handler
        serialise = handler.response_serializer if handler else None
        return grpc.stream_stream_rpc_method_handler(partial(self._handle, method, handler), None, serialise)

    async def _handle(self, method: str, handler: Any, _requests: object, context: Any) -> None:
        headers = headers_of(context.invocation_metadata())
        request_id = choose_request_id(headers.get(REQUEST_ID_HEADER))
        id_metadata = ((REQUEST_ID_HEADER, request_id),)
        try:
            self._access.check_browser(headers.get)
            tenant = self._access.keys.admit(headers.get)
        except RequestError as error:
            self._refusals.note(self._relays.client_of(context.peer()), error)
            set_status(context, error, id_metadata)
            return
        if handler is None:
            context.set_code(grpc.StatusCode.UNIMPLEMENTED)
            context.set_details(f"there is no method {method[:200]!r}")
            return
        structlog.contextvars.bind_contextvars(request_id=request_id)  # each call has its own task and context
        is_api = method.startswith(f"/{SERVICE.full_name}/")
        try:
            with traced(method, headers, begins_trace=is_api), BodyShare(self._bodies) as body:
                CALL.set(CallContext(request_id, tenant, headers, body))
                if not is_api:
                    requests = self._small_requests(handler, context)
                    request = requests if handler.request_streaming else await anext(requests, None)
                    await _respond(behavior_of(handler)(request, context), context, id_metadata)
                    return
                with counting(self._relays.calls, context.peer()):
                    request = await self._api_request(method, handler, context, body)
                    await _respond(behavior_of(handler)(request, context), context, id_metadata)
        except RequestError as error:
            log_failure(error)
            set_status(context, error, id_metadata)

    async def _api_request(self, method: str, handler: Any, context: Any, body: BodyShare) -> Any:
        if (message := await self._read(context)) is None:
            raise RequestError("the call has no request message")
        body.grow(len(message))
        await let_streams_run(len(message))
        await check_wire(message, SERVICE.methods_by_name[method.rpartition("/")[2]].input_type)
        request, size_bytes = handler.request_deserializer(message), len(message)
        del message
        await let_streams_run(size_bytes)
        return request

    async def _small_requests(self, handler: Any, context: Any) -> AsyncIterator[Any]:
        while (message := await self._small_reader.read(context)) is not None:
            yield handler.request_deserializer(check_small(message))

    async def _read(self, context: Any) -> bytes | None:
        """Receives a message. Meanwhile, its share of what its connection receives counts against the budget."""
        try:
            with counting(self._reads, context.peer()), BodyShare(self._bodies) as estimate:
                return await self._reader.read(context, self._progress(context.peer(), estimate))
        except ReaderBusy:
            self._bodies.rejected += 1
            raise

    def _progress(self, peer: str, estimate: BodyShare) -> Iterator[bool]:
        """Says at each check of a read whether its message is arriving. The first check is at the read's start."""
        seen_bytes, new_bytes, own_bytes = self._relays.received_bytes(peer), 0, 0
        while True:
            yield new_bytes >= _PROGRESS_BYTES
            before_bytes, seen_bytes = seen_bytes, self._relays.received_bytes(peer)
            new_bytes = max(0, seen_bytes - before_bytes) // min(self._reads[peer], READ_SLOTS)
            estimate.grow(counted_bytes := min(new_bytes, MAX_MESSAGE_BYTES - own_bytes))
            own_bytes += counted_bytes


async def _respond(result: Any, context: Any, metadata: tuple[tuple[str, str], ...]) -> None:
    """Sends what a servicer's method gives: one response, or a stream of them."""
    responses = result if inspect.isasyncgen(result) else _only(result)
    watchdog, begun = _WriteWatchdog(), False
    # Unlike gRPC's own loop, this runs the generator's `finally` as soon as the caller hangs up.
    async with aclosing(responses):
        with closing(watchdog):
            async for response in responses:
                if not begun:
                    begun = True
                    await context.send_initial_metadata(metadata)
                watchdog.stalled_checks = 0
                await context.write(response)
                watchdog.stalled_checks = None


class _WriteWatchdog:
    """Cancels a call whose client has stopped reading, since no error reaches a handler that is stuck in a write."""

    _CHECKS = 5

    def __init__(self) -> None:
        self.stalled_checks: int | None = None  # during the current write, if there is one
        self._handler = asyncio.current_task()
        self._check()

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        assert self._handler
        if self.stalled_checks is not None:
            self.stalled_checks += 1
            if self.stalled_checks > self._CHECKS:
                self._handler.cancel()
        self._timer = self._handler.get_loop().call_later(WRITE_TIMEOUT_S / self._CHECKS, self._check)


async def _only(response: Awaitable[Any]) -> Any:
    yield await response
