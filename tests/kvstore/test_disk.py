"""The disk tier of a real store."""

import os
import resource
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitfire.config import MIB
from splitfire.kv.client.store_client import BlockSlice
from splitfire.v1.kvstore_pb2 import GetArenaRequest
from support.stack import run, wait_for
from support.store import FORMAT_1, file_of, made_up_chain, read, revive, save, store_on, write

FILE_BYTES = 12_288  # what a made-up block takes


def test_blocks_outlast_a_kill_and_a_small_memory_and_are_private(tmp_path):
    folder, blocks = tmp_path / "new/kv", made_up_chain("long", 12, MIB + 7)
    with store_on(folder) as (store, client):
        for start in range(0, 12, 4):
            save(store, client, blocks[start : start + 4])
        store_id = client.store_id
        store.kill()
        revive(store, client, memory_bytes=5 * MIB)
        assert (client.store_id, store.status().disk_blocks) == (store_id, 12)
        assert write(client, blocks).written == (), "what is on disk is not sent again"
        assert read(client, blocks) == store.lookup(blocks) == 12
        wait_for(lambda: store.status().blocks_in_use == 0)
        assert (store.status().disk_blocks_written, store.status().disk_blocks_damaged) == (0, 0)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}


def test_a_lookup_begins_the_reading_and_bad_files_are_misses(tmp_path):
    blocks = made_up_chain("damaged", 10)
    with store_on(tmp_path) as (store, client):
        save(store, client, blocks)
        store.kill()
        paths = [file_of(tmp_path, block) for block in blocks]
        whole = paths[1].read_bytes()
        paths[1].write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
        os.truncate(paths[2], 5000)
        os.truncate(paths[3], 0)
        shutil.copy(paths[0], paths[5])
        paths[6].write_bytes(b"SFKV\2" + paths[6].read_bytes()[5:])
        revive(store, client)
        paths[8].unlink()
        store.lookup(blocks)
        wait_for(lambda: (store.status().disk_blocks_read, store.status().disk_blocks_damaged) == (4, 6))
        assert read(client, blocks) == 4
        assert write(client, blocks).written == (1, 2, 3, 5, 6, 8)
        wait_for(lambda: store.status().disk_blocks == 10)
        assert paths[1].read_bytes() == whole

        client.read(blocks[:1], lambda *_: False)  # bad bytes that the store wrote in good faith
        wait_for(lambda: not paths[0].exists())
        assert store.lookup(blocks) == 0


def test_the_least_recently_used_go_first_across_restarts(tmp_path):
    old, used, new = (made_up_chain(name, 4) for name in ("old", "used", "new"))
    with store_on(tmp_path, disk_bytes=10 * FILE_BYTES) as (store, client):
        save(store, client, used)
        save(store, client, old)
        store.lookup(used)
        store.process.terminate()
        assert store.process.wait(30) == 0
        store.kill()
        revive(store, client)
        save(store, client, new)
        assert (store.status().disk_bytes, len(list(tmp_path.glob("*/*/*")))) == (10 * FILE_BYTES, 10)
        assert [store.lookup(chain) for chain in (old, new, used)] == [2, 4, 4]
        store.process.terminate()
        store.process.wait(30)
        store.kill()
        revive(store, client, disk_bytes=5 * FILE_BYTES)
        assert [store.lookup(chain) for chain in (old, new, used)] == [0, 1, 4]
        wait_for(lambda: len(list(tmp_path.glob("*/*/*"))) == 5)


def test_a_file_that_has_grown_beyond_the_limit_costs_only_itself(tmp_path):
    chain, newest = made_up_chain("good", 3), made_up_chain("bad", 1)
    with store_on(tmp_path, disk_bytes=10 * FILE_BYTES) as (store, client):
        save(store, client, chain)
        save(store, client, newest)
        store.kill()
        os.truncate(path := file_of(tmp_path, newest[0]), 11 * FILE_BYTES)
        os.utime(path, (time.time() + 60,) * 2)
        revive(store, client)
        wait_for(lambda: not path.exists())
        assert store.lookup(chain) == 3


def test_format_1_is_read_and_nothing_else_in_the_folder_is_touched(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    [home] = tmp_path.iterdir()
    others = [tmp_path / "notes", tmp_path / "6b/6b", tmp_path / "splitfire-kv-v2-0/6b/6b", home / "6b/notes"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("not ours")
    with store_on(tmp_path, disk_bytes=FILE_BYTES) as (store, client):
        assert "another format" in store.start_log
        assert store.stub.GetArena(GetArenaRequest()).store_id == 0x0123456789ABCDEF
        found = []
        client.read([BlockSlice(b"key", 7, ((0, 7),))], lambda _, data: not found.append(bytes(data)))
        assert found == [b"a block"]
        save(store, client, made_up_chain("evicts it", 1))
        assert not (home / "6b/6b6579").exists()
    assert [path.read_text() for path in others] == ["not ours"] * 4


def test_a_full_disk_turns_the_tier_off_and_the_store_goes_on(tmp_path):
    small, large = made_up_chain("small", 2), made_up_chain("large", 2, MIB)
    with store_on(tmp_path) as (store, client):
        save(store, client, small)
        resource.prlimit(store.process.pid, resource.RLIMIT_FSIZE, (MIB // 2, MIB // 2))
        write(client, large)
        assert "the disk tier is off" in store.process.stderr.readline()
        write(client, later := made_up_chain("later", 2))
        assert read(client, small + large + later) == 6
        assert (store.status().disk_state, store.status().disk_blocks) == ("off: File too large", 2)
        assert sum(path.is_file() for path in tmp_path.rglob("*")) == 2


def test_writers_never_wait_for_a_stuck_disk_and_nor_do_readers_for_long(tmp_path):
    saved, flood = made_up_chain("saved", 1), made_up_chain("flood", 40)
    with store_on(tmp_path, memory_bytes=MIB // 2) as (store, client):
        save(store, client, saved)
        for path in (file_of(tmp_path, saved[0]), next(tmp_path.iterdir()) / "incoming"):
            path.unlink(missing_ok=True)
            os.mkfifo(path)  # opening it never returns
        assert all(write(client, [block]).placed for block in flood)
        assert (read(client, saved), store.status().disk_blocks_skipped) == (0, 33)
        assert read(client, flood) == 7


def test_stores_share_a_folder_only_if_told_to_and_one_too_many_is_refused(tmp_path):
    blocks, shared = made_up_chain("second", 2), {"host_stores": 2, "number": None}
    with store_on(tmp_path, **shared), store_on(tmp_path, **shared) as (second, client):
        save(second, client, blocks)
        assert file_of(tmp_path / "store-2", blocks[0])
        second.kill()
        revive(second, client)
        assert read(client, blocks) == 2
        command = ("kvstore", "--port=0", "--kv-store-memory=1MiB", "--kv-dir", tmp_path)
        with ThreadPoolExecutor(2) as threads:
            refusals = list(threads.map(lambda flags: run(*command, *flags), [(), ("--kv-stores=2",)]))
    for refused in refusals:
        assert (refused.returncode, f"{tmp_path} is in use by another store" in refused.stderr) == (1, True)


@pytest.mark.parametrize("below", ["", "below"])
def test_a_file_is_no_folder(tmp_path, below):
    (tmp_path / "file").touch()
    refused = run("kvstore", "--port=0", "--kv-store-memory=1MiB", "--kv-dir", tmp_path / "file" / below)
    assert (refused.returncode, "--kv-dir" in refused.stderr, "Not a directory" in refused.stderr) == (1, True, True)
