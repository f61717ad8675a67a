"""The rendezvous under `torchrun`: worker ranks find rank 0 through the rendezvous store, and open links to it.

Anyone can read that store, and the links carry prompts. So both ends also prove that they have the cluster token.
"""

import hmac
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress

import structlog

from splitfire.config import LOOPBACK
from splitfire.distributed.gloo import RENDEZVOUS_TIMEOUT_S, Rendezvous
from splitfire.distributed.link import Link
from splitfire.distributed.placement import Placement
from splitfire.distributed.process_group import Member
from splitfire.errors import ConfigError
from splitfire.rpc.listening import listen

# The ticket tells this start from an earlier one, whose invitation may still be in the store.
_INVITATION = struct.Struct("<16sH")  # ticket, port
_CLAIM = struct.Struct("<16sI?16s")  # ticket, rank, whether the link is for notes, a random challenge
_PROOF_BYTES = 32
_REFUSED = bytes(_PROOF_BYTES)
_GREETING_S = 5.0
_RETRY_S = 0.2

log = structlog.get_logger()


def gather_ranks(placement: Placement, rendezvous: Rendezvous, token: str | None) -> dict[int, Member]:
    """Accepts the other ranks' links on rank 0, which listens only until all have connected."""
    ticket, deadline = secrets.token_bytes(16), time.monotonic() + RENDEZVOUS_TIMEOUT_S
    links: dict[tuple[int, bool], Link] = {}
    others = range(1, placement.ranks)
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    with listen(LOOPBACK if placement.one_host else everywhere, 0, 2 * placement.ranks) as listener:
        listener.settimeout(_GREETING_S)
        invitation = _INVITATION.pack(ticket, listener.getsockname()[1])
        rendezvous.put("invitation", invitation)
        while missing := [rank for rank in others if (rank, False) not in links or (rank, True) not in links]:
            if time.monotonic() > deadline:
                raise ConfigError(f"rank {missing[0]} did not reach rank 0 within {RENDEZVOUS_TIMEOUT_S:.0f} s")
            with suppress(OSError), ExitStack() as unwanted:
                connection, (caller, *_) = listener.accept()
                unwanted.enter_context(connection).settimeout(_GREETING_S)
                claim, proof = _read(connection, _CLAIM.size), _read(connection, _PROOF_BYTES)
                shown, rank, for_notes, _ = _CLAIM.unpack(claim)
                if not hmac.compare_digest(shown, ticket) or rank not in others:
                    continue
                if not hmac.compare_digest(proof, _proof(token, b"call", invitation, claim)):
                    log.warning(f"refused rank {rank}: its cluster token differs", caller=caller)
                    connection.sendall(_REFUSED)
                    continue
                connection.sendall(_proof(token, b"answer", invitation, claim))
                links[rank, for_notes] = Link(connection)
                unwanted.pop_all()
    return {rank: Member(links[rank, False], links[rank, True]) for rank in others}


def find_rank_zero(placement: Placement, rendezvous: Rendezvous, token: str | None) -> Member:
    host, deadline = (
        LOOPBACK if placement.one_host else placement.master_address,
        time.monotonic() + RENDEZVOUS_TIMEOUT_S,
    )
    while True:
        invitation = rendezvous.get("invitation")
        try:
            steps, notes = (_call(host, invitation, placement.rank, for_notes, token) for for_notes in (False, True))
            return Member(steps, notes)
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConfigError(f"rank {placement.rank} cannot reach rank 0 at {host}: {error}") from None
            time.sleep(_RETRY_S)


def _call(host: str, invitation: bytes, rank: int, for_notes: bool, token: str | None) -> Link:
    ticket, port = _INVITATION.unpack(invitation)
    claim = _CLAIM.pack(ticket, rank, for_notes, secrets.token_bytes(16))
    with ExitStack() as unwanted:
        connection = unwanted.enter_context(socket.create_connection((host, port), 2 * _GREETING_S))
        connection.sendall(claim + _proof(token, b"call", invitation, claim))
        answer = _read(connection, _PROOF_BYTES)
        if answer == _REFUSED:
            raise ConfigError(
                f"ranks 0 and {rank} differ in their cluster token:"
                " give every host the same --cluster-token-file or SPLITFIRE_CLUSTER_TOKEN"
            )
        if not hmac.compare_digest(answer, _proof(token, b"answer", invitation, claim)):
            raise ConnectionError(f"port {port} is not rank 0's")
        unwanted.pop_all()
    return Link(connection)


def _proof(token: str | None, purpose: bytes, invitation: bytes, claim: bytes) -> bytes:
    return hmac.digest((token or "").encode(errors="replace"), purpose + invitation + claim, "sha256")


def _read(connection: socket.socket, size_bytes: int) -> bytes:
    data = b""
    while len(data) < size_bytes:
        if not (more := connection.recv(size_bytes - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
