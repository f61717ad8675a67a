"""WorkerService, on the event loop. It only carries messages to and from the engine's thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from splitfire.engine.engine import Client, Engine
from splitfire.engine.jobs import Job, Update
from splitfire.v1.status_pb2 import ServiceStatus
from splitfire.v1.worker_pb2 import DescribeRequest, DescribeResponse, RunRequest, RunResponse
from splitfire.v1.worker_pb2_grpc import WorkerServiceServicer
from splitfire.worker.messages import read_job, write_updates
from splitfire.worker.worker import Worker


class WorkerServicer(WorkerServiceServicer):
    def __init__(self, role: str) -> None:
        self.worker: Worker | None = None  # set once the model is loaded
        self._role = role

    async def status(self) -> list[ServiceStatus]:
        return [self.worker.status() if self.worker else ServiceStatus(role=self._role, state="starting")]

    async def Describe(self, request: DescribeRequest, context: grpc.aio.ServicerContext[Any, Any]) -> DescribeResponse:
        return (await self._loaded(context)).describe()

    async def Run(
        self, request_iterator: AsyncIterator[RunRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[RunResponse]:
        engine = (await self._loaded(context)).engine
        await context.send_initial_metadata(())
        loop = asyncio.get_running_loop()
        outbox: asyncio.Queue[list[Update] | None] = asyncio.Queue()

        def deliver(updates: list[Update]) -> None:
            with suppress(RuntimeError):  # the loop is closed: the process is on its way out
                loop.call_soon_threadsafe(outbox.put_nowait, updates)

        client = Client(deliver)
        listener = asyncio.create_task(_listen(request_iterator, engine, client))
        listener.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while updates := await outbox.get():
                yield write_updates(updates)
            await listener
        finally:
            listener.cancel()

    async def _loaded(self, context: grpc.aio.ServicerContext[Any, Any]) -> Worker:
        if not self.worker:
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"the {self._role} worker is still loading its model")
        return self.worker


async def _listen(requests: AsyncIterator[RunRequest], engine: Engine, client: Client) -> None:
    try:
        async for request in requests:
            engine.post(partial(_apply, engine, client, [read_job(job) for job in request.submit], request))
    finally:
        engine.post(partial(engine.disconnect, client))


def _apply(engine: Engine, client: Client, jobs: list[Job], request: RunRequest) -> None:
    """On the engine's thread. One message takes effect as a whole, so jobs that were sent together start together."""
    for job in jobs:
        engine.submit(client, job)
    for job_id in request.pause:
        engine.pause(client, job_id)
    for job_id in request.resume:
        engine.resume(client, job_id)
    for job_id in request.cancel:
        engine.cancel(client, job_id)
