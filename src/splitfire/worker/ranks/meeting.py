"""Under `torchrun`, the other ranks find rank 0 through the rendezvous store, and open their links to it."""

import hmac
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress

from splitfire.config import LOOPBACK
from splitfire.errors import ConfigError
from splitfire.rpc.listening import listen
from splitfire.worker.ranks.distributed import MEETING_S, Rendezvous
from splitfire.worker.ranks.link import Link
from splitfire.worker.ranks.placement import Placement
from splitfire.worker.ranks.team import Member

__all__ = ["Rendezvous", "find_rank_zero", "gather_ranks"]

# The ticket tells this start from an earlier one, whose invitation may still be in the store.
_INVITATION = struct.Struct("<16sH")  # ticket, port
_GREETING = struct.Struct("<16sI?")  # ticket, rank, whether the link is for notes
_GREETING_S = 5.0
_RETRY_S = 0.2


def gather_ranks(placement: Placement, rendezvous: Rendezvous) -> dict[int, Member]:
    """Rank 0 listens only until all have come."""
    ticket, deadline = secrets.token_bytes(16), time.monotonic() + MEETING_S
    links: dict[tuple[int, bool], Link] = {}
    others = range(1, placement.ranks)
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    with listen(LOOPBACK if placement.one_host else everywhere, 0, 2 * placement.ranks) as listener:
        listener.settimeout(_GREETING_S)
        rendezvous.put("invitation", _INVITATION.pack(ticket, listener.getsockname()[1]))
        while missing := [rank for rank in others if (rank, False) not in links or (rank, True) not in links]:
            if time.monotonic() > deadline:
                raise ConfigError(f"rank {missing[0]} did not reach rank 0 within {MEETING_S:.0f} s")
            with suppress(OSError, struct.error), ExitStack() as unwanted:
                connection = unwanted.enter_context(listener.accept()[0])
                connection.settimeout(_GREETING_S)
                shown, rank, for_notes = _GREETING.unpack(connection.recv(_GREETING.size))
                if hmac.compare_digest(shown, ticket) and rank in others:
                    connection.sendall(b"\1")
                    links[rank, for_notes] = Link(connection)
                    unwanted.pop_all()
    return {rank: Member(links[rank, False], links[rank, True]) for rank in others}


def find_rank_zero(placement: Placement, rendezvous: Rendezvous) -> Member:
    host, deadline = LOOPBACK if placement.one_host else placement.master_address, time.monotonic() + MEETING_S
    while True:
        ticket, port = _INVITATION.unpack(rendezvous.get("invitation"))
        try:
            steps, notes = (_call(host, port, _GREETING.pack(ticket, placement.rank, kind)) for kind in (False, True))
            return Member(steps, notes)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(f"rank {placement.rank} cannot reach rank 0 at {host}:{port}: {error}") from None
            time.sleep(_RETRY_S)


def _call(host: str, port: int, greeting: bytes) -> Link:
    with ExitStack() as unwanted:
        connection = unwanted.enter_context(socket.create_connection((host, port), 2 * _GREETING_S))
        connection.sendall(greeting)
        if not connection.recv(1):
            raise ConnectionError("the invitation is out of date")
        unwanted.pop_all()
    return Link(connection)
