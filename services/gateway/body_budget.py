"""The budget for request bodies in memory, which HTTP and gRPC share."""

import asyncio
from typing import Self

from splitfire.config import MIB
from splitfire.errors import Code, RequestError

BODY_TIMEOUT_S = 60.0
_SMALL_BODY_BYTES = MIB
# A body of up to the first size may take the total to the second, so large bodies cannot crowd out small ones.
_BODY_CEILINGS = ((64 << 10, 288 * MIB), (_SMALL_BODY_BYTES, 256 * MIB), (float("inf"), 128 * MIB))


async def let_streams_run(size_bytes: int) -> None:
    """Pauses between two steps that each copy a large request, so that a token waits for at most one of them."""
    if size_bytes > _SMALL_BODY_BYTES:
        await asyncio.sleep(0.003)  # a token takes several turns of the event loop to reach its client


class BodyBudget:
    """Counts the bytes of the request bodies that a gateway holds."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.rejected = 0  # requests turned away for lack of room before they were read


class BodyShare:
    """One request's part of the budget, as a context manager that gives it back."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._bytes = 0

    def grow(self, more_bytes: int, expected_bytes: int = 0) -> None:
        """Counts bytes that have arrived, of a body that will have at least `expected_bytes`. Raises without room."""
        size_bytes = max(self._bytes + more_bytes, expected_bytes)
        ceiling = next(ceiling for most, ceiling in _BODY_CEILINGS if size_bytes <= most)
        if self._budget.held_bytes - self._bytes + size_bytes > ceiling:
            self._budget.rejected += 1
            message = f"the request bodies in flight would pass the limit of {ceiling // MIB} MiB: try again"
            raise RequestError(message, Code.RESOURCE_EXHAUSTED)
        self._budget.held_bytes += more_bytes
        self._bytes += more_bytes

    def admitted(self) -> None:
        """Gives back a small body's share, since admission bounds the number of such requests."""
        if self._bytes <= _SMALL_BODY_BYTES:
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._budget.held_bytes -= self._bytes
        self._bytes = 0
