"""Several real stores as one."""

import os
import random
import signal
import threading
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from splitfire.config import MIB, Transport
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.stripes import ranking
from splitfire.rpc import discovery
from support.stack import wait_for
from support.store import content, made_up_chain, read, running_store, write


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    with ExitStack() as held:
        folders = [str(tmp_path_factory.mktemp("kv")) for _ in range(3)]
        yield [held.enter_context(running_store(memory_bytes=32 * MIB, disk_folder=folder)) for folder in folders]


@pytest.fixture
def connect():
    with ExitStack() as held:

        def connect(*entries):
            cluster = held.enter_context(closing(StoreCluster(entries, Transport.AUTO)))
            assert cluster.connect(30)
            return cluster

        yield connect


def addresses(stores):
    return [store.address for store in stores]


def held_by(store, blocks):
    return [block for block in blocks if store.lookup([block])]


def test_stripes_spread_evenly_and_a_new_store_takes_only_its_share():
    assert ranking(b"stripe", [1, 2, 3, 4]) == [1, 2], "another hash would lose every block on disk"
    rng = random.Random(0)
    ids, stripes = [rng.getrandbits(64) for _ in range(9)], [rng.randbytes(32) for _ in range(9000)]
    before, after = ([ranking(stripe, some) for stripe in stripes] for some in (ids[:8], ids))
    assert all(900 < count < 1100 for count in Counter(first for first, _ in after).values())
    assert all(new[0] == old[0] or new == [8, old[0]] for old, new in zip(before, after, strict=True))


def test_clients_agree_whatever_they_call_the_stores_and_use_all_at_once(stores, connect):
    blocks, everyone = made_up_chain("agree", 160), threading.Barrier(3, timeout=30)
    waited = set()

    def produce(index):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            everyone.wait()
        return memoryview(content(blocks[index]))

    assert len(connect(*addresses(stores)).write(blocks, produce).placed) == 160
    other = connect(*(address.replace("127.0.0.1", "localhost") for address in addresses(stores[::-1])))
    assert (write(other, blocks).written, read(other, blocks)) == ((), 160)
    assert sum(len(held_by(store, blocks)) for store in stores) == 160


def test_a_store_joins_at_no_cost_and_leaves_with_its_share(stores, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "REFRESH_S", 0.02)

    def list_only(some):
        (tmp_path / "new").write_text(" ".join(addresses(some)))
        (tmp_path / "new").replace(tmp_path / "stores")

    list_only(stores[:2])
    cluster, blocks = connect(f"@{tmp_path}/stores"), made_up_chain("joins", 160)
    write(cluster, blocks)
    list_only(stores)
    wait_for(lambda: len(cluster._members()) == 3)
    assert read(cluster, blocks) == 160
    moved = [blocks[index] for index in write(cluster, blocks).written]
    assert moved == held_by(stores[2], blocks) != []

    write(cluster, blocks := made_up_chain("leaves", 160))
    list_only(stores[1:])
    wait_for(lambda: len(cluster._members()) == 2)
    assert read(cluster, blocks) == 160 - len(held_by(stores[0], blocks)) < 160


def test_a_dead_store_costs_its_share_and_brings_it_back_on_another_port(stores, connect):
    cluster, blocks, later = connect(*addresses(stores)), made_up_chain("dies", 160), made_up_chain("later", 160)
    written = stores[0].status().disk_blocks_written
    write(cluster, blocks)
    share = len(held_by(stores[0], blocks))
    wait_for(lambda: stores[0].status().disk_blocks_written >= written + share)
    stores[0].kill()
    assert len(write(cluster, later).placed) == 160
    assert read(cluster, blocks) == 160 - share < 160
    stores[0].restart(port=0)
    assert read(connect(*addresses(stores)), blocks + later) == 320


def test_a_stopped_store_is_skipped_until_it_answers(stores, connect):
    cluster, blocks = connect(*addresses(stores)), made_up_chain("stops", 160)
    write(cluster, blocks)
    share = len(held_by(stores[1], blocks))
    stores[1].process.send_signal(signal.SIGSTOP)
    os.waitpid(stores[1].process.pid, os.WUNTRACED)
    try:
        assert read(cluster, blocks) == 160 - share < 160
        assert len(cluster._members()) == 2
        assert len(write(cluster, made_up_chain("meanwhile", 160)).placed) == 160
    finally:
        stores[1].process.send_signal(signal.SIGCONT)
    wait_for(lambda: read(cluster, blocks) == 160)
