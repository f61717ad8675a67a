"""SIGTERM to a gateway that has a stream open, beside a second gateway."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from support.fake_worker import FakeWorker, gateway_for
from support.floods import head_of, socket_to, status_on
from support.stack import connect, wait_for

SHORT = GenerateRequest(token_ids=[5], sampling={"max_tokens": 1})
BODY = json.dumps({"prompt": [5], "max_tokens": 1}).encode()


@pytest.fixture
def leaving():
    with FakeWorker() as worker, gateway_for(worker, flags=("--drain-timeout", "120")) as gateway:
        worker.script = [5]
        yield gateway, worker


def post(link):
    link.request("POST", "/v1/completions", BODY)
    response = link.getresponse()
    response.read()
    return response.status, response.getheader("connection")


def test_no_call_fails_and_clients_are_sent_elsewhere(leaving, gateway, worker):
    old, old_worker = leaving
    with (
        grpc.insecure_channel(f"ipv4:{old.grpc_address},{gateway.grpc_address}") as channel,  # with no retry policy
        connect(old.url) as kept_alive,
        ThreadPoolExecutor(4) as threads,
    ):
        stub = GatewayServiceStub(channel)
        stream = stub.Generate(GenerateRequest(token_ids=[5], sampling={"max_tokens": 2}))
        next(stream)
        assert old_worker.running and post(kept_alive) == (200, None)

        def call_until_moved():
            while len(worker.submitted) < 20:
                assert len(list(stub.Generate(SHORT))) == 1

        callers = [threads.submit(call_until_moved) for _ in range(4)]
        wait_for(lambda: len(old_worker.submitted) > 20)
        old.process.terminate()
        wait_for(lambda: old.health() == 503)
        assert post(kept_alive) == (200, "close")
        for caller in callers:
            caller.result()

        old_worker.script = [5, 6]
        assert [response.token_ids for response in stream] == [[6]]
    assert old.process.wait(30) == 0


def test_a_request_that_is_still_arriving_is_waited_for(leaving):
    old, _ = leaving
    with socket_to(old.url) as link:
        link.sendall(head_of("/v1/completions", len(BODY)) + BODY[:5])
        assert old.health() == 200
        old.process.terminate()
        wait_for(lambda: old.health() == 503)
        link.sendall(BODY[5:])
        assert status_on(link) == 200
    assert old.process.wait(30) == 0


def test_new_connections_are_served_while_a_load_balancer_notices(leaving):
    old, _ = leaving

    def answer():
        with connect(old.url) as link:
            return post(link)

    assert answer() == (200, None)
    old.process.terminate()
    wait_for(lambda: answer() == (200, "close"))
    assert [answer() for _ in range(20)] == [(200, "close")] * 20
    assert old.process.wait(30) == 0
