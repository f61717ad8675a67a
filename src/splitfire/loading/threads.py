"""An ordered parallel map, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from splitfire.host import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8  # beyond this, the disk or the GIL is the limit


def ordered_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Maps `work` over `items` on threads, like Executor.map, but runs only a few items ahead of its consumer."""
    threads = min(usable_cores(), MAX_THREADS)
    pool = ThreadPoolExecutor(threads, "weights")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
