"""A worker's side of the KV store. The store is a cache, so one that is dead, slow or full only causes misses."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import grpc
import structlog

from splitfire.config import MIB, Transport
from splitfire.errors import ConfigError
from splitfire.rpc import arena
from splitfire.rpc.channels import channel, refusal_of
from splitfire.rpc.store_transports import Batch, ByteTransport, GrpcTransport, ShmTransport, StoreError
from splitfire.v1 import kvstore_pb2 as pb
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

log = structlog.get_logger()

# Each batch extends the lease, so it must be small enough to move well within the lease's time.
_BATCH_BYTES = 32 * MIB
_BATCH_BLOCKS = 256
_CALL_TIMEOUT_S = 3.0
_REST_S = 3.0  # how long a store that timed out is left alone, so that not every request waits for it


@dataclass(frozen=True)
class BlockSlice:
    """The part of a block that this client writes or reads."""

    key: bytes
    block_bytes: int
    ranges: tuple[tuple[int, int], ...]  # (offset, length)

    @property
    def slice_bytes(self) -> int:
        return sum(length for _, length in self.ranges)


@dataclass(frozen=True)
class WriteResult:
    stored: int  # how many leading blocks the store now has, whole
    written: tuple[int, ...]  # the indices of the blocks that were sent
    placed: int = field(default=0, compare=False)  # leading blocks that have our ranges, whatever others still owe


@dataclass
class _Lease:
    """The progress of one read or write."""

    id: int = 0
    done: int = 0  # leading blocks that have been moved, or did not need to be
    damaged: int | None = None
    stored: int = 0  # the store's answer to the release
    placed: int = 0  # `done`, once the store has been told


class StoreClient:
    """Blocking and thread-safe. Callbacks run on the caller's thread, and no lease outlasts the call that took it."""

    def __init__(self, address: str, transport: Transport) -> None:
        self.transport = ""  # "shm" or "grpc", as last negotiated
        self._address = address
        self._choice = transport
        self._channel = channel(address)
        self._stub = KvStoreServiceStub(self._channel)
        self._attached: tuple[bytes, ByteTransport] | None = None  # with the id of the arena that it reaches
        self._attach_lock = threading.Lock()
        self._rest_until = 0.0
        self._failing = False
        self._closed = False

    def connect(self, timeout_s: float) -> bool:
        """Waits for the store and picks the transport; a read or write would do so too, without waiting.

        Raises ConfigError if shared memory was demanded and cannot be attached.
        """
        try:
            with self._unless_closed():
                response = self._stub.GetArena(pb.GetArenaRequest(), timeout=timeout_s, wait_for_ready=True)
        except (grpc.RpcError, StoreError) as error:
            if isinstance(error, grpc.RpcError) and refusal_of(error):
                self._note_failure(error)
            return False
        try:
            self._transport_to(response.arena_id)
        except StoreError as error:
            raise ConfigError(str(error)) from None
        return True

    def write(self, blocks: Sequence[BlockSlice], produce: Callable[[int], memoryview]) -> WriteResult:
        """Stores a chain of blocks, head first, as far as there is room.

        `produce(i)` gives block i's ranges end to end, and is called only if the store lacks them.
        It may return the same buffer each time.
        """
        written: list[int] = []

        def produced(indices: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
            for index in indices:
                data = produce(index).cast("B")
                if len(data) != blocks[index].slice_bytes:
                    raise ValueError(f"block {index} has {len(data)} bytes, not {blocks[index].slice_bytes}")
                yield index, data

        with self._leasing() as lease:
            for transport, batch in self._batches(lease, blocks, writes=True):
                lacking = [index for index, spans in enumerate(batch.spans, batch.first_block) if spans]
                transport.put(batch, produced(lacking))
                written += lacking
                lease.done += len(batch.spans)
        return WriteResult(lease.stored, tuple(written), lease.placed)

    def read(self, blocks: Sequence[BlockSlice], consume: Callable[[int, memoryview], bool]) -> int:
        """Fetches a chain of blocks in order, and returns how many leading ones were consumed.

        `consume(i, data)` gets a private copy of block i's ranges, end to end. It must verify them, because a lease
        does not stop a writer that was paused. If it returns False, the store drops that block and the read ends.
        """
        with self._leasing() as lease:
            for transport, batch in self._batches(lease, blocks, writes=False):
                with closing(transport.get(batch)) as copies:
                    for data in copies:
                        if not consume(lease.done, data):
                            lease.damaged = lease.done
                            return lease.done
                        lease.done += 1
        return lease.done

    def close(self) -> None:
        """Calls in flight, and later ones, miss."""
        self._closed = True
        self._channel.close()
        self._attached = None

    def _batches(
        self, lease: _Lease, blocks: Sequence[BlockSlice], writes: bool
    ) -> Iterator[tuple[ByteTransport, Batch]]:
        """Extends the lease over the chain, until the store grants less than was asked."""
        first = 0
        while first < len(blocks) and time.monotonic() >= self._rest_until:
            parts = _next_parts(blocks, first)
            asked_at = time.monotonic()
            if writes:
                grant = self._stub.Reserve(pb.ReserveRequest(lease_id=lease.id, blocks=parts), _CALL_TIMEOUT_S).grant
            else:
                grant = self._stub.Acquire(pb.AcquireRequest(lease_id=lease.id, blocks=parts), _CALL_TIMEOUT_S).grant
            lease.id = grant.lease_id
            transport = self._transport_to(grant.arena_id)
            spans = [[(span.offset, span.length) for span in place.spans] for place in grant.placements]
            if spans:
                yield transport, Batch(lease.id, asked_at + grant.lease_ms / 1000, first, spans)
            if len(spans) < len(parts):
                return
            first += len(parts)

    @contextmanager
    def _leasing(self) -> Iterator[_Lease]:
        """Turns the store's failures into an early end, and releases the lease whatever happens."""
        lease = _Lease()
        failure: Exception | None = None
        try:
            with self._unless_closed():
                yield lease
        except (grpc.RpcError, StoreError) as error:
            failure = error
        finally:
            if lease.id:
                request = pb.ReleaseRequest(lease_id=lease.id, written=lease.done, damaged=lease.damaged)
                try:
                    with self._unless_closed():
                        lease.stored = self._stub.Release(request, _CALL_TIMEOUT_S).stored
                        lease.placed = lease.done
                except (grpc.RpcError, StoreError) as error:
                    failure = failure or error
            if failure:
                self._note_failure(failure)
            elif lease.id:
                self._failing = False

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        """gRPC raises ValueError for a call on a channel that another thread has closed."""
        try:
            yield
        except ValueError:
            if self._closed:
                raise StoreError("the client is closed") from None
            raise

    def _note_failure(self, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, grpc.RpcError):
            cause = f"{error.code().name}: {error.details()}"
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._rest_until = time.monotonic() + _REST_S
            elif error.code() == grpc.StatusCode.UNAVAILABLE:
                self._attached = None  # our descriptor would keep a dead store's memory allocated
        if not self._failing and not self._closed:
            log.warning("the KV store failed, so blocks will be recomputed", store=self._address, cause=cause)
        self._failing = True

    def _transport_to(self, arena_id: bytes) -> ByteTransport:
        with self._attach_lock:
            attached = self._attached
            if attached is None or attached[0] != arena_id:
                attached = self._attached = (arena_id, self._negotiate(arena_id))
                self.transport = attached[1].name
            return attached[1]

    def _negotiate(self, arena_id: bytes) -> ByteTransport:
        if self._choice != Transport.GRPC:
            try:
                return ShmTransport(arena.attach(arena_id, _CALL_TIMEOUT_S))
            except OSError as error:
                cause = error.strerror or str(error)
                if self._choice == Transport.SHM:
                    raise StoreError(
                        f"the shm transport cannot attach the memory of the KV store at {self._address} ({cause}): "
                        "it needs the same host, network namespace and user; use auto or grpc"
                    ) from None
                log.info("the KV store's memory is out of reach, so blocks will move over gRPC", cause=cause)
        return GrpcTransport(self._stub)


def _next_parts(blocks: Sequence[BlockSlice], first: int) -> list[pb.BlockPart]:
    parts = []
    size_bytes = 0
    for block in blocks[first : first + _BATCH_BLOCKS]:
        ranges = [pb.ByteRange(offset=offset, length=length) for offset, length in block.ranges]
        parts.append(pb.BlockPart(key=block.key, block_bytes=block.block_bytes, ranges=ranges))
        size_bytes += block.slice_bytes
        if size_bytes >= _BATCH_BYTES:
            break
    return parts
