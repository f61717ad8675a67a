"""The store's catalog: which blocks it has, where they are and who holds them. It touches no bytes and no network."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from splitfire.errors import Code, RequestError
from splitfire.services.kvstore.extents import Allocator, locate, merged, total_bytes
from splitfire.services.kvstore.records import Block, Hold, Lease, LowerTier, Part, Usage


class Catalog:
    """Leases expire when the catalog is next used, so an idle store runs no timer."""

    def __init__(
        self,
        allocator: Allocator,
        lease_s: float,
        clock: Callable[[], float] = time.monotonic,
        lower: LowerTier | None = None,
    ) -> None:
        self.lease_s = lease_s
        self.capacity_bytes = allocator.capacity_bytes
        self._allocator = allocator
        self._clock = clock
        self._lower = lower or LowerTier()
        self._blocks: dict[bytes, Block] = {}  # a damaged block leaves this at once, but keeps its room while held
        self._idle: OrderedDict[bytes, Block] = OrderedDict()  # those not held, the next to be evicted first
        self._leases: OrderedDict[int, Lease] = OrderedDict()  # the next to expire first
        self._held_blocks = 0
        self._held_bytes = 0

    def has(self, key: bytes) -> bool:
        return self.in_memory(key) or self._lower.size_of(key) is not None

    def in_memory(self, key: bytes) -> bool:
        return key in self._blocks and self._blocks[key].complete

    def lookup(self, keys: Sequence[bytes]) -> int:
        """Marks those that are present as used, and counts the leading ones."""
        self._expire()
        for key in reversed(keys):
            if key in self._idle and self._idle[key].complete:
                self._idle.move_to_end(key)
        self._lower.used(keys)
        return next((index for index, key in enumerate(keys) if not self.has(key)), len(keys))

    def lacks(self, part: Part) -> bool:
        """Returns whether no tier has the part's block. A block of another size does not count."""
        if self.in_memory(part.key):
            return self._blocks[part.key].size_bytes != part.block_bytes
        return self._lower.size_of(part.key) is None

    def reserve(self, lease_id: int, parts: Sequence[Part]) -> tuple[int, list[Hold]]:
        """Holds room for the leading parts that fit. Extending a lease commits what it reserved before."""
        return self._grant(lease_id, parts, writes=True)

    def acquire(self, lease_id: int, parts: Sequence[Part]) -> tuple[int, list[Hold]]:
        """Holds the leading parts that are in memory."""
        return self._grant(lease_id, parts, writes=False)

    def release(self, lease_id: int, written: int = 0, damaged: int | None = None) -> int:
        """Ends a lease, and returns how many of its leading blocks are present."""
        lease = self.lease(lease_id)
        if written > len(lease.holds) or (damaged is not None and damaged >= len(lease.holds)):
            raise RequestError(f"the lease has only {len(lease.holds)} blocks")
        self._commit(lease, written)
        if damaged is not None and self._listed(block := lease.holds[damaged].block):
            del self._blocks[block.key]
            self._lower.forget(block.key)
        blocks = [hold.block for hold in lease.holds]
        present = [block.complete and self._listed(block) if block.extents else self.has(block.key) for block in blocks]
        self._lower.used([block.key for block in blocks])
        self._end(lease)
        return [*present, False].index(False)

    def borrow_room(self, key: bytes, size_bytes: int) -> Block | None:
        """Allocates memory for a block that is loaded from the lower tier. No client sees it until `return_room`."""
        self._expire()
        if block := self._allocate(key, size_bytes):
            self._hold(block)
        return block

    def return_room(self, block: Block, filled: bool) -> None:
        if filled and not self.in_memory(block.key):
            if block.key in self._idle:  # what some ranks wrote of it
                self._free(self._idle.pop(block.key))
            block.written = [(0, block.size_bytes)]
            self._blocks[block.key] = block
        self._let_go(block)

    def drop(self, key: bytes) -> None:
        """Evicts a block from memory, unless a lease holds it."""
        if key in self._idle:
            self._free(self._idle.pop(key))

    def demote(self, key: bytes) -> None:
        """Makes a block the next to be evicted from memory, and removes it from disk, unless a lease holds it."""
        self._expire()
        if key in self._idle:
            self._idle.move_to_end(key, last=False)
        elif key in self._blocks:
            return
        self._lower.forget(key)

    @contextmanager
    def erasing(self) -> Iterator[list[Block]]:
        """Forgets every block in memory. Gives those that readers hold, and holds them until the context ends.

        Open leases keep their room, since a client may still be writing to it, but can add and read nothing.
        """
        self._expire()
        for key in list(self._idle):
            self.drop(key)
        self._blocks.clear()
        for lease in self._leases.values():
            lease.erased = True
        being_read = list({hold.block for lease in self._leases.values() if not lease.writes for hold in lease.holds})
        for block in being_read:
            self._hold(block)
        try:
            yield being_read
        finally:
            for block in being_read:
                self._let_go(block)

    def lease(self, lease_id: int, writes: bool | None = None) -> Lease:
        self._expire()
        lease = self._leases.get(lease_id)
        if lease is None:
            raise RequestError("the lease has expired, or never was", Code.NOT_FOUND)
        if writes not in (None, lease.writes):
            raise RequestError(f"the lease is for {'writing' if lease.writes else 'reading'}")
        return lease

    def readable(self, lease_id: int) -> list[Hold]:
        """Returns the holds of a reader's lease, if it may still read them."""
        lease = self.lease(lease_id, writes=False)
        if lease.erased:
            raise RequestError("the lease's blocks have been erased", Code.NOT_FOUND)
        return lease.holds

    def usage(self) -> Usage:
        self._expire()
        return Usage(len(self._leases), self._held_blocks, sum(block.complete for block in self._idle.values()))

    def _grant(self, lease_id: int, parts: Sequence[Part], writes: bool) -> tuple[int, list[Hold]]:
        self._expire()
        # Ids are random, so that one from before a restart means nothing.
        lease = self.lease(lease_id, writes) if lease_id else Lease(secrets.randbits(63) + 1, writes)
        before = len(lease.holds)
        self._commit(lease, before)
        for part in () if lease.erased else parts:
            hold = self._for_writing(part) if writes else self._for_reading(part)
            if hold is None:
                break
            self._hold(hold.block)
            lease.holds.append(hold)
        if not lease.holds:
            return 0, []
        lease.expires_at = self._clock() + self.lease_s
        self._leases[lease.id] = lease
        self._leases.move_to_end(lease.id)
        return lease.id, lease.holds[before:]

    def _for_reading(self, part: Part) -> Hold | None:
        block = self._blocks.get(part.key)
        if block is None or not block.complete or block.size_bytes != part.block_bytes:
            return None
        return Hold(block, locate(block.extents, part.ranges))

    def _for_writing(self, part: Part) -> Hold | None:
        block = self._blocks.get(part.key)
        if block is None and self._lower.size_of(part.key) == part.block_bytes:
            return Hold(Block(part.key, part.block_bytes, extents=[]), [])
        block = block or self._allocate(part.key, part.block_bytes)
        if block is None or block.size_bytes != part.block_bytes:
            return None
        self._blocks[part.key] = block
        if merged([*block.written, *part.ranges]) == block.written:
            if block.complete:
                self._lower.added(block)  # it may have dropped it since
            return Hold(block, [])
        # Writers that race get the same room. Equal keys mean equal bytes, so neither waits for the other.
        return Hold(block, locate(block.extents, part.ranges), part.ranges)

    def _allocate(self, key: bytes, size_bytes: int) -> Block | None:
        needed_bytes = self._allocator.rounded(size_bytes)
        if needed_bytes > self._allocator.capacity_bytes - self._held_bytes:
            return None
        while self._allocator.free_bytes < needed_bytes:
            self._free(self._idle.popitem(last=False)[1])
        return Block(key, size_bytes, self._allocator.take(size_bytes))

    def _commit(self, lease: Lease, count: int) -> None:
        for hold in lease.holds[lease.committed : count]:
            if hold.adds:
                hold.block.written = merged([*hold.block.written, *hold.adds])
                if hold.block.complete and self._listed(hold.block):
                    self._lower.added(hold.block)
        lease.committed = count

    def _hold(self, block: Block) -> None:
        if not block.holds:
            if self._listed(block):
                self._idle.pop(block.key, None)
            self._held_blocks += 1
            self._held_bytes += total_bytes(block.extents)
        block.holds += 1

    def _end(self, lease: Lease) -> None:
        del self._leases[lease.id]
        for hold in reversed(lease.holds):  # a tail is shared by fewer prompts than its head, so it goes first
            self._let_go(hold.block)

    def _let_go(self, block: Block) -> None:
        block.holds -= 1
        if block.holds:
            return
        self._held_blocks -= 1
        self._held_bytes -= total_bytes(block.extents)
        if block.written and self._listed(block):
            self._idle[block.key] = block
        else:
            self._free(block)

    def _expire(self) -> None:
        now = self._clock()
        while self._leases and (oldest := next(iter(self._leases.values()))).expires_at <= now:
            self._end(oldest)

    def _listed(self, block: Block) -> bool:
        return self._blocks.get(block.key) is block

    def _free(self, block: Block) -> None:
        if self._listed(block):
            del self._blocks[block.key]
        self._lower.evicted(block)
        self._allocator.give_back(block.extents)
