"""Accepts the connections of one of the gateway's ports, and bounds their number."""

import asyncio
import contextlib
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

from splitfire.rpc.server import HANDSHAKE_TIMEOUT_S

BACKLOG = 2048
MAX_CONNECTIONS = 8192
# A client that takes nothing for this long is cut off. By then its generation has failed, and is freed.
WRITE_TIMEOUT_S = 75.0
# A drain waits this long after a client's last request, since its next may be on the way.
REUSE_S = 1.0
# Files for everything but clients' connections.
_SPARE_FILES = 256
# An evicted connection's file is freed a few turns of the event loop later.
_ACCEPTS_A_TURN = 16
_OUT_OF_FILES_PAUSE_S = 0.1


class Connection(Protocol):
    @property
    def busy(self) -> bool:
        """Whether it carries a request that has arrived whole and is being answered."""

    def evict(self) -> None:
        """Closes it at once."""


class Connections:
    """A bounded set of connections. A new one takes the place of the one that has been idle for longest."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.received_bytes = 0
        self._last_used_s: OrderedDict[Connection, float] = OrderedDict()  # least recently used first

    @classmethod
    def within_file_limit(cls, files_each: int) -> Self:
        """Returns the set for one of the gateway's two ports, which get half of the open files each."""
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else (files - _SPARE_FILES) // 2 // files_each
        return cls(max(16, min(MAX_CONNECTIONS, room)))

    def add(self, connection: Connection) -> bool:
        """Returns False if there is no room, because all the others are busy."""
        if connection not in self._last_used_s:
            if len(self._last_used_s) >= self.limit and not self._evict_one():
                return False
            self._last_used_s[connection] = time.monotonic()
        return True

    def touch(self, connection: Connection) -> None:
        if connection in self._last_used_s:
            self._last_used_s[connection] = time.monotonic()
            self._last_used_s.move_to_end(connection)

    def discard(self, connection: Connection) -> None:
        self._last_used_s.pop(connection, None)

    def recently_used(self) -> bool:
        return bool(self._last_used_s) and time.monotonic() - next(reversed(self._last_used_s.values())) < REUSE_S

    def _evict_one(self) -> bool:
        for _ in range(len(self._last_used_s)):
            oldest = next(iter(self._last_used_s))
            if not oldest.busy:
                self.discard(oldest)
                oldest.evict()
                return True
            self.touch(oldest)
        return False


@dataclass(frozen=True)
class _Handshake:
    client: socket.socket
    busy = False

    def evict(self) -> None:
        with contextlib.suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)


class Acceptor:
    """Accepts connections from now on. Unlike asyncio's server, it counts those that are still in a TLS handshake."""

    def __init__(
        self,
        listener: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        connections: Connections,
    ) -> None:
        """Each protocol adds itself to `connections` once it is connected."""
        self._listener = listener
        self._protocol = protocol
        self._tls = tls
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._starting: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Closes the port, after taking the connections that the kernel has already accepted."""
        if self._listener.fileno() >= 0:
            self._accept(BACKLOG)
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    async def wait_for_accepted(self, timeout_s: float) -> None:
        """Waits until the connections that were accepted have their protocols, so that they can be closed."""
        if self._starting:
            await asyncio.wait(self._starting, timeout=timeout_s)

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept, _ACCEPTS_A_TURN)

    def _accept(self, most: int) -> None:
        for _ in range(most):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_OUT_OF_FILES_PAUSE_S, self._resume)
                return
            self._starting.add(task := self._loop.create_task(self._start(client)))
            task.add_done_callback(self._starting.discard)

    async def _start(self, client: socket.socket) -> None:
        handshake, timeout_s = _Handshake(client), HANDSHAKE_TIMEOUT_S if self._tls else None
        if self._tls and not self._connections.add(handshake):
            client.close()
            return
        try:
            await self._loop.connect_accepted_socket(
                self._protocol, client, ssl=self._tls, ssl_handshake_timeout=timeout_s
            )
        except OSError:  # the handshake failed, and the transport has closed the socket
            pass
        finally:
            self._connections.discard(handshake)
