"""The ways in which a block's bytes travel between a client and the store."""

import mmap
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.kv.client.arena import CHUNK_BYTES, Arena, Span
from splitfire.v1 import kvstore_pb2 as pb
from splitfire.v1.kvstore_pb2_grpc import KvStoreServiceStub

_PUT_CHUNKS = 8  # bounds the bytes that wait to be sent


class StoreError(Exception):
    """A failure to move bytes to or from a store. To the client's caller, this is a miss."""


@dataclass(frozen=True)
class Batch:
    """Blocks that joined a lease together."""

    lease_id: int
    expires_at: float  # on time.monotonic(); never later than the store's own deadline
    first_block: int
    spans: Sequence[Sequence[Span]]  # where each block's ranges are in the arena

    def check_time_left_s(self) -> float:
        left_s = self.expires_at - time.monotonic()
        if left_s <= 0:
            raise StoreError("the lease has expired")
        return left_s


@dataclass(frozen=True)
class Placements:
    """Where some blocks' ranges are, in memory that this process can address."""

    memory: NDArray[np.uint8]
    populated: NDArray[np.uint8] | None  # for a mapped arena, a flag for each OS page that is safe to touch
    spans: Sequence[Sequence[Span]]
    expires_at: float  # on time.monotonic()


# Moves the blocks with these indices straight to or from their placements, and returns how many leading ones were good.
InPlace = Callable[[Sequence[int], Placements], int]


class ByteTransport(Protocol):
    """Copies blocks between private buffers and the store."""

    name: str

    def put(self, batch: Batch, blocks: Iterable[tuple[int, memoryview]]) -> None:
        """Takes blocks with their numbers in the lease. Each is copied before the next is asked for."""

    def get(self, batch: Batch) -> Generator[memoryview, None, None]:
        """Yields a private copy of each of the batch's blocks."""


class ShmTransport:
    name = "shm"

    def __init__(self, arena: Arena) -> None:
        self._arena = arena

    def placements(self, spans: Sequence[Sequence[Span]], expires_at: float) -> Placements | None:
        """Returns where these spans are in a mapping of the arena, or None if this system cannot map it safely."""
        return Placements(*self._mapping, spans, expires_at) if self._mapping else None

    @cached_property
    def _mapping(self) -> tuple[NDArray[np.uint8], NDArray[np.uint8]] | None:
        if (mapping := self._arena.mapped_for_populating()) is None:
            return None
        return np.frombuffer(mapping, np.uint8), np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)

    def put(self, batch: Batch, blocks: Iterable[tuple[int, memoryview]]) -> None:
        for number, data in blocks:
            # The room may be another block's by now. A pause just after this check is left to the readers' checksums.
            batch.check_time_left_s()
            try:
                self._arena.write(batch.spans[number - batch.first_block], data)
            except OSError as error:
                raise StoreError(str(error)) from error

    def get(self, batch: Batch) -> Generator[memoryview, None, None]:
        for spans in batch.spans:
            data = buffer_for(spans)
            try:
                self._arena.read(spans, data)
            except OSError as error:
                raise StoreError(str(error)) from error
            batch.check_time_left_s()
            yield data


class GrpcTransport:
    name = "grpc"

    def __init__(self, stub: KvStoreServiceStub) -> None:
        self._stub = stub

    def put(self, batch: Batch, blocks: Iterable[tuple[int, memoryview]]) -> None:
        # gRPC drains a request iterator on a thread of its own, which outlives a failed call. So the chunks are made
        # here, a few at a time, and the caller's blocks are never touched after the caller has moved on.
        chunks = []
        for chunk in _chunks(batch.lease_id, blocks):
            chunks.append(chunk)
            if len(chunks) == _PUT_CHUNKS:
                self._stub.Put(iter(chunks), timeout=batch.check_time_left_s())
                chunks = []
        if chunks:
            self._stub.Put(iter(chunks), timeout=batch.check_time_left_s())

    def get(self, batch: Batch) -> Generator[memoryview, None, None]:
        request = pb.GetRequest(lease_id=batch.lease_id, first_block=batch.first_block)
        stream = self._stub.Get(request, timeout=batch.check_time_left_s())
        try:
            for spans in batch.spans:
                rest = data = buffer_for(spans)
                while rest:
                    chunk = next(stream, pb.GetResponse()).data
                    if not 0 < len(chunk) <= len(rest):
                        raise StoreError("the store sent a block of the wrong size")
                    np.copyto(np.asarray(rest[: len(chunk)]), np.frombuffer(chunk, np.uint8))  # releases the GIL
                    rest = rest[len(chunk) :]
                yield data
        finally:
            stream.cancel()


def _chunks(lease_id: int, blocks: Iterable[tuple[int, memoryview]]) -> Iterator[pb.PutRequest]:
    for number, data in blocks:
        for offset in range(0, len(data), CHUNK_BYTES):
            chunk = bytes(data[offset : offset + CHUNK_BYTES])
            yield pb.PutRequest(lease_id=lease_id, block=number, offset=offset, data=chunk)


def buffer_for(spans: Sequence[Span]) -> memoryview:
    """Returns a buffer for these spans. Unlike a bytearray, it is not zeroed under the GIL."""
    return np.empty(sum(length for _, length in spans), np.uint8).data
