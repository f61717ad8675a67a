"""Brings blocks from the disk tier into memory, ahead of their readers where it can."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import structlog

from splitfire.kv.client.arena import Arena
from splitfire.services.kvstore.catalog import Catalog
from splitfire.services.kvstore.disk import DiskTier

log = structlog.get_logger()

WAIT_S = 1.0  # for one block; less than a client allows a call
# A larger block, such as a snapshot of recurrent state, gets longer in proportion, within its caller's deadline.
_WAIT_BYTES = 32 << 20
_DEADLINE_SHARE = 0.8
_THREADS = 4
_AHEAD_SHARE = 0.5  # of the memory tier; reading further ahead would evict what was just read


class Loader:
    def __init__(self, catalog: Catalog, disk: DiskTier, arena: Arena) -> None:
        self._catalog = catalog
        self._disk = disk
        self._arena = arena
        self._queue: OrderedDict[bytes, int] = OrderedDict()  # with their sizes
        self._queued_bytes = 0
        self._ahead_bytes = catalog.capacity_bytes * _AHEAD_SHARE
        self._loading: set[bytes] = set()
        self._erased: set[bytes] = set()  # those of `_loading` whose reads no longer count
        self._progress = asyncio.Event()
        self._stalled = False  # a wait ran out, and no read has ended since
        self._threads = ThreadPoolExecutor(_THREADS, "disk-reads")

    async def discover(self, keys: Sequence[bytes]) -> None:
        """Returns once the catalog can tell which of these are on disk."""
        await self._disk.discover(keys)

    def read_ahead(self, keys: Sequence[bytes]) -> None:
        """Starts loading these blocks from disk, for a reader that is still to come."""
        for key in self._within_reach(keys):
            if self._queued_bytes >= self._ahead_bytes:
                break
            self._enqueue(key)
        self._start_reads()

    async def wait_for_first(self, keys: Sequence[bytes], time_left_s: float | None = None) -> None:
        """Puts these first in the queue, and returns once a reader can begin, or it is clear that it cannot."""
        await self.discover(keys)
        largest_bytes = max((self._disk.size_of(key) or 0 for key in keys), default=0)
        wait_s = max(WAIT_S, min(WAIT_S * largest_bytes / _WAIT_BYTES, _DEADLINE_SHARE * (time_left_s or math.inf)))
        try:
            async with asyncio.timeout(0 if self._stalled else wait_s):
                while True:
                    for key in reversed(self._within_reach(keys)):
                        if self._enqueue(key):
                            self._queue.move_to_end(key, last=False)
                    self._start_reads()
                    first = next((key for key in keys if self._catalog.has(key)), None)
                    if first not in self._queue and first not in self._loading:
                        return
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:
            if not self._stalled:
                log.warning("the disk is too slow, so its blocks are misses for now")
            self._stalled = True

    def erase(self) -> asyncio.Future[list[OSError]]:
        """Erases the disk tier, with the blocks that are on their way up from it."""
        self._queue.clear()
        self._queued_bytes = 0
        self._erased |= self._loading
        self._progress.set()
        return self._disk.erase()

    def _within_reach(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        size_bytes = 0
        for index, key in enumerate(keys):
            if size_bytes >= self._ahead_bytes:
                return keys[:index]
            size_bytes += self._disk.size_of(key) or 0
        return keys

    def _enqueue(self, key: bytes) -> bool:
        """Queues a block that is only on disk, and returns whether it is in the queue now."""
        if key not in self._queue and key not in self._loading and not self._catalog.in_memory(key):
            if (size_bytes := self._disk.size_of(key)) is None:
                return False
            self._queue[key] = size_bytes
            self._queued_bytes += size_bytes
        return key in self._queue

    def _start_reads(self) -> None:
        while self._queue and len(self._loading) < _THREADS:
            key, size_bytes = self._queue.popitem(last=False)
            self._queued_bytes -= size_bytes
            if size_bytes > 0:
                self._read(key, size_bytes)
            else:
                self._reject(key)

    def _read(self, key: bytes, size_bytes: int) -> None:
        if self._catalog.in_memory(key) or not (block := self._catalog.borrow_room(key, size_bytes)):
            return

        def ended(outcome: asyncio.Future[bool]) -> None:
            self._loading.remove(key)
            counts = key not in self._erased
            self._erased.discard(key)
            self._catalog.return_room(block, filled=counts and outcome.result())
            if outcome.result():
                self._disk.counters.disk_blocks_read += 1
            elif counts:
                self._reject(key)
            self._stalled = False
            self._progress.set()
            self._start_reads()

        self._loading.add(key)
        arguments = (key, size_bytes, self._arena, block.extents)
        reading = asyncio.get_running_loop().run_in_executor(self._threads, self._disk.files.read, *arguments)
        reading.add_done_callback(ended)

    def _reject(self, key: bytes) -> None:
        if self._disk.size_of(key) is None:  # it was evicted meanwhile
            return
        if not self._disk.counters.disk_blocks_damaged:
            log.warning("a block on disk is damaged or gone, and counts as a miss; /status counts any others")
        self._disk.counters.disk_blocks_damaged += 1
        self._disk.forget(key)
