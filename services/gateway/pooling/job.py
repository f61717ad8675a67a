"""Some of a request's inputs on their way to a worker and back. As for a completion, failover is resubmission."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from splitfire.services.gateway.link import WorkerLoss, job_error
from splitfire.services.gateway.observability import CompletionTrace
from splitfire.services.gateway.pooling.inputs import Encoded
from splitfire.services.gateway.routing.costs import Demand
from splitfire.services.gateway.worker_job import CompletionStatus, ParentRequest, WorkerJob
from splitfire.services.gateway.workers import WorkerPool
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP
from splitfire.v1.worker_pb2 import Job, JobUpdate


class Parent(ParentRequest, Protocol):
    """The request that a job belongs to."""

    group: int
    deadline_s: float | None
    encoded: Encoded

    def put(self, inputs: slice, values: bytes) -> None: ...


@dataclass(frozen=True)
class Part:
    """A job's part of its request's `Encoded`."""

    inputs: slice
    tokens: slice


class PoolingJob(WorkerJob[Parent]):
    """One job, which a worker answers with a single update."""

    def __init__(self, request: Parent, part: Part, workers: WorkerPool, trace: CompletionTrace) -> None:
        super().__init__(request, workers, trace)
        self._part = part
        self._demand = Demand((), part.tokens.stop - part.tokens.start)

    # What its request and the queue call.

    def retry(self) -> None:
        """Sends it to the least loaded worker, or queues it."""
        if self.status is CompletionStatus.FINISHED:
            return
        self._leave_worker()
        workers, longest = self._workers, max(self._request.encoded.lengths[self._part.inputs])
        link = workers.choose(self._demand, longest, may_prefill=False, scored=False, kernels=self._lost_kernels)
        if link is None:
            self._trace.queue()
            workers.queue.enter(self, workers.can_serve(longest), self._demand.tokens)
            return
        workers.queue.leave(self)
        self._send(link, self._demand)

    def end(self) -> None:
        """Gives up all that it holds, and cancels it on its worker."""
        if self.status is not CompletionStatus.FINISHED:
            if self._link:
                self._link.cancel(self._job_id)
            self._leave_worker()
            self.status = CompletionStatus.FINISHED
            self._workers.queue.leave(self)
            self._trace.end()

    # What its worker's link calls: see `JobOwner`.

    def write_job(self, job: Job) -> None:
        request, encoded, inputs = self._request, self._request.encoded, self._part.inputs
        job.token_ids.extend(encoded.token_ids[self._part.tokens])
        job.pooling.lengths.extend(encoded.lengths[inputs])
        job.pooling.first_lengths.extend(encoded.first_lengths[inputs])
        job.pooling.group = request.group
        self._write_header(job, request.deadline_s)

    def on_token(self, token_id: int, now_s: float) -> float | None:
        raise ValueError("a worker sent a token for a job that generates none")

    def on_tokens(self, token_ids: Sequence[int], now_s: float) -> float | None:
        return self.on_token(token_ids[0], now_s)

    def on_update(self, update: JobUpdate, now_s: float) -> None:
        if update.HasField("error"):
            self.fail(job_error(update))
            return
        self._workers.counters.prompt_tokens += self._demand.tokens
        self._trace.answer(update.queue_seconds)
        self._trace.finish(FINISH_REASON_STOP, 0)
        self.end()
        self._request.put(self._part.inputs, update.pooled)

    def on_lost(self, loss: WorkerLoss | None) -> None:
        if self.status is CompletionStatus.FINISHED:  # another of the request's jobs has just failed it
            return
        if (crashes := self._lose_worker(loss, 0)) and crashes.is_poison:
            self._fail_as_poison(self._demand.tokens)
        else:
            self.retry()
