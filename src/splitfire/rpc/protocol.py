"""The version of the protocol between services. Services whose versions differ refuse each other."""

from collections.abc import Iterable
from typing import Any

# Raise this with any change to worker.proto or kvstore.proto that the previous release would misread.
PROTOCOL_VERSION = 2
_HEADER = "splitfire-protocol"
# A caller sends this with each call, and a server with each answer to GetStatus.
PROTOCOL_METADATA = ((_HEADER, str(PROTOCOL_VERSION)),)


def protocol_mismatch(metadata: Iterable[Any] | None, peer: str, own: str) -> str | None:
    """Describes the difference between a peer's version and ours, if there is one. Version 1 sends no header."""
    version = dict(tuple(entry) for entry in metadata or ()).get(_HEADER, "1")
    if version == str(PROTOCOL_VERSION):
        return None
    return (
        f"{peer} speaks version {version[:16]} of the inner protocol, and {own} version {PROTOCOL_VERSION}: "
        "run one release in a stack, and upgrade by starting a second stack"
    )
