"""Copies that run one after another on a thread, and end on time whatever the store does."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import structlog

from splitfire.config import MIB
from splitfire.kv.client.pages import Block

# A copy may take this long, plus the time for its bytes and those ahead of it at the slowest rate worth waiting for.
GRACE_S = 3.0
MIN_BYTES_PER_S = 100 * MIB

log = structlog.get_logger()


class OverdueError(Exception):
    """The copy has been given up, and its pages may be someone else's."""


class Transfer:
    def __init__(self, blocks: list[Block], size_bytes: int, done: Callable[["Transfer"], None]) -> None:
        self.blocks = blocks
        self.size_bytes = size_bytes
        self.arrived: set[int] = set()  # the places of the blocks that are known to be at their destination
        self.tokens_sent = 0
        self.context = contextvars.copy_context()  # the asker's, which has its trace
        self.ended = threading.Event()
        self._done = done
        self._lock = threading.Lock()

    @contextmanager
    def using_pages(self) -> Iterator[None]:
        """The transfer cannot end, and so lose its pages, inside this."""
        with self._lock:
            if self.ended.is_set():
                raise OverdueError
            yield

    def end(self) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            self.ended.set()
        self._done(self)


class Lane:
    """A second thread keeps the deadlines, since the first may be stuck in a call to the store."""

    def __init__(self, name: str, copy: Callable[[Transfer], None]) -> None:
        self._name = name
        self._copy = copy
        self._queue: SimpleQueue[Transfer | None] = SimpleQueue()
        self._deadlines: SimpleQueue[tuple[float, Transfer] | None] = SimpleQueue()
        self._current: Transfer | None = None
        self._bytes_submitted = 0
        self._bytes_ended = 0  # apart from the above, so that each has one thread that writes it
        threading.Thread(target=self._work, name=f"kv-{name}", daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, name=f"kv-{name}-deadlines", daemon=True)
        self._watcher.start()

    def submit(self, transfer: Transfer) -> None:
        current = self._current
        if current and current.ended.is_set() and current is self._current:
            transfer.end()  # nothing queues behind a call that is overdue
            return
        self._bytes_submitted += transfer.size_bytes
        allowed_s = GRACE_S + (self._bytes_submitted - self._bytes_ended) / MIN_BYTES_PER_S
        self._deadlines.put((time.monotonic() + allowed_s, transfer))
        self._queue.put(transfer)

    def close(self) -> None:
        """Returns once every transfer has ended."""
        self._queue.put(None)
        self._deadlines.put(None)
        self._watcher.join()

    def _work(self) -> None:
        for transfer in iter(self._queue.get, None):
            self._current = transfer
            try:
                if not transfer.ended.is_set():
                    transfer.context.run(self._copy, transfer)
            except OverdueError:
                pass
            except Exception:  # the store is a cache: whatever goes wrong, the job can compute the blocks
                log.exception("a KV copy failed", lane=self._name)
            self._current = None
            transfer.end()

    def _watch(self) -> None:
        for deadline, transfer in iter(self._deadlines.get, None):
            if not transfer.ended.wait(deadline - time.monotonic()):
                log.warning("the KV store is too slow: a copy is given up", lane=self._name)
                transfer.end()
            self._bytes_ended += transfer.size_bytes
