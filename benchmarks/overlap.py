"""How busy a decode worker keeps an asynchronous device whose step takes 10 ms, at 256 sampled sequences.

The worker is real, from its gRPC socket to its InputBatch, and publishes to a real store. Only the device is a
stand-in: it keeps a timeline of the work that is queued on it, and computes nothing.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE, Popen

import numpy as np
from measure import print_table

from splitfire import host
from splitfire.config import GIB, WorkerConfig
from splitfire.engine.input_batch import InputBatch
from splitfire.engine.interfaces import StepOutput
from splitfire.engine.policy import DECODE
from splitfire.kernels.batch import Batch
from splitfire.kernels.sampler import SAMPLED_TOKEN
from splitfire.kv.keys import blocks_for
from splitfire.v1.worker_pb2 import Job
from splitfire.worker import service
from support.stack import MODEL, wait_for
from support.store import running_store
from support.worker_process import FakeModel, WorkerProcess

SEQUENCES, PROMPT_TOKENS, COMPLETION_TOKENS = 256, 24, 600
FORWARD_S, SAMPLING_S = 0.0095, 0.0005
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
WORKLOADS = {
    "sampled": SAMPLED,
    "with penalties": SAMPLED | {"frequency_penalty": 0.2},
    "with log-probabilities": SAMPLED | {"logprobs": 5},
}


class StandIn(FakeModel):
    def __init__(self, overlaps):
        super().__init__(num_pages=8192, max_model_len=1024, overlap=overlaps)
        self._inputs = InputBatch(Batch(512, SEQUENCES, SEQUENCES, blocks_for(1024)), self.vocab_size)
        self._random, self._results = np.random.default_rng(0), ThreadPoolExecutor(1)
        self._free_at_s, self._ends_s = 0.0, []  # of the steps that had every sequence

    def execute(self, plan):
        self._inputs.update(plan)
        self._queue(FORWARD_S)

    def sample(self, constraints):
        output = np.zeros(len(self._inputs.sampling_metadata(constraints).rows), SAMPLED_TOKEN)
        output["token_id"] = self._random.integers(self.vocab_size, size=len(output))
        self._queue(SAMPLING_S)
        if len(output) == SEQUENCES:
            self._ends_s.append(self._free_at_s)
        return self._results.submit(self._await, self._free_at_s, output)

    def rest(self):
        if ends_s := self._ends_s:
            print((len(ends_s) - 1) * (FORWARD_S + SAMPLING_S) / (ends_s[-1] - ends_s[0]), flush=True)
            ends_s.clear()

    def _queue(self, seconds):
        self._free_at_s = max(self._free_at_s, time.monotonic()) + seconds

    def _await(self, end_s, output):
        time.sleep(max(end_s - time.monotonic(), 0))
        return StepOutput(output, FORWARD_S + SAMPLING_S)


def run_worker(parent, store, overlaps):
    class AnnouncingServer(service.RpcServer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            print(self.port, flush=True)

    host.exit_with_parent(parent)
    service.RpcServer = AnnouncingServer
    config = WorkerConfig(MODEL, kvstore=(store,), max_num_seqs=SEQUENCES)
    service.run_worker(config, DECODE, lambda *_: StandIn(overlaps))


def busy_shares(store, overlaps):
    """Yields the device's busy share for each workload, between the first and the last step that has every sequence."""
    with Popen([sys.executable, __file__, json.dumps([os.getpid(), store, overlaps])], stdout=PIPE) as process:
        try:
            worker, random = WorkerProcess(process), np.random.default_rng(int(overlaps))
            wait_for(lambda: worker.status().state == "ready")
            for sampling in WORKLOADS.values():
                prompts = random.integers(StandIn.vocab_size, size=(SEQUENCES, PROMPT_TOKENS)).tolist()
                settings = {"prompt_tokens": PROMPT_TOKENS, "sampling": sampling | {"max_tokens": COMPLETION_TOKENS}}
                stream = worker.stream(*(Job(id=at, token_ids=each, **settings) for at, each in enumerate(prompts)))
                tokens = 0
                while tokens < SEQUENCES * COMPLETION_TOKENS:
                    response = next(stream.call)
                    tokens += len(response.token_ids) + len(response.updates)
                stream.close()
                assert worker.status().kv_tokens_sent, "the worker has published nothing"
                yield float(process.stdout.readline())
        finally:
            process.kill()


def main():
    with running_store(memory_bytes=GIB) as store:
        columns = [list(busy_shares(store.address, overlaps)) for overlaps in (False, True)]
    rows = [(name, *(f"{share:.1%}" for share in shares)) for name, *shares in zip(WORKLOADS, *columns, strict=True)]
    print_table(("Device busy", "One step at a time", "Overlapped"), rows)


if __name__ == "__main__":
    run_worker(*json.loads(sys.argv[1])) if sys.argv[1:] else main()
