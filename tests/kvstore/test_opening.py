"""A folder so large that the store must serve while it is listed."""

import asyncio
import os
import threading
import time

import pytest

from splitfire import host
from splitfire.config import MIB
from splitfire.kv.client.arena import Arena
from splitfire.services.kvstore import disk as disk_module
from splitfire.services.kvstore import loader as loader_module
from splitfire.services.kvstore.catalog import Catalog
from splitfire.services.kvstore.disk import DiskTier
from splitfire.services.kvstore.disk_files import BlockFiles
from splitfire.services.kvstore.extents import Allocator
from splitfire.services.kvstore.folders import StoreFolder
from splitfire.services.kvstore.loader import Loader
from splitfire.services.kvstore.records import Part
from splitfire.services.kvstore.servicer import StoreServicer
from splitfire.v1 import kvstore_pb2 as pb

KEYS = [bytes([250 - number]) for number in range(8)]  # the least recently used first


class SlowFiles(BlockFiles):
    def __init__(self, folder):
        super().__init__(folder.files.home)
        self.folder, folder.files = folder, self
        self.listing, self.may_list, self.shelves = threading.Event(), threading.Event(), 0
        self.arena = Arena(b"arena", host.anonymous_memory(MIB, "test"))
        for used_s, key in enumerate(KEYS):
            self.write(key, 7, self.arena, [(0, 7)], lambda: True)
            self.stamp(key, time.time_ns() - (100 - used_s) * 10**9)

    def _list(self, shelf):
        self.listing.set()
        assert self.may_list.wait(30)
        self.shelves += 1
        return super()._list(shelf)


@pytest.fixture
def files(tmp_path):
    files = SlowFiles(StoreFolder(tmp_path))
    yield files
    files.may_list.set()


def test_blocks_are_served_meanwhile_and_what_happened_to_them_counts(files, monkeypatch):
    monkeypatch.setattr(disk_module, "_DISCOVER_S", 30)
    monkeypatch.setattr(disk_module, "_EVICTIONS_AT_ONCE", 1)
    os.truncate(files._path(KEYS[7]), 36)

    async def check():
        disk = DiskTier(files.folder, files.arena, limit_bytes=5 * 4096, expiry_s=3600)
        catalog = Catalog(Allocator(MIB), lease_s=60, lower=disk)
        loader = Loader(catalog, disk, files.arena)
        store = StoreServicer(catalog, files.arena, pb.GetArenaResponse(), loader)
        running = asyncio.create_task(disk.run())
        answer = await store.Lookup(pb.LookupRequest(keys=[KEYS[0], b"absent", b""]), None)
        assert list(answer.present) == [True, False, False]
        for key in (KEYS[0], KEYS[1], KEYS[7]):
            while disk.counters.disk_blocks_damaged == 0 and not catalog.in_memory(key):
                await loader.wait_for_first([key])
                await asyncio.sleep(0.01)
        lease_id, _ = catalog.reserve(0, [Part(b"new", 7, ((0, 7),))])
        catalog.release(lease_id, 1)
        assert (disk.state, disk.counters.disk_blocks_read, disk.counters.disk_blocks_damaged) == ("opening", 2, 1)
        files.may_list.set()
        await disk.settle(30)
        assert (disk.state, disk.used_bytes, disk.status().disk_blocks) == ("on", 5 * 4096, 5)
        running.cancel()

    asyncio.run(asyncio.wait_for(check(), 60))
    assert {bytes.fromhex(path.name) for path in files.home.glob("*/*")} == {*KEYS[:2], *KEYS[5:7], b"new"}


def test_a_stop_does_not_wait_for_the_listing(files):
    async def stop():
        disk = DiskTier(files.folder, files.arena, limit_bytes=None, expiry_s=3600)
        running = asyncio.create_task(disk.run())
        assert await asyncio.to_thread(files.listing.wait, 30)
        running.cancel()
        await asyncio.wait([running])
        files.may_list.set()
        disk._thread.shutdown()  # as the interpreter does at its exit

    asyncio.run(stop())
    assert files.shelves == 1


def test_erasing_meanwhile_takes_the_blocks_that_are_not_listed_yet_and_those_being_read(files, monkeypatch):
    monkeypatch.setattr(disk_module, "_DISCOVER_S", 30)
    was_read, may_end, plain_read = threading.Event(), threading.Event(), files.read

    def slow_read(*arguments):
        good = plain_read(*arguments)
        was_read.set()
        return may_end.wait(30) and good

    files.read = slow_read

    async def check():
        disk = DiskTier(files.folder, files.arena, limit_bytes=None, expiry_s=3600)
        catalog = Catalog(Allocator(MIB), lease_s=60, lower=disk)
        store = StoreServicer(catalog, files.arena, pb.GetArenaResponse(), Loader(catalog, disk, files.arena))
        running = asyncio.create_task(disk.run())
        assert (await store.Lookup(pb.LookupRequest(keys=KEYS[:1]), None)).found == 1
        assert await asyncio.to_thread(lambda: was_read.wait(30) and files.listing.wait(30))
        catalog.release(catalog.reserve(0, [Part(b"before", 7, ((0, 7),))])[0], 1)
        erasing = asyncio.create_task(store.Erase(pb.EraseRequest(), None))
        while catalog.has(b"before"):  # noqa: ASYNC110
            await asyncio.sleep(0)
        catalog.release(catalog.reserve(0, [Part(b"after", 7, ((0, 7),))])[0], 1)
        assert not any((await store.Lookup(pb.LookupRequest(keys=KEYS), None)).present)
        files.may_list.set()
        await erasing
        may_end.set()
        while catalog.usage().blocks_in_use:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await disk.settle(30)
        assert not any(map(catalog.has, [*KEYS, b"before"]))
        assert (disk.state, disk.used_bytes) == ("on", 4096)
        running.cancel()

    asyncio.run(asyncio.wait_for(check(), 60))
    assert [bytes.fromhex(path.name) for path in files.home.glob("*/*")] == [b"after"]


def test_a_large_block_gets_longer_to_come_from_disk_but_not_beyond_its_readers_deadline(files, monkeypatch):
    monkeypatch.setattr(loader_module, "WAIT_S", 0.01)
    monkeypatch.setattr(loader_module, "_WAIT_BYTES", 0.001)  # so that 7 bytes get 70 s
    files.may_list.set()
    may_read, read = threading.Event(), files.read
    monkeypatch.setattr(files, "read", lambda *arguments: may_read.wait(30) and read(*arguments))

    async def check():
        disk = DiskTier(files.folder, files.arena, limit_bytes=MIB, expiry_s=3600)
        catalog = Catalog(Allocator(MIB), lease_s=60, lower=disk)
        running = asyncio.create_task(disk.run())
        await disk.settle(30)
        await Loader(catalog, disk, files.arena).wait_for_first(KEYS[:1], time_left_s=0.02)
        assert not catalog.in_memory(KEYS[0])
        asyncio.get_running_loop().call_later(0.1, may_read.set)
        await Loader(catalog, disk, files.arena).wait_for_first(KEYS[1:2])
        assert catalog.in_memory(KEYS[1])
        running.cancel()

    asyncio.run(check())
