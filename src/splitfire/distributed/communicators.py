"""Chooses how a rank's tensors reach its stage's other ranks and the next stage."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from splitfire import host
from splitfire.config import LOOPBACK, WorkerConfig
from splitfire.distributed.link import Link
from splitfire.distributed.local import LocalPeers, connect_local_ranks
from splitfire.distributed.process_group import ProcessGroup
from splitfire.errors import ConfigError
from splitfire.kernels.batch import DeviceArray
from splitfire.kernels.collectives import Peers
from splitfire.v1.ranks_pb2 import RankReport

if TYPE_CHECKING:
    from splitfire.distributed.device_group import DeviceGroup
    from splitfire.distributed.gloo import Group, Rendezvous
    from splitfire.kernels.cuda.device import TorchDevice

TRANSPORT_VARIABLE = "SPLITFIRE_RANK_TRANSPORT"
_TRANSPORTS = ("auto", "gloo")
_BOARD_BYTES = 4096


class PipelineLink(Protocol):
    """Carries the residual stream from a rank to its counterpart in the next stage."""

    def send_array(self, array: DeviceArray) -> None: ...

    def receive_array(self, into: DeviceArray) -> None: ...

    def ready(self, timeout_s: float) -> bool:
        """Waits for an array, and returns whether one is known to be arriving."""


@dataclass(frozen=True)
class Communicators:
    """A rank's communicators: to its stage, and to the stages before and after it."""

    peers: Peers | None
    before: PipelineLink | None
    after: PipelineLink | None
    host_ranks: list[int]  # those on this host, itself too
    board_fd: int
    seat: int


def rank_transport() -> str:
    value = os.environ.get(TRANSPORT_VARIABLE, "").strip().lower() or _TRANSPORTS[0]
    if value not in _TRANSPORTS:
        raise ConfigError(f"{TRANSPORT_VARIABLE} is {value!r}, but must be one of {', '.join(_TRANSPORTS)}")
    return value


def connect_communicators(
    process_group: ProcessGroup, config: WorkerConfig, rendezvous: "Rendezvous | None", device: "TorchDevice | None"
) -> Communicators:
    """Sets up this rank's communicators. All ranks call it together. `rendezvous` is that of torchrun."""
    rank, tp, ranks = process_group.rank, config.layout.tp, config.layout.ranks
    links, hosts = connect_local_ranks(process_group, ranks)
    host_ranks = [other for other in range(ranks) if hosts[other] == hosts[rank]]
    seat = process_group.exchange(RankReport(seat=config.core_board_seat))[hosts[rank]].seat + host_ranks.index(rank)
    board_fd = _share_board(config, rank, host_ranks, links)

    stages = [range(first, first + tp) for first in range(0, ranks, tp) if tp > 1]
    pairs = [range(first, first + tp + 1, tp) for first in range(ranks - tp)]
    forced = device or rank_transport() == "gloo"
    apart = {members for members in stages + pairs if forced or len({hosts[other] for other in members}) > 1}
    connect = _connector(process_group, rendezvous, device) if apart else None
    # Every rank connects in this one order, so none waits for another that waits for it.
    groups = {
        members: connect(members) for members in stages + pairs if connect and members in apart and rank in members
    }

    peers: Peers | None = None
    if stage := next((members for members in stages if rank in members), None):
        ends: Iterable[int] = stage[1:] if rank == stage[0] else stage[:1]
        peers = groups.get(stage) or LocalPeers(stage.index(rank), tp, [links.pop(other) for other in ends])
    before, after = (
        next((groups.get(pair) or links.pop(pair[1 - end]) for pair in pairs if pair[end] == rank), None)
        for end in (1, 0)
    )
    for unused in links.values():
        unused.socket.close()
    return Communicators(peers, before, after, host_ranks, board_fd, seat)


def _share_board(config: WorkerConfig, rank: int, host_ranks: list[int], links: dict[int, Link]) -> int:
    """Returns the descriptor of the host's core board. The host's first rank has the launcher's, or makes one."""
    if rank != host_ranks[0]:
        return links[host_ranks[0]].receive_descriptor()
    fd = config.core_board_fd
    if fd is None:
        fd = host.anonymous_memory(_BOARD_BYTES, "splitfire-cores")
    for other in host_ranks[1:]:
        links[other].send_descriptor(fd)
    return fd


def _connector(
    process_group: ProcessGroup, rendezvous: "Rendezvous | None", device: "TorchDevice | None"
) -> Callable[[range], "Group | DeviceGroup"]:
    from splitfire.distributed.device_group import connect_devices
    from splitfire.distributed.gloo import Group, Rendezvous

    if process_group.rank == 0:
        rendezvous = rendezvous or Rendezvous.serve_on_loopback()
    address = _own_address(process_group)
    report = RankReport(address=address, start_id=secrets.token_hex(8), store_port=rendezvous.port if rendezvous else 0)
    first = process_group.exchange(report)[0]
    store = rendezvous or Rendezvous.on_loopback(first.store_port)
    # A rank that reaches rank 0 through loopback is on its host, and other hosts know that by rank 0's address.
    address = first.address if address == LOOPBACK else address

    def connect(members: range) -> "Group | DeviceGroup":
        name = f"{first.start_id}/{members}"
        if device:
            return connect_devices(store, name, members, process_group.rank, address, device.torch)
        return Group(store.gloo(name, members.index(process_group.rank), len(members), address))

    return connect


def _own_address(process_group: ProcessGroup) -> str:
    """Returns the address by which this rank has reached those of other hosts. Host names often resolve wrongly."""
    for member in process_group.members.values():
        if (connection := member.steps.socket).family != socket.AF_UNIX:
            address = ipaddress.ip_address(connection.getsockname()[0].removeprefix("::ffff:"))
            if not address.is_loopback:
                return str(address)
    return LOOPBACK
