"""Mooncake's transport, in its TCP mode. Its engine listens on every interface, so it gets a private network."""

import sys
from contextlib import closing
from functools import partial

import pytest

from splitfire.config import MIB, Transport
from splitfire.errors import ConfigError
from splitfire.kv.client import mooncake
from splitfire.kv.client.store_cluster import StoreCluster
from support.network import private_network
from support.stack import COMMAND, MODEL, Stack, fetch, wait_for
from support.store import running_store

CLIENT = """
import sys
from dataclasses import replace
from pathlib import Path
from splitfire.config import Security
from splitfire.process import credentials
from splitfire.kv.client.store_cluster import StoreCluster
from support.stack import wait_for
from support.store import made_up_chain, read, write

credentials.set_security(Security("secret"))
cluster, plain = (StoreCluster([sys.argv[1]], transport) for transport in ("mooncake", "grpc"))
assert cluster.connect(60) and plain.connect(60)
blocks = made_up_chain("small", 9) + made_up_chain("larger than a stage", 1, 17 << 20)
parts = [replace(block, ranges=((5, 100), (9000, block.block_bytes - 9000))) for block in blocks]
print(cluster.transport, len(write(cluster, blocks).written), read(cluster, parts), read(plain, blocks), flush=True)

def die_under_the_read(index, data):
    print("reading", flush=True)
    return wait_for(Path("killed").exists)

print("cut short at", cluster.read(blocks, die_under_the_read), flush=True)
for life in range(int(sys.argv[2])):
    wait_for(Path(f"life {life}").exists, 120)
    wait_for(lambda: write(cluster, blocks[:9]).written)
    print("life", life, cluster.transport, read(cluster, blocks[:9]), flush=True)
"""


@pytest.fixture
def network(tmp_path):
    pytest.importorskip("mooncake.engine", reason="needs splitfire[mooncake] and its libraries", exc_type=ImportError)
    with private_network(tmp_path) as network:
        yield network


def test_blocks_cross_between_hosts_and_again_after_the_store_is_killed(network, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    near, far = network.add_host(), network.add_host()
    # The engine remembers a peer by its port. With so few, and each free again at once, one must come round again.
    ports = lives = 3
    env = {"SPLITFIRE_CLUSTER_TOKEN": "secret", "MC_MIN_RPC_PORT": "15100", "MC_MAX_RPC_PORT": str(15099 + ports)}
    assert network.start(far, ["sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets"]).process.wait() == 0
    flags = (f"--host={far.address}", "--kv-transport=mooncake", "--kv-store-memory=32MiB")
    start_store = partial(network.start, far, [*COMMAND, "kvstore", *flags], env)
    store = start_store()
    client = network.start(near, [sys.executable, "-P", "-c", CLIENT, f"{far.address}:8103", str(lives)])

    def expect(line):
        wait_for(lambda: line in client.log() or client.process.poll() is not None, 120)
        assert line in client.log()

    expect("mooncake 10 10 10\nreading\n")
    assert "lets anyone read and write" in store.log()
    for life in range(lives):
        store.process.kill()
        store.process.wait()
        (tmp_path / "killed").touch()
        expect("cut short at 1\n")
        store = start_store()
        wait_for(lambda store=store: "ready" in store.log())
        (tmp_path / f"life {life}").touch()
        expect(f"life {life} mooncake 9")
    store.process.terminate()
    assert (client.process.wait(30), store.process.wait(30)) == (0, 0)


@pytest.mark.full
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
