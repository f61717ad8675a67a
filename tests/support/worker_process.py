"""A real worker process around the fake runner, and a gateway's end of its stream."""

import json
import os
import queue
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

from splitfire import host
from splitfire.config import Transport, WorkerConfig
from splitfire.engine.policy import DECODE, PREFILL
from splitfire.errors import CheckpointError
from splitfire.rpc.channels import channel
from splitfire.v1 import status_pb2, status_pb2_grpc, worker_pb2, worker_pb2_grpc
from splitfire.worker import service
from support.fake_runner import FakeRunner
from support.stack import MODEL, wait_for

TIMEOUT_S = 60


class FakeModel(FakeRunner):
    """With what a worker needs beyond its engine."""

    reductions = ""

    def rank_statuses(self):
        return [status_pb2.RankStatus(pid=os.getpid(), weight_bytes=1234, kv_bytes=self.kv.nbytes)]

    def close(self):
        pass


class Stream:
    def __init__(self, stub):
        self._requests = queue.SimpleQueue()
        self.call = stub.Run(iter(self._requests.get, None), timeout=TIMEOUT_S)
        self.updates = defaultdict(list)
        self.responses = 0

    def send(self, **fields):
        self._requests.put(worker_pb2.RunRequest(**fields))

    def close(self):
        self._requests.put(None)

    def receive(self):
        self.responses += 1
        response = next(self.call)
        for job_id, token_id in zip(response.job_ids, response.token_ids, strict=True):
            self.updates[job_id].append(worker_pb2.JobUpdate(id=job_id, token_ids=[token_id]))
        for update in response.updates:
            self.updates[update.id].append(update)

    def last(self, job_id):
        """Reads on until the job has had its last update."""
        updates = self.updates[job_id]
        while not any(u.finish_reason or u.HasField("handover") or u.HasField("error") for u in updates[-1:]):
            self.receive()
        return updates[-1]

    def tokens(self, job_id):
        return [token for update in self.updates[job_id] for token in update.token_ids]


class WorkerProcess:
    def __init__(self, process):
        self.process = process
        self.channel = channel(f"127.0.0.1:{int(process.stdout.readline())}")
        self.stub = worker_pb2_grpc.WorkerServiceStub(self.channel)
        self.streams = []

    def status(self):
        stub = status_pb2_grpc.StatusServiceStub(self.channel)
        return stub.GetStatus(status_pb2.GetStatusRequest(), timeout=TIMEOUT_S, wait_for_ready=True).services[0]

    def wait_until_empty(self):
        wait_for(lambda: (status := self.status()).requests == status.blocks_in_use == 0)

    def stream(self, *jobs):
        self.streams.append(stream := Stream(self.stub))
        stream.send(submit=jobs)
        return stream


@contextmanager
def fake_worker(role, store=None, transport="auto", fault=None, stderr=None, **runner_settings):
    orders = json.dumps([os.getpid(), role, store and store.address, transport, fault, runner_settings])
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    }
    with Popen([sys.executable, "-P", "-m", __name__, orders], env=env, stdout=PIPE, stderr=stderr) as process:
        try:
            worker = WorkerProcess(process)
            if fault in (None, "step"):
                wait_for(lambda: worker.status().state == "ready")
            yield worker
            for stream in worker.streams:
                stream.close()
            worker.channel.close()
        finally:
            process.kill()


def _main(parent, role, store_address, transport, fault, runner_settings):
    class AnnouncingServer(service.RpcServer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            print(self.port, flush=True)

    def load(config, max_batch_tokens):
        if fault == "load":
            raise CheckpointError("model.safetensors is damaged")
        if fault == "endless load":
            ThreadPoolExecutor().submit(time.sleep, 600).result()  # as a download does
        runner = FakeModel(**runner_settings)
        if fault == "step":
            runner.run = lambda plan: 1 / 0
        return runner

    host.exit_with_parent(parent)
    service.RpcServer = AnnouncingServer
    config = WorkerConfig(MODEL, kvstore=(store_address,) if store_address else (), kv_transport=Transport(transport))
    service.run_worker(config, {"prefill": PREFILL, "decode": DECODE}[role], load)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
