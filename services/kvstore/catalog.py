"""Which blocks the store has, where they are and who holds them. It touches no bytes and no network."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from splitfire.errors import Code, RequestError
from splitfire.rpc.arena import Span
from splitfire.services.kvstore.extents import Allocator, locate, merged, total_bytes

_MAX_KEY_BYTES = 64


@dataclass(frozen=True)
class Part:
    """The ranges of one block that one client writes or reads."""

    key: bytes
    block_bytes: int
    ranges: tuple[Span, ...]

    def __post_init__(self) -> None:
        if not 0 < len(self.key) <= _MAX_KEY_BYTES:
            raise RequestError(f"a key has {len(self.key)} bytes, but must have 1 to {_MAX_KEY_BYTES}")
        if not self.ranges:
            raise RequestError("a block has no ranges")
        for offset, length in self.ranges:
            if not 0 <= offset < offset + length <= self.block_bytes:
                raise RequestError(f"{length} bytes at {offset} are not a range in a block of {self.block_bytes}")


@dataclass(eq=False)
class Block:
    key: bytes
    size_bytes: int
    extents: list[Span]
    written: list[Span] = field(default_factory=list)  # merged
    holds: int = 0

    @property
    def complete(self) -> bool:
        return self.written == [(0, self.size_bytes)]


@dataclass(frozen=True)
class Hold:
    """One block of a lease."""

    block: Block
    spans: list[Span]  # where in the arena the client may write or read
    adds: tuple[Span, ...] = ()  # the ranges that a writer will fill


@dataclass(eq=False)
class Lease:
    id: int
    writes: bool
    expires_at: float = 0.0
    holds: list[Hold] = field(default_factory=list)
    committed: int = 0  # leading holds whose ranges count as written


@dataclass(frozen=True)
class Usage:
    leases: int
    blocks_in_use: int
    blocks_cached: int


class Catalog:
    """Leases expire when the catalog is next used, so an idle store runs no timer."""

    def __init__(self, allocator: Allocator, lease_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.lease_s = lease_s
        self.capacity_bytes = allocator.capacity_bytes
        self._allocator = allocator
        self._clock = clock
        self._blocks: dict[bytes, Block] = {}  # a damaged block leaves this at once, but keeps its room while held
        self._idle: OrderedDict[bytes, Block] = OrderedDict()  # those not held, the next to be evicted first
        self._leases: OrderedDict[int, Lease] = OrderedDict()  # the next to expire first
        self._held_blocks = 0
        self._held_bytes = 0

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading keys are present."""
        self._expire()
        found = 0
        while found < len(keys) and (block := self._blocks.get(keys[found])) and block.complete:
            found += 1
        for key in reversed(keys[:found]):
            if key in self._idle:
                self._idle.move_to_end(key)
        return found

    def reserve(self, lease_id: int, parts: Sequence[Part]) -> tuple[int, list[Hold]]:
        """Holds room for the leading parts that fit. Extending a lease commits what it reserved before."""
        return self._grant(lease_id, parts, writes=True)

    def acquire(self, lease_id: int, parts: Sequence[Part]) -> tuple[int, list[Hold]]:
        """Holds the leading parts that are present."""
        return self._grant(lease_id, parts, writes=False)

    def release(self, lease_id: int, written: int = 0, damaged: int | None = None) -> int:
        """Ends a lease, and returns how many of its leading blocks are present."""
        lease = self.lease(lease_id)
        if written > len(lease.holds) or (damaged is not None and damaged >= len(lease.holds)):
            raise RequestError(f"the lease has only {len(lease.holds)} blocks")
        self._commit(lease, written)
        if damaged is not None and self._listed(block := lease.holds[damaged].block):
            del self._blocks[block.key]
        present = [hold.block.complete and self._listed(hold.block) for hold in lease.holds]
        self._end(lease)
        return [*present, False].index(False)

    def lease(self, lease_id: int, writes: bool | None = None) -> Lease:
        self._expire()
        lease = self._leases.get(lease_id)
        if lease is None:
            raise RequestError("the lease has expired, or never was", Code.NOT_FOUND)
        if writes not in (None, lease.writes):
            raise RequestError(f"the lease is for {'writing' if lease.writes else 'reading'}")
        return lease

    def usage(self) -> Usage:
        self._expire()
        return Usage(len(self._leases), self._held_blocks, sum(block.complete for block in self._idle.values()))

    def _grant(self, lease_id: int, parts: Sequence[Part], writes: bool) -> tuple[int, list[Hold]]:
        self._expire()
        # Ids are random, so that one from before a restart means nothing.
        lease = self.lease(lease_id, writes) if lease_id else Lease(secrets.randbits(63) + 1, writes)
        before = len(lease.holds)
        self._commit(lease, before)
        for part in parts:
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
        block = self._blocks.get(part.key) or self._allocate(part)
        if block is None or block.size_bytes != part.block_bytes:
            return None
        if merged([*block.written, *part.ranges]) == block.written:
            return Hold(block, [])
        # Writers that race get the same room. Equal keys mean equal bytes, so neither waits for the other.
        return Hold(block, locate(block.extents, part.ranges), part.ranges)

    def _allocate(self, part: Part) -> Block | None:
        needed_bytes = self._allocator.rounded(part.block_bytes)
        if needed_bytes > self._allocator.capacity_bytes - self._held_bytes:
            return None
        while self._allocator.free_bytes < needed_bytes:
            self._free(self._idle.popitem(last=False)[1])
        block = self._blocks[part.key] = Block(part.key, part.block_bytes, self._allocator.take(part.block_bytes))
        return block

    def _commit(self, lease: Lease, count: int) -> None:
        for hold in lease.holds[lease.committed : count]:
            if hold.adds:
                hold.block.written = merged([*hold.block.written, *hold.adds])
        lease.committed = count

    def _hold(self, block: Block) -> None:
        if not block.holds:
            self._idle.pop(block.key, None)
            self._held_blocks += 1
            self._held_bytes += total_bytes(block.extents)
        block.holds += 1

    def _end(self, lease: Lease) -> None:
        del self._leases[lease.id]
        for hold in reversed(lease.holds):  # a tail is of no use without its head, so it goes first
            block = hold.block
            block.holds -= 1
            if block.holds:
                continue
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
        self._allocator.give_back(block.extents)
