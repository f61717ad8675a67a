"""Transfers between real back ends' pages and a real store."""

import itertools
import math
import mmap
import os
import queue
import random
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from opentelemetry.trace import get_current_span
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from splitfire import host
from splitfire.config import MIB, KvCacheDtype, Transport
from splitfire.kernels.cpu import blocks as native_blocks
from splitfire.kv.client import transfer_queue
from splitfire.kv.client.arena import Arena
from splitfire.kv.client.codec import BlockCodec
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_client import StoreClient
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.transfers import TransferAgent
from splitfire.kv.client.transports import Placements, ShmTransport, StoreError
from splitfire.kv.spec import KvShape, StateShape
from splitfire.telemetry import tracing
from splitfire.v1 import kvstore_pb2 as pb
from support.native import BEST, open_back_end
from support.stack import wait_for
from support.store import running_store

KV, STATE = KvShape(2, 2, 32, 32, False), StateShape(2, 3, 500)
SHAPES = [KV, STATE, KvShape(1, 3, 48, 40, False), KvShape(2, 1, 40, 32, True), KvShape(1, 2, 6, 5, False)]
INT8_KV = replace(KV, dtype=KvCacheDtype.INT8)
SHAPES += [INT8_KV, KvShape(1, 3, 48, 40, False, KvCacheDtype.FP8), KvShape(2, 1, 48, 32, True, KvCacheDtype.FP8)]


class Pool:
    """A back end's pages as one cache group, which tests fill and read one page at a time."""

    def __init__(self, shape, pages=16, back_end=BEST, own=None):
        kernels, units = open_back_end(back_end, 1), shape.layers * shape.heads
        cache = (kernels.kv_cache if isinstance(shape, KvShape) else kernels.state_cache)(shape, pages)
        cache.data[:] = 0
        sizes = (shape.token_bytes(2), 0) if isinstance(shape, KvShape) else (0, 4 * shape.values)
        self.own = own or tuple(range(units))
        self.group = GroupPages(kernels.copier(cache), max(self.own) + 1, self.own, *sizes)

    def fill(self, page, seed):
        units = np.random.default_rng(seed).integers(0, 256, self.read(page).shape, np.uint8)
        self.group.copier.import_page(page, 32, units)
        return units

    def read(self, page):
        units = np.empty((len(self.own), self.group.unit_bytes(32)), np.uint8)
        self.group.copier.export_page(page, 32, units)
        return units


def stored_bytes(pool, block, units):
    """As docs/kv-store.md has it, with the checksums of the `xxhash` package."""
    contents = [bytes(unit[: pool.group.unit_bytes(block.tokens)]) for unit in units]
    seed = xxh3_64_intdigest(block.key)
    return b"".join(data + xxh3_64_digest(data, seed ^ n) for n, data in zip(pool.own, contents, strict=True))


def scattered(rng, sizes):
    """Memory with room for blocks of these sizes, each in three spans that are cut anywhere."""
    spans, offset = [], 0
    for size in sizes:
        cuts, own = sorted([0, *rng.sample(range(1, size), 2), size]), []
        for start, end in itertools.pairwise(cuts):
            own.append((offset := offset + rng.randrange(70), end - start))
            offset += end - start
        spans.append(own)
    return Placements(np.zeros(offset, np.uint8), None, spans, math.inf)


def joined(placements):
    return [b"".join(bytes(placements.memory[at : at + size]) for at, size in spans) for spans in placements.spans]


@pytest.mark.parametrize(
    ("back_end", "shape", "staged_units"),
    [*((BEST, shape, 0) for shape in SHAPES), ("triton", KV, 9), ("triton", INT8_KV, 9), ("triton", STATE, 4)],
)
def test_a_batch_has_the_documented_bytes_and_stops_at_a_bad_block(back_end, shape, staged_units):
    rng, units = random.Random(0), shape.layers * shape.heads
    pool = Pool(shape, 8, back_end, tuple(sorted(rng.sample(range(20), units - 1))))
    if staged_units:
        pool.group.copier.staged_units = staged_units
    codec = BlockCodec([pool.group])
    blocks = [Block(rng.randbytes(32), page, tokens) for page, tokens in enumerate([32, 1, 23, 32])]
    contents = [pool.fill(block.page, block.page) for block in blocks]
    placements = scattered(rng, map(codec.slice_bytes, blocks))
    assert codec.move(blocks, placements, encodes=True) == 4
    assert joined(placements) == [stored_bytes(pool, *each) for each in zip(blocks, contents, strict=True)]

    targets = [replace(block, page=block.page + 4) for block in blocks]
    expected = [pool.fill(block.page, block.page) for block in targets]
    placements.memory[placements.spans[3][0][0]] ^= 1
    assert codec.move(targets, placements, encodes=False) == 3
    for block, page, content in zip(targets[:3], expected, contents, strict=False):
        size = pool.group.unit_bytes(block.tokens)
        page[:, :size] = content[:, :size]
    assert all(np.array_equal(pool.read(block.page), page) for block, page in zip(targets, expected, strict=True))


def test_native_code_and_python_agree_at_every_length_and_no_flipped_bit_reaches_a_page(monkeypatch):
    pool = Pool(KvShape(1, 2, 8, 16, False))
    content, native = pool.fill(0, 0), BlockCodec([pool.group])
    monkeypatch.setattr(native_blocks, "is_available", lambda: False)
    python = BlockCodec([pool.group])
    assert (native.is_native, python.is_native) == (True, False)
    for block in (Block(b"key", 0, tokens) for tokens in range(1, 33)):
        assert bytes(native.encode(block)) == bytes(python.encode(block)) == stored_bytes(pool, block, content)
    data = bytes(native.encode(Block(b"key", 0, 4)))
    for at in range(len(data)):
        assert not native.decode(Block(b"key", 1, 4), memoryview(data[:at] + bytes([data[at] ^ 128]) + data[at + 1 :]))
        page = pool.read(1)
        assert not page[1].any()
        assert not page[0].any() or np.array_equal(page[0, :192], content[0, :192])


def test_an_expired_lease_missing_memory_and_bad_addresses_touch_nothing():
    pool = Pool(KV, 2)
    codec, block = BlockCodec([pool.group]), Block(b"key", 0, 32)
    pool.fill(0, 0)
    size = codec.slice_bytes(block)
    fd = host.anonymous_memory(2 * size, "test")
    if not (placements := ShmTransport(arena := Arena(b"id", fd)).placements([[(0, size)]], math.inf)):
        pytest.skip("needs Linux 5.14")
    with pytest.raises(StoreError, match="expired"):
        codec.move([block], replace(placements, expires_at=time.monotonic()), True)
    for spans in ([(size + 1, size)], [(0, size - 1)]):
        with pytest.raises(StoreError, match="outside"):
            codec.move([block], replace(placements, spans=[spans]), True)
    for bad in (replace(block, page=2), replace(block, tokens=33)):
        with pytest.raises(ValueError, match="do not fit"):
            codec.move([bad], placements, True)
    assert not placements.memory.any()
    os.ftruncate(fd, size + mmap.PAGESIZE)  # so that touching the rest would raise SIGBUS, as a lack of memory does
    for encodes in (True, False):
        with pytest.raises(StoreError, match="no memory"):
            codec.move([block], replace(placements, spans=[[(size, size)]]), encodes)
    del arena


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(memory_bytes=64 * MIB, disk_folder=str(tmp_path_factory.mktemp("kv"))) as store:
        yield store


@pytest.fixture
def connect():
    with ExitStack() as held:

        def connect(stores, pools, transport=Transport.SHM, paced=False):
            cluster = held.enter_context(closing(StoreCluster([store.address for store in stores], transport)))
            assert cluster.connect(30)
            return held.enter_context(closing(TransferAgent([pool.group for pool in pools], cluster, paced=paced)))

        yield connect


def missing(move, blocks):
    ends = queue.SimpleQueue()
    move(blocks, ends.put)
    return ends.get(timeout=60)


def chain(count, first_page=0, tokens=32, group=0):
    keys = [os.urandom(32) for _ in range(count)]
    return [Block(key, first_page + at, tokens, group, at, key) for at, key in enumerate(keys)]


@pytest.fixture(scope="module")
def small_store():
    with running_store(memory_bytes=8 * 65536) as store:
        yield store


@pytest.mark.parametrize(("outward", "inward"), [(Transport.SHM, Transport.GRPC), (Transport.GRPC, Transport.SHM)])
def test_kv_and_a_large_snapshot_cross_transports_and_come_back_from_disk(store, connect, outward, inward):
    pools = [Pool(KV), Pool(StateShape(34, 16, 128 * 128), 2)]  # 34 MiB, more than a batch
    blocks = [*chain(2), *chain(1, tokens=7, group=1), *chain(1, 2)]
    contents = [pools[block.group].fill(block.page, at) for at, block in enumerate(blocks)]
    written = store.status().disk_blocks_written
    assert missing(connect([store], pools, outward).publish, blocks) == []
    wait_for(lambda: store.status().disk_blocks_written == written + 4)
    evicting = pb.BlockPart(key=os.urandom(32), block_bytes=64 * MIB, ranges=[pb.ByteRange(length=1)])
    store.stub.Release(
        pb.ReleaseRequest(lease_id=store.stub.Reserve(pb.ReserveRequest(blocks=[evicting])).grant.lease_id)
    )
    targets, read = [replace(block, page=block.page + (4, 1)[block.group]) for block in blocks], store.status()
    assert missing(connect([store], pools, inward).fetch, targets) == []
    assert store.status().disk_blocks_read == read.disk_blocks_read + 4
    assert all(np.array_equal(pools[b.group].read(b.page), c) for b, c in zip(targets, contents, strict=True))


def test_a_reader_keeps_asking_for_a_large_block_that_is_still_on_its_way_from_disk(store, monkeypatch):
    codec = BlockCodec([Pool(StateShape(30, 16, 128 * 128), 1).group])
    piece = codec.slice_of(block := chain(1)[0])
    with closing(StoreClient(store.address, Transport.SHM)) as client:
        assert client.write([piece], lambda _: codec.encode(block)).placed
        acquire, early = client._stub.Acquire, [pb.AcquireResponse(grant=pb.Grant(arena_id=client._attached[0]))]
        monkeypatch.setattr(client._stub, "Acquire", lambda *call: early.pop() if early else acquire(*call))
        assert client.read([piece], lambda _, data: codec.decode(block, data)) == 1


def test_a_damaged_block_is_missing_and_dropped_and_the_rest_arrive_from_two_stores(store, small_store, connect):
    pool, blocks = Pool(KV), chain(7)
    contents = [pool.fill(block.page, block.page) for block in blocks]
    agent, codec = connect([store, small_store], [pool]), BlockCodec([pool.group])
    zeros = memoryview(bytes(codec.slice_bytes(blocks[2])))
    assert agent._own._store.write([codec.slice_of(blocks[2])], lambda _: zeros).placed
    assert missing(agent.publish, blocks) == []
    assert missing(agent.fetch, [replace(block, page=block.page + 8) for block in blocks]) == [2]
    assert [np.array_equal(pool.read(8 + at), contents[at]) for at in range(7)] == [at != 2 for at in range(7)]
    wait_for(lambda: store.lookup(blocks[2:3]) + small_store.lookup(blocks[2:3]) == 0)


@pytest.fixture
def together(monkeypatch):
    """Gives a function that queues chains behind a stuck transfer, and returns their results and the calls made."""

    def together(agent, verb, chains, traceparents=None):
        cluster, method = agent._own._store, {"fetch": "read", "publish": "write"}[verb]
        real, calls, entered, go = getattr(cluster, method), [], threading.Event(), threading.Event()

        def call(blocks, *callbacks):
            if not entered.is_set():
                entered.set()
                assert go.wait(60)
                raise transfer_queue.OverdueError
            calls.append((len(blocks), tracing.traceparent(get_current_span())))
            return real(blocks, *callbacks)

        with monkeypatch.context() as patch:
            patch.setattr(cluster, method, call)
            getattr(agent, verb)(chain(1), lambda _: None)
            assert entered.wait(60)
            ends = [queue.SimpleQueue() for _ in chains]
            for blocks, end, traceparent in zip(chains, ends, traceparents or itertools.repeat(""), strict=False):
                with tracing.use_span(get_current_span(tracing.caller_context(traceparent))):
                    getattr(agent, verb)(blocks, end.put)
            go.set()
            return [end.get(timeout=60) for end in ends], calls

    return together


def test_queued_transfers_share_calls_and_keep_their_results_and_the_order_of_eviction(small_store, connect, together):
    agent, (old, new) = connect([small_store], [Pool(KV)], paced=True), (chain(4), chain(4, 4))
    assert together(agent, "publish", [old, new[2:], new]) == ([[], [], []], [(8, "")])
    assert agent.tokens_sent == 8 * 32
    assert missing(agent.publish, chain(5)) == []
    assert (small_store.lookup(old), small_store.lookup(new)) == (0, 3)
    results, calls = together(agent, "fetch", [new[:2], [old[0], new[2]], new[:1]])
    assert (results, calls, agent.tokens_received) == ([[], [0], []], [(5, ""), (1, "")], 4 * 32)


def test_a_chain_that_fills_the_store_does_not_fail_those_that_share_its_call(small_store, connect, together):
    results, _ = together(connect([small_store], [Pool(KV)]), "publish", [chain(2), chain(9)])
    assert results == [[], [8]]


def test_a_call_is_not_shared_by_two_traces_nor_with_a_large_transfer(store, connect, together, monkeypatch):
    agent = connect([store], [Pool(KV)])
    first, second = (f"00-{digit * 32}-{digit * 16}-01" for digit in "12")
    _, calls = together(agent, "publish", [chain(1), chain(2), chain(4)], ["", first, second])
    assert calls == [(3, first), (4, second)]
    monkeypatch.setattr(transfer_queue, "COALESCED_BYTES", 4 * 16416)
    _, calls = together(agent, "publish", [chain(1), chain(2), chain(5), chain(1)])
    assert [blocks for blocks, _ in calls] == [3, 5, 1]


def test_an_overdue_fetch_never_touches_its_pages_in_place(store, connect, monkeypatch):
    monkeypatch.setattr(transfer_queue, "GRACE_S", 0.05)
    pool, blocks, given_up, left = Pool(KV), chain(1), threading.Event(), threading.Event()
    pool.fill(0, 0)
    agent, codec = connect([store], [pool]), BlockCodec([pool.group])
    cluster = agent._own._store
    assert cluster.write([codec.slice_of(blocks[0])], lambda _: codec.encode(blocks[0])).placed

    def late(*arguments, read=cluster.read):
        try:
            assert given_up.wait(60)
            read(*arguments)
        finally:
            left.set()

    monkeypatch.setattr(cluster, "read", late)
    assert missing(agent.fetch, [replace(blocks[0], page=1)]) == [0]
    given_up.set()
    assert left.wait(60)
    assert not pool.read(1).any()
