"""A queue of KV transfers that run in batches on a thread, and end on time whatever the store does."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import structlog
from opentelemetry.trace import get_current_span

from splitfire.config import MIB
from splitfire.kv.client.pages import Block
from splitfire.kv.client.store_client import MIN_BYTES_PER_S

GRACE_S = 3.0  # a transfer may take this long, plus the time for its bytes and those ahead of it at MIN_BYTES_PER_S
# Transfers share a batch up to about a millisecond of copying, so that none waits noticeably for the others.
COALESCED_BYTES = 4 * MIB
# After a burst of small batches, a paced queue starts one in each interval, and so its batches grow.
_PACE_S = 0.02
_BURST_BATCHES = 8

log = structlog.get_logger()


class OverdueError(Exception):
    """A transfer has been given up, and its pages may be someone else's."""


class Transfer:
    """One chain of blocks on its way to or from the store."""

    def __init__(self, blocks: list[Block], size_bytes: int, done: Callable[["Transfer"], None]) -> None:
        self.blocks = blocks
        self.size_bytes = size_bytes
        self.done = done
        self.arrived: set[int] = set()  # the indices of the blocks that are known to be at their destination
        self.tokens_sent = 0
        self.ended = False
        self.context = contextvars.copy_context()  # the caller's, which has its trace
        self.is_traced = get_current_span().get_span_context().trace_flags.sampled

    @property
    def is_complete(self) -> bool:
        return len(self.arrived) == len(self.blocks)


class TransferQueue:
    """Gives the transfers that wait together to `run` as one batch, oldest first, and ends each exactly once.

    A second thread keeps the deadlines, since the first may be stuck in a call to the store.
    """

    def __init__(self, name: str, run: Callable[[list[Transfer]], None], paced: bool = False) -> None:
        self._name = name
        self._run = run
        self._paced = paced
        self._pages_lock = threading.Lock()
        self._lock = threading.Lock()  # guards the rest
        self._submitted = threading.Condition(self._lock)
        self._drained = threading.Condition(self._lock)
        self._waiting: deque[Transfer] = deque()
        self._running: list[Transfer] = []
        self._deadlines: dict[Transfer, float] = {}  # of the transfers whose `done` has not been called
        self._open_bytes = 0
        self._stuck = False  # the running batch has a transfer that is overdue
        self._closed = False
        threading.Thread(target=self._work, name=f"kv-{name}", daemon=True).start()
        self._watchdog = threading.Thread(target=self._watch, name=f"kv-{name}-deadlines", daemon=True)
        self._watchdog.start()

    def submit(self, transfer: Transfer) -> None:
        with self._lock:
            if not (self._stuck or self._closed):
                self._open_bytes += transfer.size_bytes
                self._deadlines[transfer] = time.monotonic() + GRACE_S + self._open_bytes / MIN_BYTES_PER_S
                self._waiting.append(transfer)
                self._submitted.notify()
                return
        transfer.done(transfer)  # nothing queues behind a call that is overdue

    @contextmanager
    def using_pages(self, transfers: Iterable[Transfer]) -> Iterator[None]:
        """Keeps these transfers from ending, and so from losing their pages. Raises OverdueError if one has ended."""
        with self._pages_lock:
            if any(transfer.ended for transfer in transfers):
                raise OverdueError
            yield

    def end(self, transfers: Iterable[Transfer]) -> None:
        """Calls `done` for those that have not ended yet, once nothing touches their pages."""
        with self._lock:
            ending = [transfer for transfer in transfers if not transfer.ended]
            for transfer in ending:
                transfer.ended = True
        if not ending:
            return
        with self._pages_lock:
            pass  # a copy that began before this has finished, and no other can begin
        try:
            for transfer in ending:
                transfer.context.copy().run(transfer.done, transfer)  # we may be in the context of another
        finally:
            with self._lock:
                for transfer in ending:
                    del self._deadlines[transfer]
                    self._open_bytes -= transfer.size_bytes
                if self._closed:
                    self._drained.notify()

    def close(self) -> None:
        """Returns once every transfer has ended."""
        with self._lock:
            self._closed = True
            self._submitted.notify()
            self._drained.notify()
        self._watchdog.join()

    def _work(self) -> None:
        next_start = 0.0
        while self._wait_for_work():
            if (pause_s := next_start - time.monotonic()) > 0:
                time.sleep(pause_s)
            batch, has_room = self._take_batch()
            if self._paced and has_room:
                next_start = max(next_start, time.monotonic() - _BURST_BATCHES * _PACE_S) + _PACE_S
            self._attempt(batch)
            if len(batch) > 1:
                self.end(transfer for transfer in batch if transfer.is_complete)
                # Another's blocks may have stopped the shared call, so each of the rest gets a call of its own.
                for transfer in batch:
                    if not transfer.ended:
                        self._attempt([transfer])
                        self.end([transfer])
            with self._lock:
                self._running, self._stuck = [], False
            self.end(batch)

    def _wait_for_work(self) -> bool:
        """Returns False once the queue is closed and empty."""
        with self._lock:
            while not (self._waiting or self._closed):
                self._submitted.wait()
            return bool(self._waiting)

    def _take_batch(self) -> tuple[list[Transfer], bool]:
        """Returns the next batch, and whether it could have held more. A call carries only one trace."""
        batch, size_bytes, traces = list[Transfer](), 0, 0
        with self._lock:
            while self._waiting:
                transfer = self._waiting[0]
                if not transfer.ended:
                    size_bytes, traces = size_bytes + transfer.size_bytes, traces + transfer.is_traced
                    if batch and (size_bytes > COALESCED_BYTES or traces > 1):
                        break
                    batch.append(transfer)
                self._waiting.popleft()
            self._running = batch
        return batch, size_bytes < COALESCED_BYTES and traces <= 1

    def _attempt(self, batch: list[Transfer]) -> None:
        if not batch:
            return
        try:
            next((each for each in batch if each.is_traced), batch[0]).context.run(self._run, batch)
        except OverdueError:
            pass
        except Exception:  # the store is a cache: whatever goes wrong, the job can compute the blocks
            log.exception("a KV transfer failed", queue=self._name)

    def _watch(self) -> None:
        """Ends the transfers that are overdue.

        A new deadline is at least GRACE_S away, so polling that often misses none, and `submit` need not wake this
        thread.
        """
        while True:
            with self._lock:
                if self._closed and not self._deadlines:
                    return
                now = time.monotonic()
                deadlines = {transfer: at for transfer, at in self._deadlines.items() if not transfer.ended}
                if not (overdue := [transfer for transfer, at in deadlines.items() if at <= now]):
                    self._drained.wait(min([now + GRACE_S, *deadlines.values()]) - now)
                    continue
                self._stuck |= not set(overdue).isdisjoint(self._running)
            log.warning("the KV store is too slow, so transfers are given up", queue=self._name, count=len(overdue))
            self.end(overdue)
