"""What a completion and a pooling job share: a place on a worker, and resubmission if that declines it or is lost."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

from splitfire.errors import RequestError
from splitfire.fair_queuing import Flow
from splitfire.services.gateway.link import JobOwner, WorkerLink, WorkerLoss
from splitfire.services.gateway.observability import CompletionTrace
from splitfire.services.gateway.quarantine import CrashRecord, poison_error
from splitfire.services.gateway.routing.costs import Demand
from splitfire.services.gateway.routing.estimate import Mark
from splitfire.services.gateway.routing.router import Reservation
from splitfire.services.gateway.workers import WorkerPool
from splitfire.telemetry import tracing
from splitfire.v1.worker_pb2 import Job


class CompletionStatus(Enum):
    """A hand-over or a lost worker takes a completion back to the top of this list. Any status may lead to the last."""

    LOOKING_UP = auto()  # the stores are asked where it can resume
    QUEUED = auto()  # in the gateway, for a worker with room or for the KV transfer budget
    SUBMITTED = auto()  # a worker has it, and has yet to send a token
    RUNNING = auto()  # that worker has sent a token
    FINISHED = auto()


class ParentRequest(Protocol):
    """What every job needs of the request that it belongs to."""

    id: str
    flow: Flow

    def fail(self, error: Exception) -> None: ...


Parent = TypeVar("Parent", bound=ParentRequest)


class WorkerJob(JobOwner, ABC, Generic[Parent]):
    """A piece of a request that is on at most one worker at a time, and keeps all that another would need."""

    def __init__(self, request: Parent, workers: WorkerPool, trace: CompletionTrace) -> None:
        self.request_id = request.id
        self.flow = request.flow
        self.status = CompletionStatus.QUEUED
        self._request = request
        self._workers = workers
        self._trace = trace
        self._link: WorkerLink | None = None
        self._job_id = 0
        self._reservation: Reservation[WorkerLink] | None = None
        self._lost_kernels: str | None = None  # the back end of the last worker that was lost under it
        self._runs_alone = False  # its worker has said that its turn in quarantine has come
        self._crashes: CrashRecord | None = None

    @abstractmethod
    def retry(self) -> None:
        """Sends it to the best worker, or queues it. It does nothing once it has finished."""

    def fail(self, error: RequestError) -> None:
        self._request.fail(error)

    def on_running_alone(self) -> None:
        self._runs_alone = True

    def on_declined(self) -> None:
        if reservation := self._reservation:
            reservation.router.retract(reservation)
        self.retry()

    def _send(self, link: WorkerLink, demand: Demand) -> None:
        if self._crashes:
            self._crashes.forget(self._workers.living_workers())
        self.status = CompletionStatus.SUBMITTED
        self._trace.submit(link.role, link.address)
        self._reservation = link.router.reserve(link, demand)
        self._link, self._job_id = link, link.submit(self)

    def _write_header(self, job: Job, deadline_s: float | None) -> None:
        """Fills in the fields that every kind of job has."""
        job.request_id, job.traceparent = self.request_id, tracing.traceparent(self._trace.span)
        job.tenant, job.weight, job.priority = self.flow.tenant, self.flow.weight, self.flow.priority
        if deadline_s is not None:
            job.timeout_seconds = deadline_s - time.monotonic()
        job.alone = self._crashes is not None and self._crashes.needs_quarantine

    def _lose_worker(self, loss: WorkerLoss | None, generated_tokens: int) -> CrashRecord | None:
        """Leaves a worker that has been lost, and counts the failover. Returns its crashes if it may be the cause."""
        ran_alone, self._lost_kernels = self._runs_alone, self._link.description.kernels if self._link else ""
        self._leave_worker()
        self._workers.counters.failovers += 1
        self._trace.lose(generated_tokens)
        if not loss:
            return None
        crashes = self._crashes = self._crashes or CrashRecord()
        crashes.forget(self._workers.living_workers())
        crashes.record(loss, ran_alone)
        return crashes

    def _fail_as_poison(self, tokens: int) -> None:
        self.fail(poison_error(self.request_id, self._trace.request_span, tokens))

    def _leave_worker(self) -> None:
        self._release_reservation()
        self.status, self._link, self._runs_alone = CompletionStatus.QUEUED, None, False

    def _release_reservation(self, marks: Sequence[Mark] = ()) -> None:
        if reservation := self._reservation:
            self._reservation = None
            reservation.router.release(reservation, marks)
