"""Services that must not work together: both sides say why, and a worker that nobody can use is not ready."""

import json
import shutil
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitfire.rpc.channels import PROTOCOL_VERSION
from splitfire.v1 import kvstore_pb2, kvstore_pb2_grpc, worker_pb2, worker_pb2_grpc
from support.cluster import FULL, SMALL_POOL, address_of, logged
from support.fake_worker import FakeStore, FakeWorker, gateway_for
from support.models import servable_model
from support.stack import running, wait_for

SIGNED = [("authorization", "Bearer token")]
NEWER = PROTOCOL_VERSION + 1
NEWER_METADATA = [("splitfire-protocol", str(NEWER))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return servable_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _one_token(monkeypatch):
    monkeypatch.setenv("SPLITFIRE_CLUSTER_TOKEN", "token")


@pytest.fixture
def decode(model):
    with running("decode", str(model), "--port=0", "--kvstore=none", SMALL_POOL) as worker:
        worker.role, worker.address = "decode", address_of(worker)
        yield worker


def is_ready(service):
    with grpc.insecure_channel(service.address) as channel:
        return HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def state_of(gateway, index=1):
    def settled():
        states = [service["state"] for service in gateway.services()]
        return len(states) > index and states[index] != "starting" and states[index]

    return wait_for(settled)


def test_a_gateway_whose_tokeniser_swaps_two_ids_refuses_the_worker(model, decode, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w7": 8, "w8": 7}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert is_ready(decode)
    with gateway_for(decode, model=other, wait=False) as refusing:
        assert "refused: its tokeniser" in state_of(refusing)
        assert refusing.health() == 503
        wait_for(lambda: not is_ready(decode))
        logged(decode, "a gateway cannot use this worker.*tokeniser")
        with gateway_for(decode, model=model):
            wait_for(lambda: is_ready(decode))
        wait_for(lambda: not is_ready(decode))
        assert decode.log().count("cannot use this worker") == 1
    if FULL:  # the refusal lapses
        wait_for(lambda: is_ready(decode))


@pytest.mark.full
def test_a_worker_with_other_weights_is_not_ready(model, decode, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    listing = tmp_path / "workers"
    listing.write_text(decode.address)
    with (
        running("decode", str(other), "--port=0", "--kvstore=none", SMALL_POOL) as newer,
        gateway_for(SimpleNamespace(role="decode", address=f"@{listing}"), model=model),
    ):
        newer.address = address_of(newer)
        listing.write_text(f"{decode.address} {newer.address}")
        wait_for(lambda: not is_ready(newer))
        logged(newer, "differs from the first decode worker in weights")
        assert is_ready(decode)


def test_a_worker_and_a_store_refuse_a_caller_of_another_protocol_version(decode):
    with running("kvstore", "--port=0", "--kv-store-memory=1MiB") as store:
        calls = [
            (decode, lambda channel: worker_pb2_grpc.WorkerServiceStub(channel).Describe, worker_pb2.DescribeRequest()),
            (store, lambda channel: kvstore_pb2_grpc.KvStoreServiceStub(channel).Lookup, kvstore_pb2.LookupRequest()),
        ]
        for service, method, request in calls:
            with grpc.insecure_channel(address_of(service)) as channel:
                for metadata, version in ((), 1), (NEWER_METADATA, NEWER):
                    said = f"version {version} of the inner protocol.* version {PROTOCOL_VERSION}.*second stack"
                    with pytest.raises(grpc.RpcError, match=said):
                        method(channel)(request, metadata=[*SIGNED, *metadata])
            logged(service, "version 1 of the inner protocol")
    wait_for(lambda: not is_ready(decode))


def test_a_gateway_refuses_services_of_another_protocol_version():
    with FakeWorker() as worker, FakeStore() as store:
        worker.protocol, store.protocol = [], NEWER_METADATA
        with gateway_for(worker, store, wait=False) as gateway:
            assert state_of(gateway, 1).startswith("refused: the decode service speaks version 1 of the inner protocol")
            assert state_of(gateway, 2).startswith(f"refused: the kvstore service speaks version {NEWER}")


@pytest.mark.full
def test_a_worker_does_not_start_on_a_store_of_another_protocol_version(model):
    class OlderStore(FakeStore):
        def GetArena(self, request, context):
            return kvstore_pb2.GetArenaResponse(arena_id=b"id")

    with OlderStore() as store:
        store.protocol = []
        with running("decode", str(model), "--port=0", f"--kvstore={store.address}", SMALL_POOL) as worker:
            assert worker.process.wait(60) == 1
            said = f"the KV store speaks version 1 of the inner protocol, and this worker version {PROTOCOL_VERSION}"
            assert said in worker.log()
