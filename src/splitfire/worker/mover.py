"""The KV hand-over: blocks between this worker's pages and the store, beside the step loop."""

from collections.abc import Callable

from splitfire.engine.interfaces import ModelRunner
from splitfire.rpc.store_client import BlockSlice, StoreClient
from splitfire.scheduling.sequence import Block
from splitfire.worker.blocks import BlockCodec
from splitfire.worker.lane import Lane, Transfer


class StoreMover:
    """Reads and writes have a lane each, so that a job's first step never waits behind blocks that are going out."""

    def __init__(self, runner: ModelRunner, store: StoreClient) -> None:
        self.tokens_received = 0
        self.tokens_sent = 0
        self._store = store
        self._codec = BlockCodec(runner)
        self._reads = Lane("reads", self._read)
        self._writes = Lane("writes", self._write)

    def fetch(self, blocks: list[Block], done: Callable[[int], None]) -> None:
        self._reads.submit(self._transfer(blocks, done))

    def publish(self, blocks: list[Block], done: Callable[[int], None]) -> None:
        self._writes.submit(self._transfer(blocks, done))

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    def _transfer(self, blocks: list[Block], done: Callable[[int], None]) -> Transfer:
        return Transfer(blocks, sum(self._codec.block_bytes(block.tokens) for block in blocks), done)

    def _slices(self, blocks: list[Block]) -> list[BlockSlice]:
        sizes = [self._codec.block_bytes(block.tokens) for block in blocks]
        return [BlockSlice(block.key, size, ((0, size),)) for block, size in zip(blocks, sizes, strict=True)]

    def _read(self, transfer: Transfer) -> None:
        def consume(index: int, data: memoryview) -> bool:
            with transfer.using_pages():
                if not self._codec.decode(transfer.blocks[index], data):
                    return False
                transfer.arrived = index + 1
                self.tokens_received += transfer.blocks[index].tokens
                return True

        self._store.read(self._slices(transfer.blocks), consume)

    def _write(self, transfer: Transfer) -> None:
        def produce(index: int) -> memoryview:
            with transfer.using_pages():
                return self._codec.encode(transfer.blocks[index])

        result = self._store.write(self._slices(transfer.blocks), produce)
        transfer.arrived = result.stored
        self.tokens_sent += sum(transfer.blocks[index].tokens for index in result.written)
