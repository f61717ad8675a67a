"""The gateway's connection to one worker: a single stream that carries all of its jobs."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import grpc
import structlog
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitfire.errors import Code, RequestError
from splitfire.rpc.discovery import Endpoint
from splitfire.services.gateway.peer import Peer
from splitfire.services.gateway.routing.costs import Load
from splitfire.services.gateway.routing.router import Router
from splitfire.telemetry.logs import describe_failure
from splitfire.v1.worker_pb2 import (
    DescribeRequest,
    DescribeResponse,
    Job,
    JobUpdate,
    RefuseRequest,
    ResetCacheRequest,
    RunRequest,
    RunResponse,
)
from splitfire.v1.worker_pb2_grpc import WorkerServiceStub

log = structlog.get_logger()

# Keeps a message far below a worker's size limit, and quick to build. One job is always allowed.
_MESSAGE_BYTES = 1 << 20
# A full worker is offered this many more jobs at each beat, since other gateways' may have ended.
_PROBE_JOBS = 32
_RANKS = itertools.count()


@dataclass(frozen=True)
class Loss:
    """A worker that went away without draining."""

    link: "WorkerLink"
    instance_id: bytes
    broke: bool  # its stream failed, rather than fell silent

    @property
    def is_death(self) -> bool:
        """Silence may be a partition, until another process answers at the address."""
        return self.broke or self.link.description.instance_id != self.instance_id


class JobOwner(Protocol):
    request_id: str

    def write_job(self, job: Job) -> None:
        """Fills in all but the id."""

    def on_token(self, token_id: int) -> None:
        """A token that comes with nothing else. The job has had an update with a token before."""

    def on_update(self, update: JobUpdate) -> None: ...

    def on_alone(self) -> None:
        """The worker is about to run it with no other job."""

    def on_declined(self) -> None:
        """The worker is full or draining, and has not started it."""

    def on_lost(self, loss: Loss | None) -> None:
        """The stream has ended, and the job is gone with it. None if the job cannot be the cause."""

    def fail(self, error: RequestError) -> None: ...


class WorkerLink(Peer):
    def __init__(
        self,
        role: str,
        endpoint: Endpoint,
        on_change: Callable[[], None],
        objection: Callable[[str, DescribeResponse], str | None],
        router: "Router[WorkerLink]",
    ) -> None:
        """`objection` says why a worker of this role and description cannot be used, if it cannot."""
        super().__init__(role, endpoint, on_change)
        self._objection = objection
        self.router = router
        self._stub: Any = WorkerServiceStub(self.channel)
        self._health_stub: Any = HealthStub(self.channel)
        self.rank = next(_RANKS)  # in the order in which workers were listed
        self.description = DescribeResponse()
        self.jobs: dict[int, JobOwner] = {}
        self._max_jobs = math.inf  # as last learnt from the worker, whose room other gateways share
        self._job_ids = itertools.count(1)
        # What the worker has yet to be told. All that gathers in one turn of the loop goes in one message.
        self._to_submit: dict[int, JobOwner] = {}
        self._to_pause: dict[int, bool] = {}
        self._to_cancel: list[int] = []
        self._has_news = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self.jobs)

    @property
    def has_room(self) -> bool:
        return len(self.jobs) < self._max_jobs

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

    async def ping(self) -> None:
        await self._health_stub.Check(HealthCheckRequest())
        if self._max_jobs < math.inf:
            self._max_jobs = math.inf if self.has_room else self._max_jobs + _PROBE_JOBS
            self._on_change()

    async def request_erasure(self, timeout_s: float) -> None:
        await self._stub.ResetCache(ResetCacheRequest(), timeout=timeout_s)

    async def report_refusal(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            await self._stub.Refuse(RefuseRequest(reason=self.refusal or ""), timeout=self.CALL_TIMEOUT_S)

    async def attend(self) -> None:
        self.description = await self._stub.Describe(DescribeRequest(), timeout=self.CALL_TIMEOUT_S)
        if refusal := self._objection(self.role, self.description):
            self.set_refused(refusal)
            await self.report_refusal()
            return
        call = self._stub.Run()
        reading = asyncio.create_task(self._read(call))
        tasks = [reading, asyncio.create_task(self.heartbeat())]
        writing = asyncio.create_task(self._write(call))
        self._max_jobs = math.inf
        self.set_connected(True)
        try:
            # Writing fails only once the call has ended, and then the last tokens are still to be read.
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            broke = reading.done() and (reading.cancelled() or reading.exception() is not None)
            ended_well = reading.done() and not broke
            self._drop_jobs(None if ended_well else Loss(self, self.description.instance_id, broke))
        finally:
            call.cancel()
            for task in (*tasks, writing):
                task.cancel()
            for outcome in await asyncio.gather(*tasks, writing, return_exceptions=True):
                # grpc.aio raises InvalidStateError for a write to a call that has ended.
                if isinstance(outcome, Exception) and not isinstance(
                    outcome, grpc.RpcError | asyncio.InvalidStateError
                ):
                    log.error("worker link failed", address=self.address, exc_info=outcome)

    def _drop_jobs(self, loss: Loss | None) -> None:
        self.set_connected(False)
        orphans = [(owner, None if job_id in self._to_submit else loss) for job_id, owner in self.jobs.items()]
        for pending in (self.jobs, self._to_submit, self._to_pause, self._to_cancel):
            pending.clear()
        for owner, its_loss in orphans:
            owner.on_lost(its_loss)

    async def _read(self, call: grpc.aio.StreamStreamCall[RunRequest, RunResponse]) -> None:
        jobs = self.jobs
        async for response in call:
            self._silent_beats = 0
            if not (response.job_ids or response.updates):
                self._take_notice(response)
            # Outputs still arrive for a job that was cancelled a moment ago.
            for job_id, token_id in zip(response.job_ids, response.token_ids, strict=True):
                if owner := jobs.get(job_id):
                    try:
                        owner.on_token(token_id)
                    except Exception as error:
                        _fail(owner, error)
            for update in response.updates:
                if (owner := jobs.get(update.id)) is None:
                    continue
                if update.finish_reason or update.HasField("handover") or update.HasField("error"):
                    del jobs[update.id]
                    if update.error.declined:
                        self._note_decline(update.error.code)
                        owner.on_declined()
                        continue
                    if self._max_jobs < math.inf:  # there is room for one that waits
                        self._on_change()
                try:
                    owner.on_update(update)
                except Exception as error:
                    _fail(owner, error)

    def _take_notice(self, response: RunResponse) -> None:
        if response.HasField("others"):
            others = response.others
            self.router.set_foreign_load(self, Load(others.queued_tokens, others.replies, others.held_tokens))
        if response.draining:
            self._set_draining()
        for owner in filter(None, map(self.jobs.get, response.running_alone)):
            owner.on_alone()

    def _note_decline(self, code: int) -> None:
        if code == Code.UNAVAILABLE:
            self._set_draining()
        else:
            self._max_jobs = len(self.jobs)

    def _set_draining(self) -> None:
        self.draining = True
        self._on_change()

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


def _fail(owner: JobOwner, error: Exception) -> None:
    """Fails one job, since its fault must not end the stream that all share."""
    log.error("update failed", request_id=owner.request_id, exception=describe_failure(error))
    owner.fail(RequestError("internal error; the server's log has the cause", Code.INTERNAL))
