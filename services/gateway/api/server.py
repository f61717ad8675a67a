"""The gateway's HTTP port: uvicorn's protocol, with limits on what a connection may cost, and a graceful drain."""

import asyncio
import contextlib
import socket
import time
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import httptools
import orjson
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from splitfire.errors import RETRY_AFTER_S, RequestError
from splitfire.process import credentials
from splitfire.rpc.server import MAX_HEADER_BYTES
from splitfire.rpc.tls import server_context
from splitfire.services.gateway.admission import BODY_TIMEOUT_S
from splitfire.services.gateway.api.context import LINGER_S, RAW_CONNECTION, RawConnection
from splitfire.services.gateway.api.errors import openai_error
from splitfire.services.gateway.connections import REUSE_S, WRITE_TIMEOUT_S, Acceptor, Connections
from splitfire.services.gateway.params import REQUEST_ID_HEADER, choose_request_id

HEADER_TIMEOUT_S = 30.0
# Longer than clients and proxies keep an idle connection, so that they never send into one that is closing.
KEEP_ALIVE_S = 75
# The parser calls Python for each of these, so their number is limited as well as their size.
MAX_HEADERS = 256
MAX_PIPELINED = 32
MAX_SMALL_CHUNKS, _SMALL_CHUNK_BYTES = 16_384, 256
# Headers arrive before the key is checked, so few connections at a time may hold large ones that wait.
_MAX_LARGE_HEADS, _LARGE_HEAD_BYTES = 256, 4096
_STOP_GRACE_S = 1


class HttpServer:
    def __init__(self, app: Any, listener: socket.socket) -> None:
        self.config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self.state = ServerState()
        self.connections = Connections.within_file_limit(files_each=1)
        self.large_heads = Connections(_MAX_LARGE_HEADS)
        self.answered_s = -REUSE_S  # when a POST was last answered
        self._listener = listener

    @property
    def requests(self) -> int:
        """Counts the requests that are being read or answered, and the responses that are not yet sent."""
        return len(self.state.tasks) + sum(bool(each.transport.get_write_buffer_size()) for each in self._open())

    def expects_requests(self) -> bool:
        """Whether a client, or a load balancer that has yet to see /health fail, may be about to send one."""
        return self.connections.recently_used() or time.monotonic() < self.answered_s + REUSE_S

    async def start(self) -> None:
        tls = server_context(credentials.security(), "http/1.1")
        self._accepting = Acceptor(self._listener, partial(_Connection, self), tls, self.connections)

    def start_draining(self) -> None:
        """Puts `Connection: close` on every response from now on, so that clients go back to their load balancer."""
        self.state.lame_duck = True
        for connection in self._open():
            connection.retire(within=0)

    def stop_accepting(self) -> None:
        self._accepting.close()

    async def stop(self) -> None:
        self.stop_accepting()
        await self._accepting.wait_for_accepted(_STOP_GRACE_S)
        if self.state.tasks:
            await asyncio.wait(self.state.tasks, timeout=_STOP_GRACE_S)
        for connection in self._open():
            connection.transport.close()
        if self.state.tasks:
            await asyncio.wait(self.state.tasks, timeout=_STOP_GRACE_S)

    def _open(self) -> list["_Connection"]:
        return [each for each in self.state.connections if isinstance(each, _Connection)]


class _Refused(Exception):
    """Stops the parser from inside one of its callbacks."""


class _Connection(HttpToolsProtocol):
    def __init__(self, server: HttpServer) -> None:
        super().__init__(server.config, server.state, {})
        self._server = server
        self._unparsed_bytes = 0  # since the last end of headers or piece of a body; a bound on what the parser holds
        self._head_bytes = 0  # of a request whose body is still arriving
        self._running: RawConnection | None = None  # `cycle` is the latest, which may be pipelined behind it
        self._small_chunks = 0
        self._head_without_upgrade = b""  # to be parsed in place of one that offered another protocol
        self._refused = False
        self._arrival: asyncio.TimerHandle | None = None
        self._write_stall: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self.cycle and not self.cycle.more_body and not self.cycle.response_complete and not self._refused)

    def evict(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect("headers", HEADER_TIMEOUT_S)
        if not self._server.connections.add(self):
            limit = self._server.connections.limit
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"all {limit} connections, which is the limit, are busy")
            self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._running:
            self._running.cycle.disconnected = True
            self._running.cycle.message_event.set()
            if self._running.on_hang_up:
                self._running.on_hang_up()
        for timer in filter(None, (self._arrival, self._write_stall, self.timeout_keep_alive_task)):
            timer.cancel()
        self._server.connections.discard(self)
        self._server.large_heads.discard(self)

    def data_received(self, data: bytes) -> None:
        self._server.connections.received_bytes += len(data)
        position = 0
        while position < len(data) and not self._refused and not self.transport.is_closing():
            piece = data[position : position + MAX_HEADER_BYTES - self._unparsed_bytes]
            position += len(piece)
            self._unparsed_bytes += len(piece)
            self._parse(piece)
            if self._unparsed_bytes >= MAX_HEADER_BYTES:
                message = f"the request's URL and headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB"
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        if self._unparsed_bytes + self._head_bytes <= _LARGE_HEAD_BYTES and not self.pipeline:
            self._server.large_heads.discard(self)
        elif not self._server.large_heads.add(self):
            self.evict()
        if not (self._arrival or self.busy or self.timeout_keep_alive_task):  # blank lines, which begin no request
            self._expect("headers", HEADER_TIMEOUT_S)

    def _parse(self, data: bytes) -> None:
        """Declines an offer to upgrade, as curl and Java make for HTTP/2, by parsing the request again without it.

        The parser takes all that follows the offer's headers for the new protocol, and so would drop the body.
        """
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                data, self._head_without_upgrade = self._head_without_upgrade + data[offer.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
            except httptools.HttpParserError:
                self._refuse(HTTPStatus.BAD_REQUEST, "the request is not valid HTTP/1.1")
                return

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._small_chunks = 0
        if len(self.pipeline) >= MAX_PIPELINED:
            self._stop_parsing(HTTPStatus.TOO_MANY_REQUESTS, f"over {MAX_PIPELINED} requests are pipelined")
        if not self._arrival:
            self._expect("headers", HEADER_TIMEOUT_S)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._stop_parsing(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"there are over {MAX_HEADERS} headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            if (method := self.parser.get_method()) == b"CONNECT":
                self._stop_parsing(HTTPStatus.BAD_REQUEST, "this server is no proxy, and does not take CONNECT")
            lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._head_without_upgrade = b"\r\n".join([*lines, b"", b""])
            return
        self._unparsed_bytes = 0
        self._head_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        self._expect("body", BODY_TIMEOUT_S)
        super().on_headers_complete()
        self.url = b""

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        self._small_chunks += len(body) < _SMALL_CHUNK_BYTES
        if self._small_chunks > MAX_SMALL_CHUNKS:
            message = f"the body came in over {MAX_SMALL_CHUNKS} pieces of under {_SMALL_CHUNK_BYTES} bytes"
            self._stop_parsing(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        self._unparsed_bytes = self._head_bytes = 0
        if self._arrival:
            self._arrival.cancel()
            self._arrival = None
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle.scope["state"][RAW_CONNECTION] = RawConnection(cycle)
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        assert self._running
        answered, self._running = self._running.cycle, None
        if answered.scope["method"] == "POST":  # a probe is no reason to hold up an exit
            self._server.answered_s = time.monotonic()
            self._server.connections.touch(self)
        # An idle connection would keep these until its next request.
        answered.body = bytearray()
        answered.scope.update({"path": "", "raw_path": b"", "query_string": b""})
        cast(dict[str, object], answered.scope).pop("path_params", None)
        cast(list[object], answered.scope["headers"]).clear()
        if self.scope is answered.scope:  # Starlette may have put a copy in the scope
            self.headers.clear()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_stall = self.loop.call_later(WRITE_TIMEOUT_S, self.evict)
        if self._running and self._running.on_backpressure:
            self._running.on_backpressure(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_stall:
            self._write_stall.cancel()
        if self._running and self._running.on_backpressure:
            self._running.on_backpressure(False)

    def _expect(self, part: str, timeout_s: float) -> None:
        if self._arrival:
            self._arrival.cancel()
        message = f"the request's {part} did not arrive within {timeout_s:g} s"
        self._arrival = self.loop.call_later(timeout_s, self._time_out, message)

    def _time_out(self, message: str) -> None:
        if self.scope is None:  # a client that has asked nothing would take a 408 for the answer to its first request
            self.transport.close()
        else:
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)

    def _stop_parsing(self, status: HTTPStatus, message: str) -> None:
        self._refuse(status, message)
        raise _Refused

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Answers in the application's place, unless that is answering, and ends the connection."""
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        cycle, self._unparsed_bytes = self.cycle, 0
        answering = cycle and not cycle.response_complete and (cycle.response_started or not cycle.more_body)
        if answering or self.pipeline:
            self.transport.close()
            return
        if cycle:
            cycle.disconnected = True
            cycle.message_event.set()
        body = orjson.dumps(openai_error(RequestError(message)))
        head = [f"HTTP/1.1 {status.value} {status.phrase}", "content-type: application/json", "connection: close"]
        head += [f"content-length: {len(body)}", f"{REQUEST_ID_HEADER}: {choose_request_id(None)}"]
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            head.append(f"retry-after: {RETRY_AFTER_S}")
        self.transport.write("\r\n".join([*head, "", ""]).encode() + body)
        # Closing on a client that is still sending would reset the connection before it had read the answer.
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            with contextlib.suppress(OSError):
                self.transport.write_eof()
        if self._arrival:
            self._arrival.cancel()
        self._arrival = self.loop.call_later(LINGER_S, self.evict)
