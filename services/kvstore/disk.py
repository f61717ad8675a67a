"""The disk tier: which blocks it has, which go next, and the writing behind the memory tier."""

import asyncio
import itertools
import math
import shutil
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from splitfire.config import GIB
from splitfire.kv.client.arena import Arena
from splitfire.services.kvstore.disk_files import STAMP_STEP_NS, Entry, footprint_bytes
from splitfire.services.kvstore.folders import StoreFolder
from splitfire.services.kvstore.records import Block, LowerTier
from splitfire.v1.status_pb2 import ServiceStatus

log = structlog.get_logger()

_MAX_DEFAULT_BYTES = 64 * GIB
_BATCH_BLOCKS = 16
_EVICTIONS_AT_ONCE = 4096
_SWEEP_S = 600.0  # between checks of the folders of stores that are not running
_TICK_S = 60.0  # the longest sleep, since expiry goes by the wall clock, which may jump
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
    A tier that is off takes no new block, but still reads, expires and erases those that it has.
    """

    def __init__(self, folder: StoreFolder, arena: Arena, limit_bytes: int | None, expiry_s: float) -> None:
        self.files = folder.files
        self.counters = Counters()
        self.used_bytes = 0
        self.limit_bytes = limit_bytes or 0
        self.on_expired: Callable[[bytes], None] = lambda key: None
        self._folder = folder
        self._arena = arena
        self._expiry_s = expiry_s
        self._opening = True
        self._off_cause = ""
        self._erased = False  # so no file from before this run counts, even one that could not be removed
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # with the unwritten; the least recently used first
        self._unwritten: dict[bytes, Block] = {}
        self._removals: set[bytes] = set()
        self._stamps: dict[bytes, int] = {}  # times of use that the files do not show yet
        self._last_stamp_ns = 0
        self._stopped = False
        self._due, self._settled = asyncio.Event(), asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "disk-writes")

    @property
    def state(self) -> str:
        return f"off: {self._off_cause}" if self._off_cause else "opening" if self._opening else "on"

    async def run(self) -> None:
        """Keeps the files up to date until it is cancelled."""
        try:
            if self._folder.failure:
                self._turn_off(self._folder.failure)
            await self._open()
            await self._flush()  # first, since what has expired may be what fills the disk
            if not self._off_cause:
                await self._on_thread(self.files.check_writable)
            swept_at = time.monotonic()
            while True:
                self._due.clear()
                if time.monotonic() - swept_at >= min(self._expiry_s, _SWEEP_S):
                    await self._on_thread(self._folder.expire_unused, self._cutoff_ns(), lambda: self._stopped)
                    swept_at = time.monotonic()
                await self._flush()
                self._settled.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._until_next_expiry_s()):
                        await self._due.wait()
        finally:
            self._stopped = True  # the process cannot exit before its thread does

    def erase(self) -> asyncio.Future[list[OSError]]:
        """Forgets every block at once, and removes the files on the thread. The future gives what went wrong.

        The removal runs after the write that is under way, and before any write of a later block.
        """
        self._erased, self.used_bytes = True, 0
        for each in (self._entries, self._unwritten, self._removals, self._stamps):
            each.clear()
        return asyncio.get_running_loop().run_in_executor(self._thread, self._folder.erase, lambda: self._stopped)

    async def discover(self, keys: Sequence[bytes]) -> None:
        """Looks for these blocks' files by name, while the folder is still being listed."""
        if not self._opening or not (unknown := [key for key in keys if key not in self._entries]):
            return
        with suppress(TimeoutError):
            found = await asyncio.wait_for(asyncio.to_thread(self.files.find, unknown, self._cutoff_ns()), _DISCOVER_S)
            for key, size_bytes in found if self._opening and not self._erased else ():
                if key not in self._entries and key not in self._removals:
                    self._entries[key] = Entry(time.time_ns(), size_bytes)
                    self.used_bytes += footprint_bytes(size_bytes)

    def status(self) -> ServiceStatus:
        return ServiceStatus(
            disk_state=self.state,
            disk_bytes=self.used_bytes,
            disk_limit_bytes=self.limit_bytes,
            disk_blocks=len(self._entries) - len(self._unwritten),
            **vars(self.counters),
        )

    async def settle(self, timeout_s: float) -> None:
        """Waits until the files are up to date, or never will be."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), timeout_s)

    def size_of(self, key: bytes) -> int | None:
        entry = self._entries.get(key)
        return entry.size_bytes if entry and key not in self._unwritten else None

    def added(self, block: Block) -> None:
        fits = self._opening or footprint_bytes(block.size_bytes) <= self.limit_bytes
        known = self._entries.get(block.key)
        if fits and not self._off_cause and (known is None or known.size_bytes != block.size_bytes):
            self.forget(block.key)
            self._unwritten[block.key] = block
            self._entries[block.key] = Entry(0, block.size_bytes)
            self.used_bytes += footprint_bytes(block.size_bytes)
            self.used([block.key])
            if not self._opening:
                self._evict()

    def evicted(self, block: Block) -> None:
        if self._unwritten.get(block.key) is block:
            self.counters.disk_blocks_skipped += 1
            self.forget(block.key)

    def used(self, chain: Sequence[bytes]) -> None:
        self._last_stamp_ns = max(self._last_stamp_ns, time.time_ns())
        for key in reversed(chain):
            if entry := self._entries.get(key):
                self._last_stamp_ns += STAMP_STEP_NS
                self._entries[key] = Entry(self._last_stamp_ns, entry.size_bytes)
                self._entries.move_to_end(key)
                self._stamps[key] = self._last_stamp_ns
                self._wake()

    def forget(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self.used_bytes -= footprint_bytes(entry.size_bytes)
            self._stamps.pop(key, None)
            if not self._unwritten.pop(key, None):
                self._removals.add(key)
                self._wake()

    async def _open(self) -> None:
        entries: OrderedDict[bytes, Entry] = OrderedDict()
        oversized: list[bytes] = []
        used_bytes = free_bytes = 0

        def stopped() -> bool:
            return self._stopped or self._erased

        def scan() -> None:
            nonlocal used_bytes, free_bytes
            self._folder.adopt_orphans(stopped)
            for key, entry in self.files.scan(stopped):
                entries[key] = entry
                used_bytes += footprint_bytes(entry.size_bytes)
                if entry.size_bytes > (self.limit_bytes or math.inf):
                    oversized.append(key)
            free_bytes = shutil.disk_usage(self.files.home).free

        if await self._on_thread(scan):
            share_bytes = (free_bytes // self._folder.stores + used_bytes) // 2
            self.limit_bytes = self.limit_bytes or min(_MAX_DEFAULT_BYTES, share_bytes)
        if not self._erased:
            # What has been used, added or found damaged meanwhile is newer than the listing.
            for key in (*self._removals, *self._entries):
                if key in entries:
                    used_bytes -= footprint_bytes(entries.pop(key).size_bytes)
            entries.update(self._entries)
            self._entries = entries
            self.used_bytes += used_bytes
            for key in oversized:  # or it would push out all that is older, and then go itself
                self.forget(key)
        while self._expire() or self._is_over_limit():
            self._evict(_EVICTIONS_AT_ONCE)  # a lowered limit may cost millions of blocks
            await asyncio.sleep(0)
        self._opening = False

    async def _flush(self) -> None:
        """Returns once the files show all that has happened to the blocks."""
        while self._expire() or self._unwritten or self._removals or self._stamps:
            batch = list(itertools.islice(self._unwritten.values(), _BATCH_BLOCKS))
            stamps = {key: self._stamps.pop(key) for key in self._stamps.keys() - self._unwritten.keys()}
            removals, self._removals = self._removals, set()
            written, failure = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._apply, removals, batch, stamps
            )
            self._note_written(written)
            if failure:
                self._turn_off(failure)

    async def _on_thread(self, work: Callable[..., None], *arguments: object) -> bool:
        """Runs `work` on the thread. If it fails, turns the tier off and returns False."""
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except OSError as error:
            self._turn_off(error)
            return False
        return True

    def _apply(
        self, removals: set[bytes], batch: list[Block], stamps: dict[bytes, int]
    ) -> tuple[list[Block], OSError | None]:
        """Changes the files, on the thread. Returns the blocks that were written, and a failure if there was one.

        Removals go first, so that the folder stays within its limit. One file that cannot be changed spares no other.
        """

        def wanted(block: Block) -> bool:  # a block leaves the queue before its room is given to another
            return self._unwritten.get(block.key) is block

        written: list[Block] = []
        failure = None
        removing = (partial(self.files.remove, key) for key in removals if not self._stopped)
        for change in itertools.chain(removing, (partial(self.files.stamp, *stamp) for stamp in stamps.items())):
            try:
                change()
            except OSError as error:
                failure = error
        try:
            for block in () if failure else filter(wanted, batch):
                if self.files.write(block.key, block.size_bytes, self._arena, block.extents, partial(wanted, block)):
                    written.append(block)
        except OSError as error:
            failure = error
        return written, failure

    def _note_written(self, blocks: list[Block]) -> None:
        for block in blocks:
            if self._unwritten.get(block.key) is block:
                del self._unwritten[block.key]
                self.counters.disk_blocks_written += 1
            else:
                self._removals.add(block.key)

    def _turn_off(self, error: OSError) -> None:
        if not self._off_cause:
            self._off_cause = error.strerror or str(error)
            log.warning("the disk tier is off for new blocks", folder=str(self._folder.root), cause=self._off_cause)
        for key in list(self._unwritten):
            self.forget(key)

    def _is_over_limit(self) -> bool:
        return self.used_bytes > self.limit_bytes and not self._off_cause

    def _evict(self, most: float = math.inf) -> None:
        while most and self._is_over_limit():
            self.forget(next(iter(self._entries)))
            most -= 1

    def _expire(self) -> bool:
        """Forgets some of the blocks that have not been used for too long. Returns whether there were any."""
        cutoff_ns = self._cutoff_ns()
        oldest = itertools.islice(self._entries.items(), _EVICTIONS_AT_ONCE)
        expired = [key for key, _ in itertools.takewhile(lambda item: item[1].used_ns <= cutoff_ns, oldest)]
        for key in expired:
            self.forget(key)
            self.on_expired(key)
        return bool(expired)

    def _cutoff_ns(self) -> int:
        return int(max(time.time() - self._expiry_s, 0) * 1e9)

    def _until_next_expiry_s(self) -> float:
        oldest = next(iter(self._entries.values()), None)
        return min((oldest.used_ns - self._cutoff_ns()) / 1e9 if oldest else self._expiry_s, _TICK_S)

    def _wake(self) -> None:
        self._settled.clear()
        self._due.set()
