"""Ranks on one host: they find each other by Unix sockets, and pass memory over them."""

import mmap
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from splitfire import host
from splitfire.distributed.link import Link
from splitfire.distributed.process_group import ProcessGroup
from splitfire.kernels.batch import DeviceArray
from splitfire.v1.ranks_pb2 import RankReport

_RANK = struct.Struct("<I")


def connect_local_ranks(process_group: ProcessGroup, ranks: int) -> tuple[dict[int, Link], list[int]]:
    """Returns a link to each other rank on this host, and for every rank, the first rank of its host.

    Two ranks are on one host if one can reach the other's socket, which is also what sharing memory takes.
    """
    name, links = f"splitfire-rank-{secrets.token_hex(12)}", {}
    address = host.local_socket_address(name)
    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as cleanup:
        listener.bind(address)
        if not address.startswith("\0"):
            cleanup.callback(Path(address).unlink)
        listener.listen(ranks)
        for rank, report in enumerate(process_group.exchange(RankReport(socket_name=name))[: process_group.rank]):
            if link := _call(report.socket_name, process_group.rank):
                links[rank] = link
        reports = process_group.exchange(RankReport(reached=links))
        callers = {rank for rank, report in enumerate(reports) if process_group.rank in report.reached}
        while callers - links.keys():
            connection = listener.accept()[0]
            if host.peer_is_same_user(connection):
                links[_RANK.unpack(connection.recv(_RANK.size, socket.MSG_WAITALL))[0]] = Link(connection)
            else:
                connection.close()
    return links, [min(report.reached, default=rank) for rank, report in enumerate(reports)]


def _call(name: str, own_rank: int) -> Link | None:
    connection = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        connection.connect(host.local_socket_address(name))
        if host.peer_is_same_user(connection):
            connection.sendall(_RANK.pack(own_rank))
            return Link(connection)
    connection.close()
    return None


class LocalPeers:
    """The `Peers` of a stage on one host. The first has a link to every other, in order, and they have one to it."""

    def __init__(self, rank: int, size: int, links: Sequence[Link]) -> None:
        self.rank, self.size = rank, size
        self._links = links

    def shared_memory(self, size_bytes: int) -> memoryview | None:
        fd = (
            self._links[0].receive_descriptor()
            if self.rank
            else host.anonymous_memory(size_bytes, "splitfire-collectives")
        )
        try:
            for link in () if self.rank else self._links:
                link.send_descriptor(fd)
            return memoryview(mmap.mmap(fd, size_bytes))
        finally:
            os.close(fd)

    def all_gather(self, own: DeviceArray, everyone: DeviceArray) -> None:
        if self.rank:
            self._links[0].send_array(own)
            self._links[0].receive_array(everyone)
            return
        np.asarray(everyone)[0] = np.asarray(own)
        for rank, link in enumerate(self._links, 1):
            link.receive_array(everyone[rank])
        for link in self._links:
            link.send_array(everyone)

    def all_to_all(self, own: DeviceArray, theirs: DeviceArray) -> None:
        """Runs an all-to-all as an all-gather. Only the reference back end comes here, as the others share memory."""
        everyone = np.empty((self.size, *own.shape), np.float32)
        self.all_gather(own, everyone)
        np.asarray(theirs)[...] = everyone[:, self.rank]
