"""One HTTP request and its response, straight on ASGI: a framework's layers would be paid for on every token."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import orjson

from splitfire.config import MIB
from splitfire.errors import RETRY_AFTER_S, ClientDisconnected, Code, RequestError, TooLarge
from splitfire.rpc.server import MAX_MESSAGE_BYTES
from splitfire.services.gateway.admission import BodyShare
from splitfire.services.gateway.params import REQUEST_ID_HEADER, choose_request_id

# Parsing holds the GIL for a time that follows the number of values, far more than the number of bytes.
MAX_BODY_VALUES = 1 << 20
LINGER_S = 5.0
_JSON = b"application/json"
_STATUSES = {
    Code.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Code.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
    Code.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Code.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    Code.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    Code.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Code.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Code.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
}

Json = dict[str, Any]
Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]


class HttpError(RequestError):
    """A failure whose status has no counterpart in gRPC."""

    def __init__(self, status: HTTPStatus, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def openai_error(error: RequestError, status: HTTPStatus) -> Json:
    return {"error": {"message": str(error), "type": error.kind, "param": error.field, "code": error.reason}}


def _status_of(error: RequestError) -> HTTPStatus:
    if isinstance(error, HttpError):
        return error.status
    return HTTPStatus.REQUEST_ENTITY_TOO_LARGE if isinstance(error, TooLarge) else _STATUSES[error.code]


class RequestContext:
    def __init__(self, scope: Scope, receive: Receive, send: Send, body_share: BodyShare) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.send = send
        self._takes_chunks = scope["http_version"] != "1.0"
        self._receive = receive
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = choose_request_id(self.header(REQUEST_ID_HEADER))
        self.tenant = b""
        self.body_share = body_share
        self.cors_headers: Headers = ()
        self.status: HTTPStatus | None = None  # once it has been sent
        self._body_read = False
        self.error_body: Callable[[RequestError, HTTPStatus], Json] = openai_error
        self._failure_events: Callable[[Json], bytes] | None = None  # once a stream has begun

    def header(self, name: str) -> str | None:
        value = self._headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    async def read_body(self) -> bytearray:
        size_bytes = int(self._headers.get(b"content-length", 0))
        body, values = bytearray(), 0
        while size_bytes <= MAX_MESSAGE_BYTES:
            if self._body_read:
                return body
            chunk = await self._next_chunk()
            size_bytes = max(size_bytes, len(body) + len(chunk))
            self.body_share.grow(len(chunk), size_bytes)
            body += chunk
            # No fewer than the values, and found without parsing.
            values += len(chunk) - len(chunk.translate(None, b",[{"))
            if values > MAX_BODY_VALUES:
                cause = f"the body has over {MAX_BODY_VALUES} commas and brackets"
                raise TooLarge(f"the prompt or another field is too long: {cause}")
        raise TooLarge(f"the request's body is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB")

    @contextlib.contextmanager
    def until_hang_up(self) -> Iterator[None]:
        """Cancels its block and raises ClientDisconnected if the client goes. For use once the body has been read.

        A write to a closed connection fails in silence, so we must listen.
        """
        handler = asyncio.current_task()
        assert handler

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            handler.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        except asyncio.CancelledError:
            if watcher.done() and not handler.uncancel():
                raise ClientDisconnected from None
            raise
        finally:
            watcher.cancel()

    async def respond_empty(self, headers: Headers) -> None:
        await self._start(HTTPStatus.NO_CONTENT, headers)
        await self.send({"type": "http.response.body"})

    async def respond(self, body: bytes, content_type: bytes) -> None:
        await self._start(HTTPStatus.OK, [(b"content-type", content_type), (b"content-length", b"%d" % len(body))])
        await self.send({"type": "http.response.body", "body": body})

    async def respond_json(self, value: object) -> None:
        await self.respond(orjson.dumps(value), _JSON)

    async def respond_pieces(self, pieces: Iterator[bytes]) -> None:
        """Sends JSON that may be large. Other requests run between its pieces, and a slow reader buffers only one."""
        piece, following = next(pieces), next(pieces, None)
        if following is None or not self._takes_chunks:
            await self.respond(b"".join([piece, following or b"", *pieces]), _JSON)
            return
        await self._start(HTTPStatus.OK, [(b"content-type", _JSON)])
        for each in itertools.chain((piece, following), pieces):
            await self.send({"type": "http.response.body", "body": each, "more_body": True})
            await asyncio.sleep(0)
        await self.send({"type": "http.response.body"})

    async def start_events(self, failure_events: Callable[[Json], bytes], first_events: bytes) -> None:
        self._failure_events = failure_events
        headers = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await self._start(HTTPStatus.OK, [(b"content-type", b"text/event-stream; charset=utf-8"), *headers])
        if first_events:
            await self.send({"type": "http.response.body", "body": first_events, "more_body": True})

    async def respond_error(self, error: RequestError) -> None:
        """As the response, or as the end of a stream."""
        status = _status_of(error)
        described = self.error_body(error, status)
        if self._failure_events:
            await self.send({"type": "http.response.body", "body": self._failure_events(described)})
            return
        body = orjson.dumps(described)
        headers = [(b"content-type", _JSON), (b"content-length", b"%d" % len(body))]
        if isinstance(error, HttpError):
            headers += error.headers
        elif error.retryable:
            headers.append((b"retry-after", b"%d" % RETRY_AFTER_S))
        elif error.code == Code.UNAUTHENTICATED:
            headers.append((b"www-authenticate", b"Bearer"))
        await self._start(status, headers)
        await self.send({"type": "http.response.body", "body": body, "more_body": True})
        await self._discard_body()
        await self.send({"type": "http.response.body"})

    async def _start(self, status: HTTPStatus, headers: Headers) -> None:
        self.status = status
        headers = [*headers, (REQUEST_ID_HEADER.encode(), self.request_id.encode()), *self.cors_headers]
        await self.send({"type": "http.response.start", "status": status.value, "headers": headers})

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnected
        self._body_read = not message["more_body"]
        chunk: bytes = message["body"]
        return chunk

    async def _discard_body(self) -> None:
        """Closing on a client that is still sending would reset the connection before it had read the answer."""
        with contextlib.suppress(TimeoutError, ClientDisconnected):
            async with asyncio.timeout(LINGER_S):
                while not self._body_read:
                    await self._next_chunk()
