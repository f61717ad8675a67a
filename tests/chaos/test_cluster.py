"""Services on hosts of their own, which find each other by name: partitions, and an upgrade under load."""

import itertools
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest

from support.network import Host, private_network
from support.stack import COMMAND, START_LIMIT_S, Command, fetch, wait_for
from support.traffic import PATIENCE_S, Refused, Traffic, seeded_requests, stream

pytestmark = pytest.mark.full

ROLES = ("gateway", "gateway", "prefill", "decode", "decode", "kvstore")
REQUESTS = seeded_requests(8, seed=2)
AT_ONCE = 6
SETTINGS = {
    "SPLITFIRE_HOST": "0.0.0.0",
    "SPLITFIRE_PREFILL": "prefill:8101",
    "SPLITFIRE_DECODE": "decode:8102",
    "SPLITFIRE_KVSTORE": "kvstore:8103",
    "SPLITFIRE_CLUSTER_TOKEN": "only-for-this-test",
    "SPLITFIRE_KV_CACHE_MEMORY": "64MiB",
    "SPLITFIRE_KV_STORE_MEMORY": "128MiB",
    "SPLITFIRE_THREADS": "1",
}


@dataclass(frozen=True)
class Member:
    role: str
    host: Host
    command: Command

    @property
    def url(self):
        return f"http://{self.host.address}:8000"


class Cluster:
    def __init__(self, network, model_folder):
        self.network, self.members = network, []
        self._settings = SETTINGS | {"SPLITFIRE_MODEL": str(model_folder)}
        self._turns = itertools.count()

    def of(self, role):
        return [member for member in self.members if member.role == role]

    def start(self, role):
        """Decode workers hardly drain, so that their streams must move."""
        settings = self._settings | {"SPLITFIRE_DRAIN_TIMEOUT": "0.05" if role == "decode" else "200"}
        host = self.network.add_host()
        self.members.append(member := Member(role, host, self.network.start(host, [*COMMAND, role], settings)))
        self._publish(role)
        return member

    def retire(self, member):
        """As Kubernetes does, with the signal ahead of the news."""
        member.command.process.terminate()
        self.members = [other for other in self.members if other is not member]
        self._publish(member.role)

    def view(self, gateway):
        """What a gateway knows of each host."""
        with suppress(ConnectionError):
            own, *others = json.loads(fetch(f"{gateway.url}/status")[1])["services"]
            return {gateway.host.address: own} | {other["address"].partition(":")[0]: other for other in others}
        return {}

    def count(self, member, counter):
        return self.view(member if member.role == "gateway" else self.of("gateway")[0])[member.host.address][counter]

    def total(self, role, counter):
        return sum(self.count(member, counter) for member in self.of(role))

    def is_whole(self):
        """Each gateway has every inner service ready, and has forgotten all others."""
        inner = [member for member in self.members if member.role != "gateway"]
        return all(
            {address: entry["state"] for address, entry in self.view(gateway).items()}
            == {member.host.address: "ready" for member in (gateway, *inner)}
            for gateway in self.of("gateway")
        )

    def balance(self, request):
        """Like a load balancer: ready gateways in turn, and another only if one refuses before it has answered."""

        def attempt():
            gateways = self.of("gateway")
            gateway = gateways[next(self._turns) % len(gateways)]
            with suppress(ConnectionError, Refused):
                if fetch(f"{gateway.url}/health")[0] == 200:
                    return [stream(gateway.url, request)]

        return wait_for(attempt, PATIENCE_S)[0]

    def _publish(self, role):
        self.network.name(role, *(member.host for member in self.of(role)))


@pytest.fixture(scope="module")
def cluster(model_folder, tmp_path_factory):
    with private_network(tmp_path_factory.mktemp("cluster")) as network:
        cluster = Cluster(network, model_folder)
        for role in ROLES:
            cluster.start(role)
        wait_for(cluster.is_whole, START_LIMIT_S)
        yield cluster


@pytest.fixture(scope="module")
def calm_texts(cluster):
    with Traffic(cluster.balance, REQUESTS, AT_ONCE) as calm:
        pass
    return set(calm.texts)


def wait_for_a_handover(cluster, traffic):
    """KV goes from prefill through the store to decode again."""
    counters = (("prefill", "kv_tokens_sent"), ("decode", "kv_tokens_received"))
    before = [cluster.total(*counter) for counter in counters]
    traffic.wait_for(lambda: all(cluster.total(*counter) > old for counter, old in zip(counters, before, strict=True)))


@pytest.mark.timeout(600)
def test_a_partition_loses_nothing(cluster, calm_texts):
    gateway = cluster.of("gateway")[0]
    with Traffic(partial(stream, gateway.url), REQUESTS, AT_ONCE, endless=True) as traffic:
        for role in ("decode", "kvstore", "prefill"):
            member, failovers = cluster.of(role)[0], cluster.count(gateway, "failovers")
            traffic.wait_for_completions(1)
            cluster.network.cut(member.host)
            if role != "kvstore":  # until it is missed, a silent worker is still sent jobs
                traffic.wait_for(lambda before=failovers: cluster.count(gateway, "failovers") > before)
            traffic.wait_for_completions(AT_ONCE + 1)  # so at least one began and ended without it
            assert cluster.count(member, "state") == "unreachable"
            cluster.network.mend(member.host)
            traffic.wait_for(cluster.is_whole)
            wait_for_a_handover(cluster, traffic)
    assert set(traffic.texts) == calm_texts
    wait_for(lambda: not any(entry["requests"] or entry["blocks_in_use"] for entry in cluster.view(gateway).values()))


@pytest.mark.timeout(600)
def test_replacing_every_service_in_turn_loses_nothing(cluster, calm_texts):
    failovers = cluster.total("gateway", "failovers")
    with Traffic(cluster.balance, REQUESTS, AT_ONCE, endless=True) as traffic:
        for old in reversed(cluster.members):
            if old is cluster.of("gateway")[-1]:  # its counters are about to go
                assert cluster.total("gateway", "failovers") > failovers
            cluster.start(old.role)
            traffic.wait_for(cluster.is_whole)
            if old.role in ("gateway", "decode"):
                traffic.wait_for(lambda old=old: cluster.count(old, "requests"))
            cluster.retire(old)
            assert old.command.process.wait(PATIENCE_S) == 0
        traffic.wait_for(cluster.is_whole)
        wait_for_a_handover(cluster, traffic)
        traffic.wait_for(lambda: cluster.total("kvstore", "blocks_cached"))
    assert set(traffic.texts) == calm_texts
