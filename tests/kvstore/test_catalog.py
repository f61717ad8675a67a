"""The store's bookkeeping, against a model that works byte by byte."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from splitfire.errors import Code, RequestError
from splitfire.services.kvstore.catalog import Catalog
from splitfire.services.kvstore.extents import Allocator, locate, merged
from splitfire.services.kvstore.records import Part
from support.cluster import FULL

GRANULE, CAPACITY, LEASE_S = 4, 40, 10
SIZES = {bytes([key]): size for key, size in enumerate([1, 4, 5, 8, 11, 13, 16, 23, 41])}


def offsets(spans):
    return [byte for offset, length in spans for byte in range(offset, offset + length)]


@st.composite
def ranges_within(draw, size):
    offset = draw(st.integers(0, size - 1))
    return offset, draw(st.integers(1, size - offset))


@st.composite
def parts(draw):
    key = draw(st.sampled_from(list(SIZES)))
    size = SIZES[key]
    ranges = draw(st.just([(0, size)]) | st.lists(ranges_within(size), min_size=1, max_size=2))
    return Part(key, size, tuple(ranges))


chains = st.lists(parts(), min_size=1, max_size=4)


@dataclass(eq=False)
class ModelBlock:
    key: bytes
    written: set = field(default_factory=set)

    @property
    def complete(self):
        return len(self.written) == SIZES[self.key]


@dataclass
class ModelLease:
    writes: bool
    expires_at: int = 0
    holds: list = field(default_factory=list)  # (block, the offsets that it adds)


def room(blocks):
    return sum(-(-SIZES[block.key] // GRANULE) * GRANULE for block in blocks)


class CatalogMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now = 0
        self.allocator = Allocator(CAPACITY, GRANULE)
        self.catalog = Catalog(self.allocator, LEASE_S, lambda: self.now)
        self.memory = [None] * CAPACITY  # each cell says which byte of which block was last written to it
        self.blocks = {}  # least recently used first
        self.leases = {}  # the next to expire first

    def held(self):
        return {block for lease in self.leases.values() for block, _ in lease.holds}

    def present(self, key):
        return key in self.blocks and self.blocks[key].complete

    def touch(self, key):
        self.blocks[key] = self.blocks.pop(key)

    def end(self, lease_id):
        lease = self.leases[lease_id]
        while lease.holds:
            block, _ = lease.holds.pop()
            if self.blocks.get(block.key) is block:
                self.touch(block.key)
                if not block.written and block not in self.held():
                    del self.blocks[block.key]
        del self.leases[lease_id]

    def make_room(self, key):
        block = ModelBlock(key)
        if room({block, *self.held()}) > CAPACITY:
            return False
        while room({block, *self.held(), *self.blocks.values()}) > CAPACITY:
            del self.blocks[next(old.key for old in self.blocks.values() if old not in self.held())]
        self.blocks[key] = block
        return True

    @rule(chain=chains, writes=st.booleans(), data=st.data())
    def lease(self, chain, writes, data):
        old_id = data.draw(st.sampled_from([0, *range(1, 1 + len(self.leases_that(writes)))]))
        old_id = old_id and self.leases_that(writes)[old_id - 1]
        lease_id, holds = (self.catalog.reserve if writes else self.catalog.acquire)(old_id, chain)

        lease = self.leases[lease_id] = self.leases.pop(old_id, ModelLease(writes))
        lease.expires_at = self.now + LEASE_S
        for block, adds in lease.holds:
            block.written |= adds
        granted = 0
        for part in chain:
            if not ((part.key in self.blocks or self.make_room(part.key)) if writes else self.present(part.key)):
                break
            block, wanted, cells = self.blocks[part.key], offsets(part.ranges), offsets(holds[granted].spans)
            lease.holds.append((block, set(wanted)))
            granted += 1
            if not writes:
                assert [self.memory[cell] for cell in cells] == [(block, offset) for offset in wanted]
            elif set(wanted) <= block.written:
                assert not cells
            else:
                for cell, offset in zip(cells, wanted, strict=True):
                    self.memory[cell] = (block, offset)
        assert len(holds) == granted
        assert bool(lease_id) == bool(lease.holds)
        self.leases.pop(0, None)

    def leases_that(self, writes):
        return [lease_id for lease_id, lease in self.leases.items() if lease.writes == writes]

    @precondition(lambda self: self.leases)
    @rule(data=st.data())
    def release(self, data):
        lease_id = list(self.leases)[data.draw(st.integers(0, len(self.leases) - 1))]
        holds = self.leases[lease_id].holds
        written = len(holds) - data.draw(st.integers(0, len(holds)))
        damaged = data.draw(st.none() | st.integers(0, len(holds) - 1))
        for block, adds in holds[:written]:
            block.written |= adds
        if damaged is not None and self.blocks.get(holds[damaged][0].key) is holds[damaged][0]:
            del self.blocks[holds[damaged][0].key]
        stored = [self.blocks.get(block.key) is block and block.complete for block, _ in holds]
        assert self.catalog.release(lease_id, written, damaged) == [*stored, False].index(False)
        self.end(lease_id)

    @rule(chain=chains)
    def lookup(self, chain):
        keys = [part.key for part in chain]
        found = [*map(self.present, keys), False].index(False)
        assert self.catalog.lookup(keys) == found
        for key in reversed([*filter(self.present, keys)]):
            self.touch(key)

    @rule(seconds=st.integers(1, LEASE_S))
    def wait(self, seconds):
        self.now += seconds
        for lease_id in [lease_id for lease_id, lease in self.leases.items() if lease.expires_at <= self.now]:
            self.end(lease_id)
            with pytest.raises(RequestError) as late:
                self.catalog.release(lease_id, written=1)
            assert late.value.code == Code.NOT_FOUND

    @invariant()
    def counts_agree(self):
        usage = self.catalog.usage()
        assert usage.leases == len(self.leases)
        assert usage.blocks_in_use == len(self.held())
        assert usage.blocks_cached == sum(block.complete for block in set(self.blocks.values()) - self.held())
        assert self.allocator.free_bytes == CAPACITY - room({*self.held(), *self.blocks.values()})

    @invariant()
    def no_live_byte_was_overwritten(self):
        for block in {*self.held(), *self.blocks.values()}:
            assert {(block, offset) for offset in block.written} <= set(self.memory)


TestCatalog = CatalogMachine.TestCase
TestCatalog.settings = settings(
    derandomize=True, deadline=None, max_examples=100 if FULL else 50, stateful_step_count=60
)


@settings(derandomize=True, deadline=None)
@given(st.lists(ranges_within(30), min_size=1, max_size=5), st.data())
def test_spans_agree_with_single_bytes(extents, data):
    cells = offsets(extents)
    ranges = data.draw(st.lists(ranges_within(len(cells)), max_size=4))
    assert offsets(locate(extents, ranges)) == [cells[offset] for offset in offsets(ranges)]
    assert offsets(merged(extents)) == sorted(set(cells))
    assert len(merged(extents)) == len(set(cells) - {cell + 1 for cell in cells})


def test_used_memory_is_reused_first_and_holes_join():
    allocator = Allocator(CAPACITY, GRANULE)
    first, second, third = (allocator.take(3) for _ in range(3))
    allocator.give_back(first + third)
    scattered = allocator.take(9)
    assert scattered == [(0, 4), (8, 8)]
    allocator.give_back(scattered + second)
    assert allocator.take(CAPACITY) == [(0, CAPACITY)]


def test_a_key_has_one_size():
    catalog = Catalog(Allocator(CAPACITY, GRANULE), LEASE_S)
    assert catalog.release(catalog.reserve(0, [Part(b"k", 4, ((0, 4),))])[0], written=1) == 1
    larger = [Part(b"k", 8, ((0, 8),))]
    assert catalog.reserve(0, larger) == catalog.acquire(0, larger) == (0, [])


def whole(*keys):
    return [Part(key, GRANULE, ((0, GRANULE),)) for key in keys]


def test_a_lookup_keeps_a_chain_and_its_head_longest():
    catalog = Catalog(Allocator(3 * GRANULE, GRANULE), LEASE_S)
    for key in (b"head", b"tail", b"other"):
        catalog.release(catalog.reserve(0, whole(key))[0], written=1)
    assert catalog.lookup([b"head", b"tail"]) == 2
    catalog.reserve(0, whole(b"new", b"newer"))
    assert [catalog.lookup([key]) for key in (b"head", b"tail", b"other")] == [1, 0, 0]


def test_an_extended_lease_outlives_a_younger_one():
    now = 0
    catalog = Catalog(Allocator(CAPACITY, GRANULE), LEASE_S, lambda: now)
    older, _ = catalog.reserve(0, whole(b"a"))
    catalog.reserve(0, whole(b"b"))
    now = 1
    catalog.reserve(older, whole(b"c"))
    now = LEASE_S
    assert catalog.usage().leases == 1
    assert catalog.release(older, written=2) == 2
