"""gRPC's health service. It needs no credential, so it takes only small messages, and few at a time."""

from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from splitfire.errors import Code, RequestError
from splitfire.rpc.messages import MessageReader, check_small, counting, parse
from splitfire.rpc.statuses import set_status

SERVICE_NAME = health.SERVICE_NAME
METHOD_PREFIX = f"/{SERVICE_NAME}/"
MAX_WATCHES, MAX_CONNECTION_WATCHES = 8192, 16


class HealthService:
    def __init__(self, server: grpc.aio.Server) -> None:
        self._servicer: Any = health.aio.HealthServicer()
        self._reader = MessageReader(slots=2, max_waiting=256, patience_s=0.25, deadline_s=10)
        self._watches: Counter[str] = Counter()  # by peer
        self._all_watches = 0
        # As streams, so that a handler runs before its message is received.
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(
                partial(self._handle, answer), response_serializer=HealthCheckResponse.SerializeToString
            )
            for name, answer in (("Check", self._check), ("Watch", self._watch))
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    async def set(self, service: str, serving: bool) -> None:
        await self._servicer.set(service, HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)

    async def shut_down(self) -> None:
        """Reports NOT_SERVING for every service, for good."""
        await self._servicer.enter_graceful_shutdown()

    async def _handle(
        self, answer: Callable[[HealthCheckRequest, Any], Awaitable[None]], _requests: object, context: Any
    ) -> None:
        try:
            await answer(parse(HealthCheckRequest, check_small(await self._reader.read(context))), context)
        except RequestError as error:
            set_status(context, error)

    async def _check(self, request: HealthCheckRequest, context: Any) -> None:
        await context.write(await self._servicer.Check(request, context))

    async def _watch(self, request: HealthCheckRequest, context: Any) -> None:
        peer = context.peer()
        if self._watches[peer] >= MAX_CONNECTION_WATCHES or self._all_watches >= MAX_WATCHES:
            limits = f"{MAX_CONNECTION_WATCHES} on a connection and {MAX_WATCHES} in all"
            raise RequestError(f"too many health watches are open: the limits are {limits}", Code.RESOURCE_EXHAUSTED)
        self._all_watches += 1
        try:
            with counting(self._watches, peer):
                await self._servicer.Watch(request, context)
        finally:
            self._all_watches -= 1
