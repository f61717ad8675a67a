"""The state machine that every kind of request shares: its wait for a worker, and its failure."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

from splitfire.services.gateway.observability import RequestTrace
from splitfire.services.gateway.output import Usage
from splitfire.services.gateway.tenants import Account
from splitfire.services.gateway.worker_job import CompletionStatus

if TYPE_CHECKING:
    from splitfire.services.gateway.served_model import ServedModel

T = TypeVar("T")


class RequestStatus(Enum):
    WAITING_FOR_WORKER = auto()  # no worker is ready, so its limits are unknown
    PREPARING = auto()  # it is checked, tokenised and looked up in the stores
    RUNNING = auto()  # its jobs are queued or on workers; each has a status of its own
    PAUSED = auto()  # its client has stopped reading
    FINISHED = auto()  # every job has ended, though the client may have yet to read the outputs
    ABORTED = auto()  # it has failed, or its client has gone


_NEXT = {
    RequestStatus.WAITING_FOR_WORKER: {RequestStatus.PREPARING, RequestStatus.ABORTED},
    RequestStatus.PREPARING: {RequestStatus.RUNNING, RequestStatus.ABORTED},
    RequestStatus.RUNNING: {RequestStatus.PAUSED, RequestStatus.FINISHED, RequestStatus.ABORTED},
    RequestStatus.PAUSED: {RequestStatus.RUNNING, RequestStatus.FINISHED, RequestStatus.ABORTED},
    RequestStatus.FINISHED: set(),
    RequestStatus.ABORTED: set(),
}


class RequestState(ABC):
    """A request's status, and the one task that waits for it to change."""

    def __init__(self, request_id: str, model: "ServedModel", account: Account) -> None:
        self.id = request_id
        self.account = account
        self.flow = account.flow
        self.model = model  # until it has a worker, any version of its model
        self.status = RequestStatus.WAITING_FOR_WORKER
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def statuses(self) -> list[CompletionStatus]:
        """Returns the status of each sequence that it counts as in the metrics."""

    @abstractmethod
    def _end_work(self) -> None:
        """Cancels its jobs."""

    async def wait_for_worker(self, trace: RequestTrace, choose: Callable[[], "ServedModel | None"]) -> None:
        """Waits until `choose` has a version with a ready worker, on which the request then stays.

        The response has not begun, so a failure still has its own status.
        """
        if not (version := choose()):
            queue = self.model.workers.queue
            with trace.queued():
                try:
                    while not (version := choose()):
                        queue.enter(self, has_worker=False)
                        await self._wait()
                finally:
                    queue.leave(self)
        self.model = version
        trace.set_version(version.workers.version)
        self._enter(RequestStatus.PREPARING)

    async def unless_aborted(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a slow part of its preparation. If the request fails meanwhile, the work is cancelled."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._wake())
        try:
            while not task.done():
                await self._wait()
            return task.result()
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log one that `fail` has overtaken
            del task  # its exception's traceback has this frame

    def retry(self) -> None:
        self._wake()

    def fail(self, error: Exception) -> None:
        """Stops every job. The API gets the outputs so far, and then the first error."""
        if _NEXT[self.status]:
            self._error = error
            self._abort()
            self._wake()

    def close(self) -> None:
        """Cancels whatever still runs, and breaks the cycles that would keep its tokens until a full collection."""
        self._abort()
        self._error = None

    def _enter(self, status: RequestStatus) -> None:
        if self._error and status is not RequestStatus.ABORTED:  # it failed while its task was at an await
            raise self._error
        assert status in _NEXT[self.status], f"a request cannot go from {self.status.name} to {status.name}"
        if status is RequestStatus.PREPARING:
            self.model.workers.enter()
        elif not _NEXT[status] and self.status is not RequestStatus.WAITING_FOR_WORKER:
            self.model.workers.leave(self._error)
        self.status = status

    def _abort(self) -> None:
        if _NEXT[self.status]:
            self._enter(RequestStatus.ABORTED)
            self._end_work()

    async def _wait(self) -> None:
        """Sleeps until `_wake`, and raises if the request has failed."""
        if not self._error:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._error:
            raise self._error

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)
