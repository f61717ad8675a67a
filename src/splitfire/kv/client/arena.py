"""The store's memory, as the store and the clients on its host both see it."""

import hmac
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Iterable

from splitfire import host
from splitfire.kv.keys import digest
from splitfire.process import credentials

Span = tuple[int, int]  # offset and length, in bytes

CHUNK_BYTES = 1 << 20  # the most in one message of a gRPC stream
TICKET_BYTES = 32
_MADV_POPULATE_WRITE = 23  # since Linux 5.14


class Arena:
    """Owns a descriptor of anonymous memory, and closes it once no thread refers to it.

    `read` and `write` use pread and pwrite, which release the GIL, need no mapping, and report a lack of memory.
    """

    def __init__(self, arena_id: bytes, fd: int) -> None:
        self.id = arena_id
        self._fd = fd
        weakref.finalize(self, os.close, fd)

    def write(self, spans: Iterable[Span], data: memoryview) -> None:
        for offset, length in spans:
            rest, data = data[:length], data[length:]
            while rest:  # one call moves at most 2 GiB
                rest = rest[os.pwrite(self._fd, rest, offset + length - len(rest)) :]

    def read(self, spans: Iterable[Span], into: memoryview) -> None:
        for offset, length in spans:
            rest, into = into[:length], into[length:]
            while rest:
                count = os.preadv(self._fd, [rest], offset + length - len(rest))
                if not count:
                    raise OSError(f"bytes {offset} to {offset + length} are outside the arena")
                rest = rest[count:]

    def zero(self, spans: Iterable[Span]) -> None:
        zeros = memoryview(bytes(CHUNK_BYTES))
        for offset, length in spans:
            for start in range(offset, offset + length, CHUNK_BYTES):
                self.write([(start, min(CHUNK_BYTES, offset + length - start))], zeros)

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self._fd, 0)

    def mapped_for_populating(self) -> mmap.mmap | None:
        """Maps the arena if the system can populate a mapping on request, and so report what would be a SIGBUS."""
        if sys.platform != "linux":
            return None
        try:
            mapping = self.mapped()
            mapping.madvise(_MADV_POPULATE_WRITE, 0, 0)
            mapping.madvise(mmap.MADV_DONTDUMP)
        except OSError:
            return None
        return mapping

    def send(self, connection: socket.socket, ticket: bytes) -> None:
        """Sends the descriptor to a client that called `attach`, if it is this user's and has the cluster token."""
        if not host.peer_is_same_user(connection):
            raise PermissionError("the client belongs to another user")
        if not hmac.compare_digest(ticket, _ticket(self.id)):
            raise PermissionError("the client lacks the cluster token")
        socket.send_fds(connection, [self.id], [self._fd])


def socket_address(arena_id: bytes) -> str:
    return host.local_socket_address(f"splitfire-{arena_id.hex()}")


def _ticket(arena_id: bytes) -> bytes:
    """Returns a proof of the cluster token, which a client must show because any process can list the socket."""
    return digest(b"arena ticket", arena_id, (credentials.security().cluster_token or "").encode())


def attach(arena_id: bytes, timeout_s: float) -> Arena:
    """Gets an arena from its store. Raises OSError unless that very arena is on this host, and is this user's."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(socket_address(arena_id))
        if not host.peer_is_same_user(connection):
            raise PermissionError("the store belongs to another user")
        connection.sendall(_ticket(arena_id))
        offered_id, fds, _, _ = socket.recv_fds(connection, 256, 1)
    if not fds:
        raise ConnectionError("the store sent no descriptor")
    os.set_inheritable(fds[0], False)
    arena = Arena(offered_id, fds[0])
    if arena.id != arena_id:
        raise ConnectionError("another store answered")
    return arena
