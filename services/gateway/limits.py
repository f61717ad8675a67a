"""The limits that HTTP and gRPC share: on connections, and on the request bodies in memory."""

import asyncio
import resource
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol, Self

from splitfire.config import MIB
from splitfire.errors import Code, RequestError
from splitfire.rpc.server import HANDSHAKE_TIMEOUT_S

BACKLOG = 2048
BODY_TIMEOUT_S = 60.0
# A client that takes nothing for this long is cut off. By then its generation has failed, and is freed.
WRITE_TIMEOUT_S = 75.0
MAX_CONNECTIONS = 8192
# Files for everything but clients' connections.
_SPARE_FILES = 256
_REUSE_S = 1.0
_SMALL_BODY_BYTES = MIB
# A body of up to the first size may take the total to the second, so large bodies cannot crowd out small ones.
_BODY_CEILINGS = ((64 << 10, 288 * MIB), (_SMALL_BODY_BYTES, 256 * MIB), (float("inf"), 128 * MIB))


async def accept(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(
        protocol, sock=listener, backlog=BACKLOG, ssl=tls, ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if tls else None
    )


async def let_streams_run(size_bytes: int) -> None:
    """Pauses between two steps that each copy a large request, so that a token waits for at most one of them."""
    if size_bytes > _SMALL_BODY_BYTES:
        await asyncio.sleep(0.003)  # a token takes several turns of the event loop to reach its client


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
        if connection not in self._last_used_s and len(self._last_used_s) >= self.limit and not self._evict_one():
            return False
        self._last_used_s[connection] = time.monotonic()
        return True

    def touch(self, connection: Connection) -> None:
        if connection in self._last_used_s:
            self._last_used_s[connection] = time.monotonic()
            self._last_used_s.move_to_end(connection)

    def discard(self, connection: Connection) -> None:
        self._last_used_s.pop(connection, None)

    def expects_requests(self) -> bool:
        """Whether a client may be about to send on a connection that it has just used."""
        return bool(self._last_used_s) and time.monotonic() - next(reversed(self._last_used_s.values())) < _REUSE_S

    def _evict_one(self) -> bool:
        for _ in range(len(self._last_used_s)):
            oldest = next(iter(self._last_used_s))
            if not oldest.busy:
                self.discard(oldest)
                oldest.evict()
                return True
            self.touch(oldest)
        return False


class BodyBudget:
    """Counts the bytes of the request bodies that a gateway holds."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.rejected = 0  # requests turned away for lack of room before they were read


class BodyShare:
    """One request's part of the budget, as a context manager that gives it back."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._bytes = 0

    def grow(self, more_bytes: int, expected_bytes: int = 0) -> None:
        """Counts bytes that have arrived, of a body that will have at least `expected_bytes`. Raises without room."""
        size_bytes = max(self._bytes + more_bytes, expected_bytes)
        ceiling = next(ceiling for most, ceiling in _BODY_CEILINGS if size_bytes <= most)
        if self._budget.held_bytes - self._bytes + size_bytes > ceiling:
            self._budget.rejected += 1
            message = f"the request bodies in flight would pass the limit of {ceiling // MIB} MiB: try again"
            raise RequestError(message, Code.RESOURCE_EXHAUSTED)
        self._budget.held_bytes += more_bytes
        self._bytes += more_bytes

    def admitted(self) -> None:
        """Gives back a small body's share, since admission bounds the number of such requests."""
        if self._bytes <= _SMALL_BODY_BYTES:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        self._budget.held_bytes -= self._bytes
        self._bytes = 0
