"""Server-sent events, written straight to the socket in the step that made their tokens."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus

from splitfire.errors import RequestError
from splitfire.services.gateway.api.context import RequestContext
from splitfire.services.gateway.api.renderer import Renderer
from splitfire.services.gateway.output import CompletionOutput

# A stream that has sent nothing for a whole period of this length gets a keep-alive, so no silence is twice as long.
KEEP_ALIVE_S = 5.0
# A stream's response normally begins once its request is accepted, so that a refusal has its own status. One that has
# waited for this many periods begins without that, before a proxy or the client takes it for dead.
_PERIODS_BEFORE_HEADERS = 3
_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache", "x-accel-buffering": "no"}


class EventStream:
    """The response to one streamed request. Only its headers and its end go through ASGI."""

    def __init__(self, context: RequestContext, renderer: Renderer) -> None:
        self._context = context
        self._renderer = renderer
        self._cycle = cycle = context.connection.cycle
        self.drain = cycle.flow.drain
        self._silent = False
        self._periods = 0
        self._early_start: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(KEEP_ALIVE_S, self._keep_alive)

    async def start(self, headers: Mapping[str, str]) -> None:
        """Sends the headers, unless a long wait has already caused that."""
        await (self._early_start or self._send_headers(headers))

    def token_writer(self) -> Callable[[Sequence[CompletionOutput]], bool]:
        """Returns the function that writes a step's outputs. It returns False if the client has fallen behind."""
        render, flow, transport = self._renderer.events, self._cycle.flow, self._cycle.transport
        write, is_closing, chunked = transport.write, transport.is_closing, self._context.takes_chunks

        def write_outputs(outputs: Sequence[CompletionOutput]) -> bool:
            # This is `send` again, since a call for each token would be a measurable part of the gateway's cost.
            if (events := render(outputs)) and not is_closing():
                self._silent = False
                write(b"%x\r\n%b\r\n" % (len(events), events) if chunked else events)
            return not flow.write_paused

        return write_outputs

    def send(self, events: bytes) -> None:
        if events and not self._cycle.transport.is_closing():
            self._silent = False
            chunked = self._context.takes_chunks
            self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(events), events) if chunked else events)

    def close(self) -> None:
        """Stops the keep-alives."""
        self._timer.cancel()
        if self._early_start:
            self._early_start.cancel()

    async def _send_headers(self, headers: Mapping[str, str]) -> None:
        if not self._context.takes_chunks:
            self._cycle.chunked_encoding = False  # in HTTP/1.0, the connection's end is the body's
        await self._context.start(HTTPStatus.OK, {**_HEADERS, **headers})
        self._context.end_stream = self._fail

    def _fail(self, error: RequestError) -> None:
        self.send(self._renderer.failure_events(error))

    def _keep_alive(self) -> None:
        self._timer = self._loop.call_later(KEEP_ALIVE_S, self._keep_alive)
        self._periods += 1
        if self._cycle.flow.write_paused:
            return
        if self._context.end_stream:
            if self._silent:
                self.send(self._renderer.keep_alive())
        elif self._periods >= _PERIODS_BEFORE_HEADERS and not self._context.status:
            self._early_start = self._loop.create_task(self._start_early())
        self._silent = True

    async def _start_early(self) -> None:
        await self._send_headers({})
        self.send(self._renderer.keep_alive())
        self._silent = True
