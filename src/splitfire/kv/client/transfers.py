"""The KV hand-over: blocks between this worker's pages and the store, beside the step loop."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import structlog

from splitfire.config import WorkerConfig
from splitfire.kv.client.codec import BlockCodec
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.transfer_queue import Transfer, TransferQueue
from splitfire.kv.client.transports import Placements

STORE_WAIT_S = 2.0

log = structlog.get_logger()


@dataclass(frozen=True)
class TransferResult:
    """The result of one rank's part of a transfer."""

    missing: list[int]  # the indices of the blocks whose part this rank did not move
    tokens_sent: int = 0


# Moves one rank's slice of the blocks, to the store if the flag is set. It calls back once, from any thread.
RankTransfer = Callable[[list[Block], bool, Callable[[TransferResult], None]], None]


class RankTransferAgent:
    """Moves one rank's slice of each block. Fetches have their own queue, so that none waits behind a publish.

    If `paced`, nobody waits for the publishes, and under load they may wait briefly to share their calls to the store.
    """

    def __init__(self, pages: Sequence[GroupPages], store: StoreCluster, paced: bool = False) -> None:
        self._store = store
        self._sends = [group.writes for group in pages]
        self._codec = BlockCodec(pages)
        self._reads = TransferQueue("reads", self._read)
        self._writes = TransferQueue("writes", self._write, paced)

    def transfer(self, blocks: list[Block], writes: bool, done: Callable[[TransferResult], None]) -> None:
        sizes = [self._codec.slice_bytes(block) if self._sends[block.group] or not writes else 0 for block in blocks]
        own = [index for index, size in enumerate(sizes) if size]
        if not own:
            done(TransferResult([]))
            return

        def ended(transfer: Transfer) -> None:
            missing = [] if transfer.is_complete else [own[at] for at in range(len(own)) if at not in transfer.arrived]
            done(TransferResult(missing, transfer.tokens_sent))

        (self._writes if writes else self._reads).submit(Transfer([blocks[index] for index in own], sum(sizes), ended))

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    # A batch becomes one chain, the newest transfer first. The store takes a chain's head for the most recently used,
    # so its eviction order is what a call for each transfer would have left.

    def _read(self, batch: list[Transfer]) -> None:
        chain = [(each, at) for each in reversed(batch) for at in range(len(each.blocks)) if at not in each.arrived]
        blocks = [transfer.blocks[at] for transfer, at in chain]

        def receive(indices: Sequence[int], decode: Callable[[], int]) -> int:
            owners = {chain[index][0] for index in indices}
            with self._reads.using_pages(owners):
                good = decode()
                for index in indices[:good]:
                    transfer, at = chain[index]
                    transfer.arrived.add(at)
            # The sequence can run while its lease is being released.
            self._reads.end(each for each in batch if each in owners and each.is_complete)
            return good

        def consume(index: int, data: memoryview) -> bool:
            return bool(receive([index], partial(self._codec.decode, blocks[index], data)))

        def in_place(indices: Sequence[int], placements: Placements) -> int:
            return receive(indices, partial(self._codec.move, [blocks[index] for index in indices], placements, False))

        self._store.read(list(map(self._codec.slice_of, blocks)), consume, in_place if self._codec.is_native else None)

    def _write(self, batch: list[Transfer]) -> None:
        senders: dict[bytes, tuple[Transfer, Block]] = {}  # a block that several transfers have is sent once
        for transfer in reversed(batch):
            for block in transfer.blocks:
                senders.setdefault(block.key, (transfer, block))
        owners, blocks = zip(*senders.values(), strict=True)

        def produce(index: int) -> memoryview:
            with self._writes.using_pages([owners[index]]):
                return self._codec.encode(blocks[index])

        def in_place(indices: Sequence[int], placements: Placements) -> int:
            with self._writes.using_pages({owners[index] for index in indices}):
                return self._codec.move([blocks[index] for index in indices], placements, True)

        slices = list(map(self._codec.slice_of, blocks))
        result = self._store.write(slices, produce, in_place if self._codec.is_native else None)
        for index in result.written:
            owners[index].tokens_sent += _tokens([blocks[index]])
        placed = {blocks[index].key for index in result.placed}
        for transfer in batch:
            transfer.arrived |= {at for at, block in enumerate(transfer.blocks) if block.key in placed}


class TransferAgent:
    """Moves blocks for the whole worker. `done` gets the indices of the blocks that any rank failed to move.

    It is called once, from any thread, when every rank has finished with the pages. `paced` is as for one rank.
    """

    def __init__(
        self,
        pages: Sequence[GroupPages],
        store: StoreCluster,
        other_ranks: Sequence[RankTransfer] = (),
        paced: bool = False,
    ) -> None:
        self.tokens_received = 0
        self.tokens_sent = 0
        self._own = RankTransferAgent(pages, store, paced)
        self._ranks = [*other_ranks, self._own.transfer]
        self._lock = threading.Lock()

    def fetch(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None:
        self._transfer(blocks, False, done)

    def publish(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None:
        self._transfer(blocks, True, done)

    def close(self) -> None:
        self._own.close()

    def _transfer(self, blocks: list[Block], writes: bool, done: Callable[[list[int]], None]) -> None:
        parts: list[TransferResult] = []

        def collect(result: TransferResult) -> None:
            with self._lock:
                parts.append(result)
                if len(parts) < len(self._ranks):
                    return
                missing = {at for part in parts for at in part.missing}
                self.tokens_sent += max(part.tokens_sent for part in parts)
                if not writes:
                    self.tokens_received += _tokens(block for at, block in enumerate(blocks) if at not in missing)
            done(sorted(missing))

        for transfer in self._ranks:
            transfer(blocks, writes, collect)


def open_store(config: WorkerConfig) -> StoreCluster | None:
    """Connects to the worker's stores, if it has any. One that does not answer yet is used once it does."""
    if not config.kvstore:
        return None
    store = StoreCluster(config.kvstore, config.kv_transport)
    if not store.connect(STORE_WAIT_S):
        log.warning("a KV store does not answer: working without it until it does", listed=",".join(config.kvstore))
    return store


def _tokens(blocks: Iterable[Block]) -> int:
    """Counts the first cache group's tokens, since every other group has blocks for the same ones."""
    return sum(block.tokens for block in blocks if block.group == 0)
