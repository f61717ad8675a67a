"""Mooncake's transport, in its TCP mode. Its engine listens on every interface, so it gets a private network."""

import sys
from contextlib import closing

import pytest

from splitfire.config import MIB, Transport
from splitfire.errors import ConfigError
from splitfire.rpc import mooncake
from splitfire.rpc.store_cluster import StoreCluster
from support.network import private_network
from support.stack import COMMAND, MODEL, Stack, fetch, wait_for
from support.store import running_store

CLIENT = """
import sys
from dataclasses import replace
from splitfire.rpc.store_cluster import StoreCluster
from support.store import made_up_chain, read, write

cluster = StoreCluster([sys.argv[1]], sys.argv[2])
cluster.connect(60)
blocks = made_up_chain("small", 9) + made_up_chain("larger than a stage", 1, 17 << 20)
parts = [replace(block, ranges=((5, 100), (9000, block.block_bytes - 9000))) for block in blocks]
print(cluster.transport, len(write(cluster, blocks).written), read(cluster, blocks), read(cluster, parts), flush=True)
"""


@pytest.fixture
def network(tmp_path):
    pytest.importorskip("mooncake.engine", reason="needs splitfire[mooncake] and its libraries", exc_type=ImportError)
    with private_network(tmp_path) as network:
        yield network


def test_blocks_cross_between_hosts(network, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    near, far = network.add_host(), network.add_host()
    flags = (f"--host={far.address}", "--kv-transport=mooncake", "--kv-store-memory=32MiB")
    store = network.start(far, [*COMMAND, "kvstore", *flags], env={"SPLITFIRE_CLUSTER_TOKEN": "secret"})
    token = "from splitfire.config import Security; from splitfire.rpc import own; own.set_security(Security('secret'))"
    for transport, sent in (("mooncake", 10), ("grpc", 0)):
        client = network.start(near, [sys.executable, "-P", "-c", token + CLIENT, f"{far.address}:8103", transport])
        assert client.process.wait(120) == 0
        assert client.log().splitlines()[-1] == f"{transport} {sent} 10 10"
    assert "lets anyone read and write" in store.log()
    store.process.terminate()
    assert store.process.wait(30) == 0


def test_a_stack_hands_over_through_it(network):
    host = network.add_host()
    flags = (f"--host={host.address}", "--kv-transport=mooncake", "--kv-cache-memory=32MiB", "--kv-store-memory=32MiB")
    started = network.start(host, [*COMMAND, "serve", MODEL, *flags], env={"HF_HUB_OFFLINE": "1"})
    stack = Stack(started.process, started._log_path)
    wait_for(lambda: stack.service("decode")["transport"] == stack.service("prefill")["transport"] == "mooncake")
    assert fetch(f"{stack.url}/v1/completions", {"prompt": list(range(100, 200)), "max_tokens": 3})[0] == 200
    decode = stack.service("decode")
    assert (decode["kv_tokens_received"], decode["prompt_tokens_computed"]) == (100, 0)
    stack.process.terminate()
    assert stack.process.wait(60) == 0


def test_it_must_be_installed_and_the_store_must_opt_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with (
        running_store(memory_bytes=MIB) as store,
        closing(StoreCluster([store.address], Transport.MOONCAKE)) as cluster,
    ):
        with pytest.raises(ConfigError, match=r"install splitfire\[mooncake\]"):
            cluster.connect(30)
        monkeypatch.setattr(mooncake, "engine_type", lambda: None)
        with pytest.raises(ConfigError, match="was not started with --kv-transport mooncake"):
            cluster.connect(30)
