"""A real KV store in a process of its own."""

import json
import os
import random
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from splitfire.config import MIB, Transport
from splitfire.kv.client.store_client import BlockSlice, StoreClient
from splitfire.kv.client.stripes import stripe_start
from splitfire.rpc.channels import channel
from splitfire.v1 import kvstore_pb2, kvstore_pb2_grpc, status_pb2, status_pb2_grpc
from support.stack import wait_for

FORMAT_1 = Path(__file__).parents[1] / "kvstore/format_1"
_MAIN = """
from splitfire import host
from splitfire.config import StoreConfig
from splitfire.services.kvstore.main import run
host.exit_with_parent({parent})
run(StoreConfig(**{settings!r}))
"""


def made_up_chain(name, count, size_bytes=10_000):
    keys = [random.Random(f"{name} {index}").randbytes(32) for index in range(count)]
    return [BlockSlice(key, size_bytes, ((0, size_bytes),), keys[stripe_start(at)]) for at, key in enumerate(keys)]


def content(block):
    whole = random.Random(block.key).randbytes(block.block_bytes)
    return b"".join(whole[offset : offset + length] for offset, length in block.ranges)


def write(client, blocks):
    return client.write(blocks, lambda index: memoryview(content(blocks[index])))


def read(client, blocks):
    """How many were found. Each must have the right bytes."""
    copies = {}
    count = client.read(blocks, lambda index, data: copies.setdefault(index, data) is data)
    assert [bytes(data) for data in copies.values()] == [content(blocks[index]) for index in copies]
    assert count == len(copies)
    return count


class Store:
    def __init__(self, prefix=(), **settings):
        self.prefix = prefix  # a command that runs the store's
        self._settings = {"memory_bytes": 128 * MIB, **settings}
        self._placeholder = None
        self._start()

    def _start(self):
        self.process = subprocess.Popen(
            [*self.prefix, sys.executable, "-P", "-c", _MAIN.format(parent=os.getpid(), settings=self._settings)],
            env={**os.environ, "SPLITFIRE_LOG_FORMAT": "json"},
            stderr=subprocess.PIPE,
            text=True,
        )
        self.start_log = ""
        while '"ready"' not in (line := self.process.stderr.readline()):
            assert line, self.start_log
            self.start_log += line
        self.address = json.loads(line)["address"]
        self._settings["port"] = int(self.address.rpartition(":")[2])
        self.channel = channel(self.address)
        self.stub = kvstore_pb2_grpc.KvStoreServiceStub(self.channel)

    def kill(self):
        """Keeps the port, refusing connections, so that no other program takes it."""
        self.process.kill()
        self.process.communicate()
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", self._settings["port"]))

    def restart(self, **settings):
        self._settings |= settings
        self.channel.close()
        self._placeholder.close()
        self._start()

    def close(self):
        self.channel.close()
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()
        if self._placeholder:
            self._placeholder.close()

    def status(self):
        stub = status_pb2_grpc.StatusServiceStub(self.channel)
        return stub.GetStatus(status_pb2.GetStatusRequest(), timeout=30, wait_for_ready=True).services[0]

    def erase(self):
        self.stub.Erase(kvstore_pb2.EraseRequest(), timeout=30, wait_for_ready=True)

    def lookup(self, blocks):
        request = kvstore_pb2.LookupRequest(keys=[block.key for block in blocks])
        return self.stub.Lookup(request, timeout=30, wait_for_ready=True).found


@contextmanager
def running_store(**settings):
    store = Store(**settings)
    try:
        yield store
    finally:
        store.close()


@contextmanager
def store_on(folder, **settings):
    with (
        running_store(**{"memory_bytes": 8 * MIB, "disk_folder": str(folder)} | settings) as store,
        closing(StoreClient(store.address, Transport.SHM)) as client,
    ):
        yield store, client


def save(store, client, blocks):
    total = store.status().disk_blocks_written + len(blocks)
    assert len(write(client, blocks).written) == len(blocks)
    wait_for(lambda: store.status().disk_blocks_written == total)


def revive(store, client, **settings):
    store.restart(**settings)
    assert client.connect(30)


def file_of(folder, block):
    [path] = folder.glob(f"*/*/{block.key.hex()}")
    return path
