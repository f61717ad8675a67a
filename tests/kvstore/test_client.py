"""The client against a real store, over both transports."""

import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from structlog.testing import capture_logs

from splitfire.config import GIB, MIB, Transport
from splitfire.errors import ConfigError
from splitfire.kv.client import arena, store_client
from splitfire.kv.client.store_client import BlockSlice, StoreClient, WriteResult
from splitfire.services.kvstore.main import arena_bytes
from splitfire.v1 import kvstore_pb2 as pb
from support.store import content, read, running_store, write


@pytest.fixture(scope="module")
def shared_store():
    with running_store() as store:
        yield store


@pytest.fixture
def store(shared_store):
    yield shared_store
    status = shared_store.status()
    assert (status.requests, status.blocks_in_use) == (0, 0)


@pytest.fixture(params=[Transport.SHM, Transport.GRPC])
def connect(request):
    clients = []

    def connect(store):
        clients.append(client := StoreClient(store.address, request.param))
        assert client.connect(30)
        assert client.transport == request.param
        return client

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def chain(request):
    rng = random.Random(request.node.name)
    return lambda *sizes: [BlockSlice(rng.randbytes(32), size, ((0, size),)) for size in sizes]


def result(placed, written):
    return WriteResult(tuple(range(placed)), written)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_blocks_of_any_size_come_back_and_are_sent_once(store, connect, chain):
    client = connect(store)
    blocks = chain(1, 65536, 65537, MIB, 1_310_720, 33 * MIB + 5, *[100] * 300)
    assert read(client, blocks) == 0
    assert write(client, blocks[:2]) == result(2, (0, 1))
    assert write(client, blocks) == result(len(blocks), tuple(range(2, len(blocks))))
    assert client.write(blocks, lambda index: pytest.fail("sent twice")) == result(len(blocks), ())
    assert read(connect(store), chain(5) + blocks[1:] + chain(5) + blocks[:1]) == store.lookup(blocks) == len(blocks)


def test_a_block_appears_when_two_writers_have_written_their_ranges(store, connect, chain):
    blocks = chain(3 * MIB)
    outer = [replace(blocks[0], ranges=((2 * MIB + 1, MIB - 1), (0, 1000)))]
    inner = [replace(blocks[0], ranges=((1000, 2 * MIB - 999),))]
    first, second = connect(store), connect(store)
    assert write(first, outer) == result(1, (0,))
    assert write(first, outer) == result(1, ())
    assert store.lookup(blocks) == read(first, outer) == 0
    assert write(second, inner) == result(1, (0,))
    assert read(first, [*blocks, replace(blocks[0], ranges=((900, 200), (5, 1), (MIB, MIB + 9)))]) == 2


def test_writers_race_on_one_key(store, connect, chain):
    blocks, client = chain(200_000), connect(store)
    both_reserved = threading.Barrier(2, timeout=30)

    def produce(index):
        both_reserved.wait()
        return memoryview(content(blocks[index]))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: client.write(blocks, produce), range(2))) == [result(1, (0,))] * 2
    assert read(client, blocks) == 1


def test_a_producer_may_reuse_its_buffer(store, connect, chain):
    blocks, client, buffer = chain(*[1000] * 20), connect(store), memoryview(bytearray(1000))

    def produce(index):
        buffer[:] = content(blocks[index])
        return buffer

    assert len(client.write(blocks, produce).placed) == read(client, blocks) == 20


def test_a_bad_block_is_dropped_and_can_be_written_again(store, connect, chain):
    blocks, client = chain(10, 20, 30), connect(store)
    write(client, blocks)
    assert client.read(blocks, lambda index, data: index != 1) == 2
    assert store.lookup(blocks) == 1
    assert write(client, blocks) == result(3, (1,))
    assert read(client, blocks) == 3


def test_a_callback_that_fails_leaves_no_lease_and_no_block(store, connect, chain):
    blocks, client = chain(10, 20), connect(store)

    def cancel(*_):
        assert store.status().blocks_in_use == 2
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.write(blocks, cancel)
    with pytest.raises(ValueError, match="block 0 has 1 bytes, not 10"):
        client.write(blocks, lambda index: memoryview(b"x"))
    assert store.lookup(blocks) == 0
    write(client, blocks)
    with pytest.raises(KeyboardInterrupt):
        client.read(blocks, cancel)
    assert read(client, blocks) == 2


def test_a_small_store_keeps_the_head_of_a_chain(connect, chain, monkeypatch):
    monkeypatch.setattr(store_client, "_BATCH_BLOCKS", 3)
    with running_store(memory_bytes=8 * MIB) as store:
        client, long, short = connect(store), chain(*[MIB] * 12), chain(MIB, 2 * MIB)
        assert write(client, long) == result(8, tuple(range(8)))
        assert write(client, chain(9 * MIB)) == result(0, ())
        assert read(client, long) == 8
        assert len(write(client, short).placed) == 2
        assert (read(client, long), read(client, short)) == (5, 2)
        status = store.status()
        assert (status.role, status.blocks_cached, status.kv_bytes) == ("kvstore", 7, 8 * MIB)


def test_a_writer_that_outlives_its_lease_does_no_harm(connect, chain):
    with running_store(memory_bytes=65536, lease_s=1) as store:
        client, late, newer = connect(store), chain(65536), chain(65536)

        def produce(index):
            wait_until(lambda: store.status().blocks_in_use == 0)
            assert len(write(client, newer).placed) == 1  # into the same room
            return memoryview(content(late[index]))

        assert client.write(late, produce) == result(0, ())
        assert (read(client, late), read(client, newer)) == (0, 1)


def open_arenas():
    return sum("splitfire-kv" in str(link.resolve()) for link in Path("/proc/self/fd").glob("*"))


def test_a_dead_store_is_a_miss_and_a_restarted_one_is_found(connect, chain, monkeypatch):
    monkeypatch.setattr(store_client, "_CALL_TIMEOUT_S", 3600)  # so a miss that waited for it would hang the test
    with running_store() as store:
        arenas_before = open_arenas()
        client, idle, blocks = connect(store), connect(store), chain(10, 20)
        assert len(write(client, blocks).placed) == 2
        store.kill()
        with capture_logs() as lines:
            assert (read(client, blocks), write(client, blocks)) == (0, result(0, ()))
        assert len(lines) == 1
        assert open_arenas() <= arenas_before + 1  # only the idle client's
        assert not client.connect(0.1)

        store.restart()
        wait_until(lambda: len(write(client, blocks[::-1]).placed) == 2)
        wait_until(lambda: read(idle, blocks) == 2)  # it never saw the store down


def test_a_frozen_store_is_a_miss_and_is_then_left_alone(connect, chain, monkeypatch):
    with running_store() as store:
        client, blocks = connect(store), chain(10)
        write(client, blocks)
        store.process.send_signal(signal.SIGSTOP)
        os.waitpid(store.process.pid, os.WUNTRACED)
        with monkeypatch.context() as patch:
            patch.setattr(store_client, "_CALL_TIMEOUT_S", 0.1)
            patch.setattr(store_client, "_REST_S", 1)
            assert read(client, blocks) == 0
        store.process.send_signal(signal.SIGCONT)
        assert read(client, blocks) == 0
        wait_until(lambda: read(client, blocks) == 1)


def test_a_closed_client_misses(store, connect, chain):
    blocks, client = chain(10), connect(store)
    write(client, blocks)
    client.close()
    assert (read(client, blocks), write(client, blocks), client.connect(1)) == (0, result(0, ()), False)


@pytest.fixture(params=["No such file", "another user", "another store"])
def unreachable_memory(request, monkeypatch, tmp_path_factory):
    """Gives the cause that the client should name."""
    if request.param == "another user":
        uid = os.geteuid()
        monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
        yield request.param
        return
    path = str(tmp_path_factory.mktemp("s") / "s")
    monkeypatch.setattr(arena, "socket_address", lambda arena_id: path)
    if request.param == "No such file":
        yield request.param
        return

    def answer_twice():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(arena.TICKET_BYTES)
                arena.Arena(b"other", os.open(os.devnull, os.O_RDWR)).send(connection, arena._ticket(b"other"))

    with socket.create_server(path, family=socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        answered = pool.submit(answer_twice)
        yield request.param
        answered.result()


def test_memory_out_of_reach_means_grpc_unless_shm_was_demanded(store, chain, unreachable_memory):
    blocks = chain(10)
    with closing(StoreClient(store.address, Transport.AUTO)) as client:
        assert len(write(client, blocks).placed) == read(client, blocks) == 1
        assert client.transport == "grpc"
    with closing(StoreClient(store.address, Transport.SHM)) as client, pytest.raises(ConfigError) as refusal:
        client.connect(30)
    assert store.address in str(refusal.value)
    assert unreachable_memory in str(refusal.value)


def test_the_transports_share_one_store(store, chain):
    blocks = chain(MIB + 1, 7)
    with closing(StoreClient(store.address, Transport.AUTO)) as near:
        assert len(write(near, blocks).placed) == 2
        assert near.transport == "shm"
    with closing(StoreClient(store.address, Transport.GRPC)) as far:
        assert read(far, blocks) == 2


def test_memory_is_not_sent_to_another_user(monkeypatch):
    uid = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(PermissionError):
        arena.Arena(b"id", os.open(os.devnull, os.O_RDWR)).send(ours, arena._ticket(b"id"))


def test_bad_calls_are_refused_by_name(store):
    def refused(method, request, text, code=grpc.StatusCode.INVALID_ARGUMENT):
        with pytest.raises(grpc.RpcError) as error:
            method(request, timeout=30)
        assert (error.value.code(), text in error.value.details()) == (code, True)

    def reserve(key=b"bad calls", offset=0, length=8):
        ranges = [pb.ByteRange(offset=offset, length=length)]
        return pb.ReserveRequest(blocks=[pb.BlockPart(key=key, block_bytes=8, ranges=ranges)])

    stub = store.stub
    refused(stub.Reserve, reserve(key=b""), "a key has 0 bytes")
    refused(stub.Reserve, reserve(offset=1), "8 bytes at 1")
    refused(stub.Reserve, reserve(length=0), "0 bytes at 0")
    lease_id = stub.Reserve(reserve()).grant.lease_id
    refused(stub.Put, iter([pb.PutRequest(lease_id=lease_id, offset=8, data=b"x")]), "not reserved")
    refused(stub.Put, iter([pb.PutRequest(lease_id=lease_id, block=1, data=b"x")]), "not reserved")
    refused(lambda request, timeout: list(stub.Get(request)), pb.GetRequest(lease_id=lease_id), "for writing")
    refused(stub.Release, pb.ReleaseRequest(lease_id=lease_id, written=2), "only 1 blocks")
    assert stub.Release(pb.ReleaseRequest(lease_id=lease_id)).stored == 0
    refused(stub.Release, pb.ReleaseRequest(lease_id=lease_id, written=1), "expired", grpc.StatusCode.NOT_FOUND)


def test_sigterm_ends_the_store_in_silence():
    with running_store() as store:
        assert store.status().pid == store.process.pid
        store.process.terminate()
        assert (store.process.wait(30), store.process.stderr.read()) == (0, "")


def test_the_arena_is_sized_from_the_available_memory():
    assert arena_bytes(None, 100 * GIB) == 2 * GIB
    assert arena_bytes(None, 10 * GIB) == arena_bytes(GIB, 2 * GIB) == GIB
    with pytest.raises(ConfigError, match="is 4,096 MiB, but only 1,024 MiB"):
        arena_bytes(4 * GIB, GIB)
    with pytest.raises(ConfigError, match="is 5 bytes, but the least is 64 KiB"):
        arena_bytes(5, GIB)
