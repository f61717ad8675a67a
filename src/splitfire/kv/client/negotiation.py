"""Which transport a client uses with one store."""

import structlog

from splitfire.config import Transport
from splitfire.errors import ConfigError
from splitfire.kv.client import arena
from splitfire.kv.client.mooncake import MooncakeTransport
from splitfire.kv.client.transports import ByteTransport, GrpcTransport, ShmTransport, StoreError
from splitfire.v1.kvstore_pb2 import GetArenaResponse
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

log = structlog.get_logger()

_ATTACH_TIMEOUT_S = 3.0


def negotiate(choice: Transport, identity: GetArenaResponse, stub: KvStoreServiceStub, address: str) -> ByteTransport:
    """Raises StoreError if the one that was demanded cannot be had."""
    if choice == Transport.MOONCAKE:
        if not identity.mooncake_segment:
            raise StoreError(f"the KV store at {address} was not started with --kv-transport mooncake")
        try:
            return MooncakeTransport(identity.mooncake_segment, identity.mooncake_address, identity.arena_id)
        except (ConfigError, OSError) as error:
            raise StoreError(str(error)) from None
    if choice != Transport.GRPC:
        try:
            return ShmTransport(arena.attach(identity.arena_id, _ATTACH_TIMEOUT_S))
        except OSError as error:
            cause = error.strerror or str(error)
            if choice == Transport.SHM:
                raise StoreError(
                    f"the shm transport cannot attach the memory of the KV store at {address} ({cause}): "
                    "it needs the same host, network namespace and user; use auto or grpc"
                ) from None
            log.info("the KV store's memory is out of reach, so blocks will move over gRPC", cause=cause)
    return GrpcTransport(stub)
