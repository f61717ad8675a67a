"""The KV hand-over: blocks between this worker's pages and the store, beside the step loop."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import structlog

from splitfire.config import WorkerConfig
from splitfire.kv.client.codec import BlockCodec
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.transfer_queue import Lane, Transfer

STORE_WAIT_S = 2.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Moved:
    missing: list[int]  # the places of the blocks whose part this rank did not move
    tokens_sent: int = 0


# Moves one rank's slice of the blocks, to the store if the flag is set. It keeps the promises of a BlockMover.
Copier = Callable[[list[Block], bool, Callable[[Moved], None]], None]


class SliceMover:
    """Reads and writes have a lane each, so that a job's first step never waits behind blocks that are going out."""

    def __init__(self, pages: Sequence[GroupPages], store: StoreCluster) -> None:
        self._store = store
        self._sends = [group.writes for group in pages]
        self._codec = BlockCodec(pages)
        self._reads = Lane("reads", self._read)
        self._writes = Lane("writes", self._write)

    def copy(self, blocks: list[Block], writes: bool, done: Callable[[Moved], None]) -> None:
        sizes = [self._codec.slice_bytes(block) if self._sends[block.group] or not writes else 0 for block in blocks]
        own = [index for index, size in enumerate(sizes) if size]
        if not own:
            done(Moved([]))
            return

        def ended(transfer: Transfer) -> None:
            done(Moved([index for at, index in enumerate(own) if at not in transfer.arrived], transfer.tokens_sent))

        (self._writes if writes else self._reads).submit(Transfer([blocks[index] for index in own], sum(sizes), ended))

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    def _read(self, transfer: Transfer) -> None:
        def consume(index: int, data: memoryview) -> bool:
            with transfer.using_pages():
                if not self._codec.decode(transfer.blocks[index], data):
                    return False
                transfer.arrived.add(index)
                return True

        self._store.read([self._codec.slice_of(block) for block in transfer.blocks], consume)

    def _write(self, transfer: Transfer) -> None:
        def produce(index: int) -> memoryview:
            with transfer.using_pages():
                return self._codec.encode(transfer.blocks[index])

        result = self._store.write([self._codec.slice_of(block) for block in transfer.blocks], produce)
        transfer.arrived = set(result.placed)
        transfer.tokens_sent = _tokens(transfer.blocks[index] for index in result.written)


class StoreMover:
    """The whole worker's. A copy ends when every rank's part has, and lacks each block that any of them lacks."""

    def __init__(self, pages: Sequence[GroupPages], store: StoreCluster, other_ranks: Sequence[Copier] = ()) -> None:
        self.tokens_received = 0
        self.tokens_sent = 0
        self._own = SliceMover(pages, store)
        self._copiers = [*other_ranks, self._own.copy]
        self._lock = threading.Lock()

    def fetch(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None:
        self._copy(blocks, False, done)

    def publish(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None:
        self._copy(blocks, True, done)

    def close(self) -> None:
        self._own.close()

    def _copy(self, blocks: list[Block], writes: bool, done: Callable[[list[int]], None]) -> None:
        parts: list[Moved] = []

        def collect(moved: Moved) -> None:
            with self._lock:
                parts.append(moved)
                if len(parts) < len(self._copiers):
                    return
                missing = {at for part in parts for at in part.missing}
                self.tokens_sent += max(part.tokens_sent for part in parts)
                if not writes:
                    self.tokens_received += _tokens(block for at, block in enumerate(blocks) if at not in missing)
            done(sorted(missing))

        for copier in self._copiers:
            copier(blocks, writes, collect)


def open_store(config: WorkerConfig) -> StoreCluster | None:
    if not config.kvstore:
        return None
    store = StoreCluster(config.kvstore, config.kv_transport)
    if not store.connect(STORE_WAIT_S):
        log.warning("a KV store does not answer: working without it until it does", listed=",".join(config.kvstore))
    return store


def _tokens(blocks: Iterable[Block]) -> int:
    """Every KV group has a block for the same tokens."""
    return sum(block.tokens for block in blocks if block.group == 0)
