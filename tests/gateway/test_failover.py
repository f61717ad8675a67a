"""A real gateway, real workers around a fake runner and a real store, while they are killed, stopped and drained."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest

from splitfire.engine.sampler import SamplingParams
from splitfire.v1.gateway_pb2 import GenerateRequest
from splitfire.v1.gateway_pb2_grpc import GatewayServiceStub
from splitfire.v1.sampling_pb2 import Sampling
from support.engine_rig import prompt
from support.fake_runner import expected_reply
from support.fake_worker import gateway_for
from support.faulty_worker import HANGS, KILLS, faulty_workers, steps_held, wait_until_ready
from support.stack import wait_for
from support.store import running_store

SETTINGS = {"seed": 7, "temperature": 0.7}


class Answer:
    def __init__(self, stub, token_ids, max_tokens, timeout_s=120):
        sampling = Sampling(max_tokens=max_tokens, ignore_eos=True, **SETTINGS)
        self.call = stub.Generate(GenerateRequest(token_ids=token_ids, sampling=sampling), timeout=timeout_s)
        self._prompt, self._max_tokens, self._tokens = token_ids, max_tokens, []

    def read(self, tokens):
        self._tokens += [next(self.call).token_ids[0] for _ in range(tokens)]
        return self

    def check(self):
        self._tokens += [token for message in self.call for token in message.token_ids]
        params = SamplingParams(**SETTINGS)
        assert self._tokens == expected_reply(self._prompt, len(self._prompt), params, self._max_tokens)


@contextmanager
def cluster(folder, workers, flags=(), **settings):
    with running_store() as store, faulty_workers(folder, store) as start:
        started = [start(**settings) for _ in range(workers)]
        listing = folder / "decode.txt"
        listing.write_text("\n".join(worker.address for worker in started))
        places = (
            SimpleNamespace(role="decode", address=f"@{listing}"),
            SimpleNamespace(role="kvstore", address=store.address),
        )
        with gateway_for(*places, flags=flags) as gateway, grpc.insecure_channel(gateway.grpc_address) as channel:
            wait_until_ready(gateway, workers)
            stub = GatewayServiceStub(channel)
            yield SimpleNamespace(
                store=store, start=start, workers=started, listing=listing, gateway=gateway, stub=stub
            )
            assert "Traceback" not in gateway.log()


@contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def own(gateway):
    return gateway.services()[0]


def test_a_stream_outlives_kills_stops_and_a_drain(tmp_path):
    with cluster(tmp_path, 2, drain_timeout_s=0) as it:
        first, second = it.workers
        answer = Answer(it.stub, prompt(300, 1), 600).read(1)
        with steps_held(tmp_path):
            wait_for(lambda: first.status().kv_tokens_sent >= 288)
            first.process.kill()
            wait_for(lambda: second.status().kv_tokens_received >= 288)
            first.process.wait()
            first = it.start(first.port, drain_timeout_s=0)
            wait_until_ready(it.gateway, 2)

            with stopped(it.store.process), stopped(second.process):
                wait_for(lambda: first.status().requests and it.gateway.log().count("service silent") >= 2)
                assert it.gateway.health() == 200
            wait_for(lambda: all(service["state"] == "ready" for service in it.gateway.services()))

            first.process.terminate()
            assert first.process.wait(30) == 0
        answer.check()
        second.wait_until_empty()
        assert second.status().prompt_tokens_computed <= 2 * (300 - 288)
        counters = own(it.gateway)
        assert (counters["failovers"], counters["prompt_tokens"], counters["requests"]) == (3, 300, 0)


def test_workers_join_and_leave_by_the_list_and_finish_their_work(tmp_path):
    with cluster(tmp_path, 1, flags=("--drain-timeout", "60")) as it:
        (old,), new = it.workers, it.start()
        with steps_held(tmp_path):
            on_old = Answer(it.stub, prompt(40, 1), 20)
            wait_for(lambda: old.status().requests)
            it.listing.write_text(f"# replaced\n{new.address}\n")
            wait_for(lambda: [each["state"] for each in it.gateway.services()[1:3]] == ["draining", "ready"])
            on_new = Answer(it.stub, prompt(40, 2), 20)
            wait_for(lambda: new.status().requests)
            new.process.terminate()
            wait_for(lambda: it.gateway.health() == 503)
            assert new.status().state == "draining"
            waiting = Answer(it.stub, prompt(40, 3), 20)
            wait_for(lambda: own(it.gateway)["queued_requests"] == 3)
        on_old.check()
        on_new.check()
        assert new.process.wait(30) == 0
        wait_for(lambda: old.address not in [each["address"] for each in it.gateway.services()])
        it.start(new.port)
        waiting.check()
        assert own(it.gateway)["failovers"] == 0

        with steps_held(tmp_path):
            last = Answer(it.stub, prompt(40, 4), 20)
            wait_for(lambda: own(it.gateway)["requests"])
            it.gateway.process.terminate()
            wait_for(lambda: own(it.gateway)["state"] == "draining")
            assert it.gateway.health() == 503
        last.check()
        assert it.gateway.process.wait(30) == 0


@pytest.mark.full
def test_a_poisonous_request_fails_and_its_neighbours_survive(tmp_path):
    with cluster(tmp_path, 1) as it, ThreadPoolExecutor(1) as pool:
        deaths, done = [], threading.Event()

        def supervise(worker):
            while not done.wait(0.02):
                if worker.process.poll() is not None:
                    deaths.append(worker)
                    worker = it.start(worker.port)

        with steps_held(tmp_path):
            before = Answer(it.stub, prompt(40, 1), 200)
            wait_for(lambda: it.workers[0].status().requests)
            poison = Answer(it.stub, [KILLS, KILLS, *prompt(40, 2)], 5)
            wait_for(lambda: own(it.gateway)["requests"] == 2)
            after = [Answer(it.stub, prompt(40, seed), 5) for seed in range(3, 8)]
            wait_for(lambda: own(it.gateway)["requests"] == 7)
        pool.submit(supervise, it.workers[0])
        try:
            with pytest.raises(grpc.RpcError, match="ran only this request") as failure:
                poison.check()
            for answer in (before, *after):
                answer.check()
        finally:
            done.set()
        assert failure.value.code() == grpc.StatusCode.INTERNAL and 5 <= len(deaths) <= 6


def test_a_hang_ends_the_worker_and_a_long_step_does_not(tmp_path):
    with cluster(tmp_path, 1, flags=("--queue-timeout", "0.1", "--drain-timeout", "60")) as it:
        (worker,) = it.workers
        with steps_held(tmp_path):
            slow, late = Answer(it.stub, prompt(40, 1), 5), Answer(it.stub, prompt(40, 2), 5, timeout_s=2)
            with pytest.raises(grpc.RpcError) as failure:  # by then, longer than a hang is given
                late.check()
            assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        slow.check()
        with pytest.raises(grpc.RpcError, match="no decode worker was ready") as failure:
            Answer(it.stub, [HANGS, HANGS], 5).check()
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE and worker.process.wait(30) == 1
