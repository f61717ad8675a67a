"""Server-sent events, written straight to the socket in the step that made their tokens."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus

from orjson import dumps

from splitfire.errors import RequestError
from splitfire.services.gateway.api.context import RequestContext
from splitfire.services.gateway.api.renderer import Renderer
from splitfire.services.gateway.output import CompletionOutput, TextWriter
from splitfire.services.gateway.request import Request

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
        self._cycle = context.connection.cycle
        self.silent = False
        self._periods = 0
        self._early_start: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(KEEP_ALIVE_S, self._keep_alive)

    async def start(self, headers: Mapping[str, str]) -> None:
        """Sends the headers, unless a long wait has already caused that."""
        await (self._early_start or self._send_headers(headers))

    async def run(self, request: Request) -> None:
        """Writes a request's outputs as they come. Its jobs are paused while the client is behind."""
        connection = self._context.connection
        connection.on_backpressure = request.set_paused
        try:
            request.set_paused(self._cycle.flow.write_paused)
            await request.run(self)
        finally:
            connection.on_backpressure = None

    def write(self, outputs: Sequence[CompletionOutput]) -> None:
        self.send(self._renderer.events(outputs))

    def text_writer(self, choice: int) -> TextWriter | None:
        event = self._renderer.text_event(choice) if self._context.takes_chunks else None
        return event and _TextEvents(self, self._cycle.transport, *event)

    def send(self, events: bytes) -> None:
        if events and not self._cycle.transport.is_closing():
            self.silent = False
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
            if self.silent:
                self.send(self._renderer.keep_alive())
        elif self._periods >= _PERIODS_BEFORE_HEADERS and not self._context.status:
            self._early_start = self._loop.create_task(self._start_early())
        self.silent = True

    async def _start_early(self) -> None:
        await self._send_headers({})
        self.send(self._renderer.keep_alive())
        self.silent = True


class _TextEvents:
    """Writes one choice's text-only events as HTTP chunks, with all that is the same for each done beforehand."""

    __slots__ = ("_between", "_chunk", "_fixed_bytes", "_is_closing", "_stream", "_write")

    def __init__(self, stream: EventStream, transport: asyncio.Transport, before: bytes, after: bytes) -> None:
        self._stream, self._write, self._is_closing = stream, transport.write, transport.is_closing
        self._chunk = b"%%x\r\n%b%%b%b\r\n" % (before.replace(b"%", b"%%"), after.replace(b"%", b"%%"))
        self._between = after + before
        self._fixed_bytes = len(self._between)

    def write_text(self, text: str) -> None:
        if not self._is_closing():
            self._stream.silent, quoted = False, dumps(text)
            self._write(self._chunk % (self._fixed_bytes + len(quoted), quoted))

    def write_texts(self, texts: Iterable[str]) -> None:
        if not self._is_closing():
            self._stream.silent, quoted = False, self._between.join(map(dumps, texts))
            self._write(self._chunk % (self._fixed_bytes + len(quoted), quoted))
