"""The gateway's connection to one worker: a single stream that carries all of its jobs."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import grpc
import structlog

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.peer import Peer
from splitfire.v1.worker_pb2 import DescribeRequest, DescribeResponse, Job, JobUpdate, RunRequest, RunResponse
from splitfire.v1.worker_pb2_grpc import WorkerServiceStub

log = structlog.get_logger()

# Keeps a message far below a worker's size limit, and quick to build. One job is always allowed.
_MESSAGE_BYTES = 1 << 20


class JobOwner(Protocol):
    request_id: str

    def write_job(self, job: Job) -> None:
        """Fills in all but the id."""

    def on_update(self, update: JobUpdate) -> None: ...

    def on_lost(self) -> None:
        """The link broke, and the job is gone with it."""

    def fail(self, error: RequestError) -> None: ...


class WorkerLink(Peer):
    def __init__(
        self,
        role: str,
        address: str,
        on_change: Callable[[], None],
        objection: Callable[[str, DescribeResponse], str | None],
    ) -> None:
        """`objection` says why a worker of this role and description cannot be used, if it cannot."""
        super().__init__(role, address, on_change)
        self._objection = objection
        self._stub: Any = WorkerServiceStub(self.channel)
        self.description = DescribeResponse()
        self.jobs: dict[int, JobOwner] = {}
        self._job_ids = itertools.count(1)
        # What the worker has yet to be told. All that gathers in one turn of the loop goes in one message.
        self._to_submit: dict[int, JobOwner] = {}
        self._to_pause: dict[int, bool] = {}
        self._to_cancel: list[int] = []
        self._has_news = asyncio.Event()

    def submit(self, owner: JobOwner) -> int:
        job_id = next(self._job_ids)
        self.jobs[job_id] = self._to_submit[job_id] = owner
        self._has_news.set()
        return job_id

    def set_paused(self, job_id: int, paused: bool) -> None:
        if job_id in self.jobs:
            self._to_pause[job_id] = paused
            self._has_news.set()

    def cancel(self, job_id: int) -> None:
        """Does nothing for a job that has ended."""
        self._to_pause.pop(job_id, None)
        if self.jobs.pop(job_id, None) and not self._to_submit.pop(job_id, None):
            self._to_cancel.append(job_id)
            self._has_news.set()

    async def attend(self) -> None:
        self.description = await self._stub.Describe(DescribeRequest(), timeout=self.CALL_TIMEOUT_S)
        if refusal := self._objection(self.role, self.description):
            self.set_refused(refusal)
            return
        call = self._stub.Run()
        tasks = [asyncio.create_task(self._read(call)), asyncio.create_task(self._write(call))]
        self.set_ready(True)
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            call.cancel()
            self._drop_jobs()
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                # grpc.aio raises InvalidStateError for a write to a call that has ended.
                if isinstance(outcome, Exception) and not isinstance(
                    outcome, grpc.RpcError | asyncio.InvalidStateError
                ):
                    log.error("worker link failed", address=self.address, exc_info=outcome)

    def _drop_jobs(self) -> None:
        self.set_ready(False)
        orphans = list(self.jobs.values())
        for pending in (self.jobs, self._to_submit, self._to_pause, self._to_cancel):
            pending.clear()
        for owner in orphans:
            owner.on_lost()

    async def _read(self, call: grpc.aio.StreamStreamCall[RunRequest, RunResponse]) -> None:
        jobs = self.jobs
        async for response in call:
            for update in response.updates:
                # Updates still arrive for a job that was cancelled a moment ago.
                if (owner := jobs.get(update.id)) is None:
                    continue
                if update.finish_reason or update.HasField("handover") or update.HasField("error"):
                    del jobs[update.id]
                try:
                    owner.on_update(update)
                except Exception:  # one job's fault must not end the stream that all share
                    log.exception("update failed", request_id=owner.request_id)
                    owner.fail(RequestError("internal error; the server's log has the cause", Code.INTERNAL))

    async def _write(self, call: grpc.aio.StreamStreamCall[RunRequest, RunResponse]) -> None:
        while True:
            await self._has_news.wait()
            message = self._take_news()
            if not self._to_submit:
                self._has_news.clear()
            await call.write(message)

    def _take_news(self) -> RunRequest:
        message = RunRequest(cancel=self._to_cancel)
        self._to_cancel.clear()
        size_bytes = 0
        for job_id in list(self._to_submit):
            job = message.submit.add(id=job_id)
            self._to_submit.pop(job_id).write_job(job)
            if (size_bytes := size_bytes + job.ByteSize()) >= _MESSAGE_BYTES:
                break
        # A pause waits for its job's submission.
        for job_id in self._to_pause.keys() - self._to_submit.keys():
            (message.pause if self._to_pause.pop(job_id) else message.resume).append(job_id)
        return message
