"""What a worker tells each gateway of the others' jobs, and what a gateway makes of it."""

import asyncio

from splitfire.engine.engine import Engine
from splitfire.engine.policy import DECODE
from splitfire.v1.worker_pb2 import Job, RunRequest, RunResponse, WorkerLoad
from splitfire.worker.request_queue import RequestQueue
from support.fake_runner import FakeRunner
from support.fake_worker import FakeWorker, gateway_for
from support.stack import fetch, wait_for


def test_a_worker_reports_the_jobs_of_other_gateways_until_they_are_gone():
    async def scenario():
        queue = RequestQueue(Engine(FakeRunner(), DECODE, 8, None), 8)
        theirs, ours = queue.connect(), queue.connect()
        job = Job(id=1, token_ids=[1] * 40, prompt_tokens=40, stored_tokens=32)
        queue.apply(theirs, RunRequest(submit=[job]))
        queue.apply(ours, RunRequest(submit=[job, Job(id=2, token_ids=[1], prompt_tokens=1)]))
        messages = ours.output_queue.messages()
        assert (await anext(messages)).others == WorkerLoad(queued_tokens=8, replies=1, held_tokens=40)
        queue.disconnect(theirs)
        assert await anext(messages) == RunResponse(others=WorkerLoad())

    asyncio.run(asyncio.wait_for(scenario(), 30))


class BusyWorker(FakeWorker):
    def Run(self, requests, context):
        yield RunResponse(others=WorkerLoad(replies=50))
        yield from super().Run(requests, context)


def test_a_gateway_avoids_a_worker_that_others_keep_busy():
    with BusyWorker() as busy, FakeWorker() as idle, gateway_for(busy, idle) as gateway:

        def complete():
            assert fetch(f"{gateway.url}/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200

        busy.script = idle.script = [100]
        wait_for(lambda: complete() or idle.submitted)
        before = len(busy.submitted)
        for _ in range(6):
            complete()
        assert len(busy.submitted) == before
