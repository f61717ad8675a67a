"""Carries a client's connection to the gRPC library's server on loopback, so that the gateway can drain it.

The library sends GOAWAY only as it shuts down, and from then on answers CANCELLED, which no client retries, to the
calls that were already on their way. The relay sends GOAWAY itself while the library goes on serving. It also ends TLS,
and counts the connection against the gateway's limit.
"""

import asyncio
from collections import Counter
from typing import cast

from splitfire.config import LOOPBACK
from splitfire.services.gateway.connections import Connections

_FRAME_HEADER_BYTES = 9
_HEADER_FRAMES = (0x1, 0x9)  # HEADERS and CONTINUATION
_END_HEADERS = 0x4
# RFC 9113, section 6.8: no error, and the highest stream id, so that every call already sent is still served.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")


class FrameCursor:
    """Follows the frame headers of what an HTTP/2 server sends, to find the places where a frame may be inserted."""

    def __init__(self) -> None:
        self.at_boundary = False  # not before the server's first frame, nor inside a frame or a header block
        self._header = b""
        self._payload_bytes = 0  # still to come
        self._in_header_block = False

    def advance(self, data: bytes, *, to_boundary: bool = False) -> int:
        """Passes over `data`, or only as far as the next boundary. Returns the number of bytes passed."""
        position = 0
        while position < len(data) and not (to_boundary and self.at_boundary):
            if self._payload_bytes:
                step = min(self._payload_bytes, len(data) - position)
                self._payload_bytes -= step
            else:
                step = min(_FRAME_HEADER_BYTES - len(self._header), len(data) - position)
                self._header = header = self._header + data[position : position + step]
                if len(header) == _FRAME_HEADER_BYTES:
                    self._header, self._payload_bytes = b"", int.from_bytes(header[:3])
                    self._in_header_block = header[3] in _HEADER_FRAMES and not header[4] & _END_HEADERS
            position += step
            self.at_boundary = not (self._header or self._payload_bytes or self._in_header_block)
        return position


class _End(asyncio.Protocol):
    """One of a relay's two sockets. While its buffer is full, the other is not read."""

    transport: asyncio.Transport
    other: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.close()

    def pause_writing(self) -> None:
        if self.other and not self.other.is_closing():
            self.other.pause_reading()

    def resume_writing(self) -> None:
        if self.other and not self.other.is_closing():
            self.other.resume_reading()

    def forward(self, data: bytes) -> None:
        if self.other and not self.other.is_closing():
            self.other.write(data)


class _ServerEnd(_End):
    def __init__(self, client: asyncio.Transport) -> None:
        self.other = client
        self._cursor = FrameCursor()
        self._owes_goaway = False

    def data_received(self, data: bytes) -> None:
        if self._owes_goaway:
            passed = self._cursor.advance(data, to_boundary=True)
            self.forward(data[:passed])
            self.send_goaway()
            data = data[passed:]
        self._cursor.advance(data)
        self.forward(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        assert self.other
        if self.other.get_write_buffer_size():  # closing would wait for ever for a client that does not read
            asyncio.get_running_loop().call_later(5, self.other.abort)

    def send_goaway(self) -> None:
        """Sends it now, or else at the next boundary between frames."""
        self._owes_goaway = not self._cursor.at_boundary
        if not self._owes_goaway:
            self.forward(_GOAWAY)


class Relays:
    """The connections of the gateway's gRPC port."""

    def __init__(self) -> None:
        self.server_port = 0  # of the library's server
        # A peer is the library's name for a connection.
        self.calls: Counter[str] = Counter()  # GatewayService's calls in flight, by peer
        self.connections = Connections.within_file_limit(files_each=3)
        self.by_peer: dict[str, Relay] = {}
        self.draining = False

    def start_draining(self) -> None:
        self.draining = True
        for relay in self.by_peer.values():
            relay.server_end.send_goaway()

    def received_bytes(self, peer: str) -> int:
        return relay.received_bytes if (relay := self.by_peer.get(peer)) else 0

    def client_of(self, peer: str) -> str:
        return relay.client if (relay := self.by_peer.get(peer)) else peer


class Relay(_End):
    """The client's end of a relay."""

    def __init__(self, relays: Relays) -> None:
        self._relays = relays
        self.received_bytes = 0
        self._peer = ""
        self._early = b""

    @property
    def busy(self) -> bool:
        return self._peer in self._relays.calls

    def evict(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.client = str((transport.get_extra_info("peername") or ("",))[0])
        self.server_end = _ServerEnd(self.transport)
        if self._relays.connections.add(self):
            self._connecting = asyncio.get_running_loop().create_task(self._connect())
        else:
            self.evict()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._relays.connections.discard(self)
        if self._relays.by_peer.get(self._peer) is self:
            del self._relays.by_peer[self._peer]

    def data_received(self, data: bytes) -> None:
        self._relays.connections.touch(self)
        self.received_bytes += len(data)
        self._relays.connections.received_bytes += len(data)
        if self.other:
            self.forward(data)
        else:
            self._early += data
            self.transport.pause_reading()

    async def _connect(self) -> None:
        loop, relays = asyncio.get_running_loop(), self._relays
        try:
            server, _ = await loop.create_connection(lambda: self.server_end, LOOPBACK, relays.server_port)
        except OSError:
            self.evict()
            return
        if self.transport.is_closing():
            server.close()
            return
        self.other, self._peer = server, f"ipv4:{LOOPBACK}:{server.get_extra_info('sockname')[1]}"
        relays.by_peer[self._peer] = self
        if relays.draining:
            self.server_end.send_goaway()
        early, self._early = self._early, b""
        self.transport.resume_reading()
        self.forward(early)
