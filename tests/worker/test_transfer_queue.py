"""The codec and the transfer queues, over pages that only have `export_page` and `import_page`."""

import queue
import threading

import numpy as np
import pytest

from splitfire.kv.client import transfer_queue
from splitfire.kv.client.codec import BlockCodec
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_client import WriteResult
from splitfire.kv.client.transfers import TransferAgent, TransferResult
from support.worker_process import FakeModel


@pytest.fixture
def runner():
    runner = FakeModel(num_pages=2)
    runner.kv[:, 0] = np.random.default_rng(0).integers(1, 1 << 63, runner.kv[:, 0].shape)
    return runner


@pytest.mark.parametrize("tokens", [1, 7, 32])
def test_a_block_is_its_units_each_with_a_checksum(runner, tokens):
    codec = BlockCodec(runner.group_pages)
    data = bytes(codec.encode(Block(b"key", 0, tokens)))
    assert np.array_equal(np.frombuffer(data, np.uint64).reshape(3, tokens + 1)[:, :-1], runner.kv[:, 0, :tokens])
    assert codec.decode(Block(b"key", 1, tokens), memoryview(data))
    assert np.array_equal(runner.kv[:, 1, :tokens], runner.kv[:, 0, :tokens])


def test_bad_bytes_never_reach_a_page(runner):
    codec = BlockCodec(runner.group_pages)
    data = bytes(codec.encode(Block(b"key", 0, 2)))
    flipped = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(len(data))]
    units_swapped = data[24:48] + data[:24] + data[48:]
    of_another_key = bytes(codec.encode(Block(b"other", 0, 2)))
    for bad in (*flipped, units_swapped, of_another_key, data[:-1], b""):
        assert not codec.decode(Block(b"key", 1, 2), memoryview(bad))
    assert not runner.kv[:, 1].any()


class HangingStore:
    """Its calls wake up long after their time, and then try to go on."""

    def __init__(self, data):
        self.data = data
        self.entered, self.wake, self.left = threading.Event(), threading.Event(), threading.Event()
        self.calls = 0
        self.went_on = False

    def _late(self, action):
        self.calls += 1
        self.entered.set()
        self.wake.wait()
        try:
            action()
            self.went_on = True
        finally:
            self.left.set()

    def read(self, blocks, consume, in_place):
        self._late(lambda: consume(0, self.data))

    def write(self, blocks, produce, in_place):
        self._late(lambda: produce(0))
        return WriteResult((0,), (0,))


@pytest.mark.parametrize("verb", ["fetch", "publish"])
def test_an_overdue_copy_ends_and_never_touches_its_pages_again(runner, monkeypatch, verb):
    monkeypatch.setattr(transfer_queue, "GRACE_S", 0.5)
    store, ends = HangingStore(BlockCodec(runner.group_pages).encode(Block(b"key", 0, 32))), queue.SimpleQueue()
    mover = TransferAgent(runner.group_pages, store)
    copy, blocks = getattr(mover, verb), [Block(b"key", 1, 32)]
    copy(blocks, ends.put)
    copy(blocks, ends.put)
    assert store.entered.wait(30)
    assert [ends.get(timeout=30), ends.get(timeout=30)] == [[0], [0]]
    copy(blocks, ends.put)
    assert ends.get_nowait() == [0], "nothing should queue behind the stuck call"
    store.wake.set()
    assert store.left.wait(30)
    mover.close()
    assert (store.calls, store.went_on, ends.empty(), runner.kv[:, 1].any()) == (1, False, True, False)


def test_a_copy_that_raises_is_a_miss_and_the_queue_goes_on(runner):
    store, ends = HangingStore(None), queue.SimpleQueue()
    store.wake.set()
    mover = TransferAgent(runner.group_pages, store)
    mover.fetch([Block(b"key", 1, 32)], ends.put)
    assert ends.get(timeout=30) == [0]
    store.data = BlockCodec(runner.group_pages).encode(Block(b"key", 0, 32))
    mover.fetch([Block(b"key", 1, 32)], ends.put)
    assert (ends.get(timeout=30), mover.tokens_received) == ([], 32)
    mover.close()


def test_ranks_write_disjoint_slices_that_make_up_the_whole_block(runner):
    class Rank:
        def __init__(self, *units):
            self.units, self.pages = units, [GroupPages(self, 3, units, 8)]

        def export_page(self, page, tokens, block):
            block[:] = runner.kv[list(self.units), page, :tokens].view(np.uint8)

    block = Block(b"key", 0, 5)
    whole, joined = bytes(BlockCodec(runner.group_pages).encode(block)), {}
    for codec in map(BlockCodec, (Rank(0, 2).pages, Rank(1).pages)):
        data, piece = bytes(codec.encode(block)), codec.slice_of(block)
        assert piece.block_bytes == len(whole)
        for offset, length in piece.ranges:
            joined[offset], data = data[:length], data[length:]
    assert b"".join(part for _, part in sorted(joined.items())) == whole


def test_a_copy_ends_with_its_last_rank_and_lacks_what_any_lacks(runner):
    store, ends, waiting = (
        HangingStore(BlockCodec(runner.group_pages).encode(Block(b"key", 0, 32))),
        queue.SimpleQueue(),
        [],
    )
    store.wake.set()
    mover = TransferAgent(runner.group_pages, store, [lambda blocks, writes, done: waiting.append(done)])
    for _ in range(2):
        mover.fetch([Block(b"key", 1, 32)], ends.put)
    mover.close()
    assert ends.empty()
    waiting[0](TransferResult([0]))
    waiting[1](TransferResult([]))
    assert (ends.get(timeout=30), ends.get(timeout=30), mover.tokens_received) == ([0], [], 32)
