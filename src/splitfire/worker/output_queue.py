"""What a worker has yet to tell one gateway."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable

from splitfire.engine.jobs import Update
from splitfire.errors import RequestError
from splitfire.v1.worker_pb2 import RunResponse
from splitfire.worker.messages import write_updates

# With this many updates unsent, steps share messages, so that the stream catches up.
_BEHIND_UPDATES = 256
# With this many, the gateway has stopped reading.
MAX_UPDATES = 1 << 15


class Outbox:
    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self._on_overflow = on_overflow
        self._steps: deque[list[Update]] = deque()
        self._updates = 0
        self._notices: deque[RunResponse] = deque()
        self._has_news = asyncio.Event()
        self._closed = False
        self._error: RequestError | None = None

    def put(self, updates: list[Update]) -> None:
        if self._closed:
            return
        self._steps.append(updates)
        self._updates += len(updates)
        self._has_news.set()
        if self._updates > MAX_UPDATES:
            self._steps.clear()  # a tail is lost, never a middle, so the gateway can go on from what it has
            self.close()
            self._on_overflow()

    def notify(self, notice: RunResponse) -> None:
        """It overtakes the updates."""
        if not self._closed:
            self._notices.append(notice)
            self._has_news.set()

    def close(self, error: RequestError | None = None) -> None:
        """What has been put is still sent."""
        if not self._closed:
            self._closed, self._error = True, error
            self._has_news.set()

    async def messages(self) -> AsyncGenerator[RunResponse, None]:
        while True:
            if self._notices:
                yield self._notices.popleft()
            elif self._steps:
                yield write_updates(self._take())
            elif self._error:
                raise self._error
            elif self._closed:
                return
            else:
                self._has_news.clear()
                await self._has_news.wait()

    def _take(self) -> list[Update]:
        updates = self._steps.popleft()
        if self._updates >= _BEHIND_UPDATES:
            while self._steps:
                updates += self._steps.popleft()
        self._updates -= len(updates)
        return updates
