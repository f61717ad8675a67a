"""The disk tier: which blocks it has, which go next, and the writing behind the memory tier."""

import asyncio
import math
import shutil
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import structlog

from splitfire.config import GIB
from splitfire.rpc.arena import Arena
from splitfire.services.kvstore.disk_files import BlockFiles, footprint_bytes
from splitfire.services.kvstore.records import Block, LowerTier
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()

_MAX_DEFAULT_BYTES = 64 * GIB
_BATCH_BLOCKS = 16
_EVICTIONS_AT_ONCE = 4096
_DISCOVER_S = 0.3  # less than a gateway allows a lookup


@dataclass
class Counters:
    disk_blocks_written: int = 0
    disk_blocks_read: int = 0
    disk_blocks_damaged: int = 0
    disk_blocks_skipped: int = 0


class DiskTier(LowerTier):
    """The event loop decides, and one thread makes the files follow.

    A block that waits for its turn is neither copied nor held. If the disk is so slow that the block leaves memory
    first, it is skipped: writers never wait, and the queue is never longer than the memory tier.
    """

    def __init__(self, files: BlockFiles, arena: Arena, limit_bytes: int | None, sharers: int = 1) -> None:
        self.files = files
        self.state = "opening"
        self.counters = Counters()
        self.used_bytes = 0
        self.limit_bytes = limit_bytes or 0
        self._arena = arena
        self._sharers = sharers
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # with the unwritten; the next to be evicted first
        self._unwritten: dict[bytes, Block] = {}
        self._removals: set[bytes] = set()
        self._stamps: dict[bytes, int] = {}  # times of use that the files do not show yet
        self._last_stamp_ns = 0
        self._stopped = False
        self._due, self._settled = asyncio.Event(), asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "disk-writes")

    async def run(self) -> None:
        """Until it is cancelled, or the disk fails."""
        loop = asyncio.get_running_loop()
        try:
            await self._open()
            while True:
                self._due.clear()
                while self._unwritten or self._removals or self._stamps:
                    batch = list(islice(self._unwritten.values(), _BATCH_BLOCKS))
                    stamps = {key: self._stamps.pop(key) for key in self._stamps.keys() - self._unwritten.keys()}
                    removals, self._removals = self._removals, set()
                    written = await loop.run_in_executor(self._thread, self._apply, removals, batch, stamps)
                    self._note_written(written)
                self._settled.set()
                await self._due.wait()
        except OSError as error:
            self._turn_off(error)
        finally:
            self._stopped = True  # the process cannot exit before its thread does

    async def discover(self, keys: Sequence[bytes]) -> None:
        """While the folder is still being listed, looks for these blocks' files by name."""
        if self.state != "opening" or not (unknown := [key for key in keys if key not in self._sizes]):
            return
        with suppress(TimeoutError):
            found = await asyncio.wait_for(asyncio.to_thread(self.files.find, unknown), _DISCOVER_S)
            for key, size_bytes in found if self.state == "opening" else ():
                if key not in self._sizes and key not in self._removals:
                    self._sizes[key] = size_bytes
                    self.used_bytes += footprint_bytes(size_bytes)

    def status(self) -> ServiceStatus:
        return ServiceStatus(
            disk_state=self.state,
            disk_bytes=self.used_bytes,
            disk_limit_bytes=self.limit_bytes,
            disk_blocks=len(self._sizes) - len(self._unwritten),
            **vars(self.counters),
        )

    async def settle(self, timeout_s: float) -> None:
        """Waits until the files are up to date, or never will be."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), timeout_s)

    def size_of(self, key: bytes) -> int | None:
        return None if key in self._unwritten else self._sizes.get(key)

    def added(self, block: Block) -> None:
        fits = self.state == "opening" or (self.state == "on" and footprint_bytes(block.size_bytes) <= self.limit_bytes)
        if fits and self._sizes.get(block.key) != block.size_bytes:
            self.forget(block.key)
            self._unwritten[block.key] = block
            self._sizes[block.key] = block.size_bytes
            self.used_bytes += footprint_bytes(block.size_bytes)
            self.used([block.key])
            if self.state == "on":
                self._evict()

    def evicted(self, block: Block) -> None:
        if self._unwritten.get(block.key) is block:
            self.counters.disk_blocks_skipped += 1
            self.forget(block.key)

    def used(self, chain: Sequence[bytes]) -> None:
        if self.state.startswith("off"):
            return
        self._last_stamp_ns = max(self._last_stamp_ns, time.time_ns())
        for key in reversed(chain):
            if key in self._sizes:
                self._sizes.move_to_end(key)
                self._last_stamp_ns += 1000
                self._stamps[key] = self._last_stamp_ns
                self._wake()

    def forget(self, key: bytes) -> None:
        if key in self._sizes:
            self.used_bytes -= footprint_bytes(self._sizes.pop(key))
            self._stamps.pop(key, None)
            if not self._unwritten.pop(key, None):
                self._removals.add(key)
                self._wake()

    async def _open(self) -> None:
        def survey() -> tuple[OrderedDict[bytes, int], list[bytes], int, int]:
            sizes = OrderedDict(self.files.scan(lambda: self._stopped))
            oversized = [key for key, size_bytes in sizes.items() if size_bytes > (self.limit_bytes or math.inf)]
            return sizes, oversized, sum(map(footprint_bytes, sizes.values())), shutil.disk_usage(self.files.home).free

        loop = asyncio.get_running_loop()
        sizes, oversized, used_bytes, free_bytes = await loop.run_in_executor(self._thread, survey)
        self.limit_bytes = self.limit_bytes or min(_MAX_DEFAULT_BYTES, (free_bytes // self._sharers + used_bytes) // 2)
        # What has been used, added or found damaged meanwhile is newer than the listing.
        for key in (*self._removals, *self._sizes):
            if key in sizes:
                used_bytes -= footprint_bytes(sizes.pop(key))
        sizes.update(self._sizes)
        self._sizes = sizes
        for key in oversized:  # or it would push out all that is older, and then go itself
            if key in sizes:
                sizes.move_to_end(key, last=False)
        self.used_bytes += used_bytes
        while self.used_bytes > self.limit_bytes:  # a lowered limit may cost millions of blocks
            self._evict(_EVICTIONS_AT_ONCE)
            await asyncio.sleep(0)
        self.state = "on"

    def _apply(self, removals: set[bytes], batch: list[Block], stamps: dict[bytes, int]) -> list[Block]:
        """On the thread. Removals go first, so that the folder stays within its limit."""

        def write(block: Block) -> bool:
            def wanted() -> bool:  # a block leaves the queue before its room is given to another
                return self._unwritten.get(block.key) is block

            return wanted() and self.files.write(block.key, block.size_bytes, self._arena, block.extents, wanted)

        for key in removals:
            if self._stopped:
                return []
            self.files.remove(key)
        for key, used_ns in stamps.items():
            self.files.stamp(key, used_ns)
        return list(filter(write, batch))

    def _note_written(self, blocks: list[Block]) -> None:
        for block in blocks:
            if self._unwritten.get(block.key) is block:
                del self._unwritten[block.key]
                self.counters.disk_blocks_written += 1
            else:
                self._removals.add(block.key)

    def _turn_off(self, error: OSError) -> None:
        cause = error.strerror or str(error)
        log.warning("the disk tier is off for new blocks", folder=str(self.files.home.parent), cause=cause)
        self.state = f"off: {cause}"
        for key in list(self._unwritten):
            self.forget(key)
        self._settled.set()

    def _evict(self, most: float = math.inf) -> None:
        while most and self.used_bytes > self.limit_bytes:
            self.forget(next(iter(self._sizes)))
            most -= 1

    def _wake(self) -> None:
        if not self.state.startswith("off"):
            self._settled.clear()
            self._due.set()
