"""How blocks leave a real store for good: by erasing and expiry, and from folders that no store uses."""

import os
import shutil
import subprocess
import time

import grpc
import pytest

from splitfire.config import MIB
from splitfire.kv.client import arena
from splitfire.kv.client.store_client import BlockSlice
from splitfire.v1 import kvstore_pb2 as pb
from support.stack import wait_for
from support.store import FORMAT_1, content, file_of, made_up_chain, read, revive, save, store_on, write

DAY_S = 24 * 3600
RELEASED = BlockSlice(b"key", 7, ((0, 7),))  # the block in FORMAT_1


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def released_tier(folder):
    """Copies a tier that was stored with no expiry, last used a year ago, and returns its block's file."""
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    [path] = folder.glob("splitfire-kv-v1-0123456789abcdef/6b/6b6579")
    age(path, 365 * DAY_S)
    return path


def has_released_block(client):
    return client.read([RELEASED], lambda _, data: bytes(data) == b"a block") == 1


def part(block):
    return pb.BlockPart(key=block.key, block_bytes=block.block_bytes, ranges=[pb.ByteRange(length=block.block_bytes)])


def put(path, text="not ours"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def mounting(script, folder):
    """Returns a prefix that runs a command in a mount namespace of its own, after `script`, whose $0 is the folder."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', str(folder)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


def read_only(folder):
    return mounting('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', folder)


def test_erasing_leaves_nothing_of_ours_but_what_another_store_holds(tmp_path):
    blocks, theirs, shared = made_up_chain("ours", 24, MIB // 2), made_up_chain("theirs", 2), {"host_stores": 3}
    with store_on(tmp_path, **shared) as (store, client), store_on(tmp_path, number=2, **shared) as second:
        save(*second, theirs)
        released_tier(tmp_path / "store-3")  # its store is not running
        orphan = released_tier(tmp_path / "store-4")
        put(tmp_path / "splitfire-kv-v2-0/any/name", "a block of a later format")
        kept = [put(tmp_path / "notes"), put(orphan.with_name("notes")), put(tmp_path / "store-x/6b/6b")]
        kept += [file_of(tmp_path / "store-2", block) for block in theirs]
        save(store, client, blocks[:12])
        assert write(client, blocks[12:]).written  # which the disk may not have yet
        store.erase()
        assert files_in(tmp_path) == sorted(kept)
        assert not (tmp_path / "store-3").exists()
        assert (read(client, blocks), read(second[1], theirs)) == (0, 2)
        status = store.status()
        assert (status.blocks_cached, status.disk_blocks, status.disk_bytes, status.disk_state) == (0, 0, 0, "on")

        assert write(client, blocks[:1]).written == (0,)
        wait_for(lambda: store.status().disk_blocks == 1)
        store_id = client.store_id
        store.kill()
        revive(store, client)
        assert (read(client, blocks), client.store_id) == (1, store_id)


@pytest.mark.parametrize("on_disk", [False, True])
def test_leases_that_were_open_add_and_read_nothing_after_erasing(tmp_path, on_disk):
    old, half_done, later = made_up_chain("leased", 3)
    with store_on(tmp_path, lease_s=600, **({} if on_disk else {"disk_folder": None})) as (store, client):
        write(client, [old])
        reading = store.stub.Acquire(pb.AcquireRequest(blocks=[part(old)])).grant
        writing = store.stub.Reserve(pb.ReserveRequest(blocks=[part(half_done)])).grant
        store.erase()

        with pytest.raises(grpc.RpcError, match="erased"):
            list(store.stub.Get(pb.GetRequest(lease_id=reading.lease_id)))
        seen, [span] = bytearray(old.block_bytes), reading.placements[0].spans
        arena.attach(reading.arena_id, 30).read([(span.offset, span.length)], memoryview(seen))
        assert not any(seen), "nor through shared memory"

        write(client, fresh := made_up_chain("fresh", 4))
        store.stub.Put(iter([pb.PutRequest(lease_id=writing.lease_id, data=content(half_done))]))
        extended = store.stub.Reserve(pb.ReserveRequest(lease_id=writing.lease_id, blocks=[part(later)])).grant
        assert not extended.placements
        assert store.stub.Release(pb.ReleaseRequest(lease_id=writing.lease_id, written=1)).stored == 0
        store.stub.Release(pb.ReleaseRequest(lease_id=reading.lease_id))
        assert (read(client, [old, half_done, later]), read(client, fresh), store.status().blocks_in_use) == (0, 4, 0)
        wait_for(lambda: store.status().disk_blocks == 4 * on_disk)
        assert {path.name for path in files_in(tmp_path)} <= {block.key.hex() for block in fresh}


def test_an_idle_store_deletes_what_has_expired_even_with_its_tier_off(tmp_path):
    blocks = made_up_chain("brief", 2)
    with store_on(tmp_path, disk_expiry_s=2, host_stores=2) as (store, client):
        save(store, client, blocks[:1])
        released_tier(tmp_path / "store-2")  # its store is not running
        (next(tmp_path.glob("splitfire-kv-*")) / "incoming").mkdir()  # so that the next write fails
        write(client, blocks[1:])
        wait_for(lambda: not files_in(tmp_path) and not (tmp_path / "store-2").exists())
        assert (store.status().disk_state, store.status().disk_blocks) == ("off: Is a directory", 0)
        assert store.lookup(blocks) == 0, "it leaves memory too"


def test_use_counts_across_restarts_and_an_upgrade_starts_the_time(tmp_path):
    stale, used, recent = blocks = made_up_chain("aged", 3)
    released = released_tier(tmp_path)
    with store_on(tmp_path) as (store, client):
        save(store, client, blocks)
        assert time.time() - released.stat().st_mtime < DAY_S
        assert has_released_block(client)
        for block, days in zip(blocks, (7.1, 7.1, 6.9), strict=True):
            age(file_of(tmp_path, block), days * DAY_S)
        store.lookup([used])
        store.process.terminate()
        store.process.wait(30)
        store.kill()
        age(released, 8 * DAY_S)
        revive(store, client)
        wait_for(lambda: len(files_in(tmp_path)) == 2)
        assert [store.lookup([block]) for block in (stale, used, recent, RELEASED)] == [0, 1, 1, 0]


@pytest.mark.parametrize("number", [1, None], ids=["under serve", "alone"])
def test_fewer_stores_take_over_the_blocks_of_the_others(tmp_path, number):
    gone, live = made_up_chain("gone", 3), made_up_chain("live", 2)
    with store_on(tmp_path, number=2, host_stores=4) as (store, client):
        save(store, client, gone)
        store.kill()
    age(file_of(tmp_path / "store-2", gone[2]), 8 * DAY_S)
    released_tier(tmp_path / "store-3")
    notes = put(released_tier(tmp_path / "store-10").with_name("notes"))
    with store_on(tmp_path, number=4, host_stores=10) as fourth:
        save(*fourth, live)
        with store_on(tmp_path, number=number) as (store, client):
            wait_for(lambda: store.status().disk_state == "on")
            assert (read(client, gone), has_released_block(client), read(client, live)) == (2, True, 0)
        assert sorted(path.name for path in tmp_path.glob("store-*")) == ["store-10", "store-4"]
        assert (files_in(tmp_path / "store-10"), len(files_in(tmp_path / "store-4"))) == ([notes], 2)


def test_a_restart_on_a_read_only_folder_turns_the_tier_off_and_erasing_says_what_is_left(tmp_path):
    old, new = made_up_chain("old", 2), made_up_chain("new", 2)
    prefix = read_only(tmp_path)
    with store_on(tmp_path) as (store, client):
        save(store, client, old)
        store.kill()
        store.prefix = prefix
        revive(store, client)
        wait_for(lambda: store.status().disk_state == "off: Read-only file system")
        assert "the disk tier is off" in (store.start_log or store.process.stderr.readline())
        write(client, new)
        assert read(client, old + new) == 4
        with pytest.raises(grpc.RpcError) as failure:
            store.erase()
        assert failure.value.details().startswith(f"cannot remove {tmp_path}/splitfire-kv-v1-")
        assert failure.value.details().endswith("Read-only file system, and 1 more")
        assert read(client, old + new) == 0


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ('mount -t tmpfs -o ro none "$0"', "Read-only file system"),
        ('mount -t tmpfs -o size=4k none "$0" && head -c 4096 /dev/zero > "$0/filler"', "No space left on device"),
    ],
    ids=["gone", "full"],
)
def test_a_store_serves_from_memory_if_its_disk_is_gone_or_full(tmp_path, script, cause):
    blocks = made_up_chain("memory", 2)
    with store_on(tmp_path / "kv", prefix=mounting(script, tmp_path), number=2, host_stores=2) as (store, client):
        wait_for(lambda: store.status().disk_state == f"off: {cause}")
        write(client, blocks)
        assert read(client, blocks) == 2
        store.erase()
        assert read(client, blocks) == 0
