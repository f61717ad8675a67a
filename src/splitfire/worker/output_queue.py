"""The output queue: what a worker has yet to send to one gateway."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable

from splitfire.engine.jobs import Outputs
from splitfire.errors import RequestError
from splitfire.v1.worker_pb2 import RunResponse
from splitfire.worker.messages import write_outputs

# With this many updates unsent, steps share messages, so that the stream catches up.
_BEHIND_UPDATES = 256
# With this many, the gateway has stopped reading. A plain token takes far less memory, and counts for less.
MAX_UPDATES = 1 << 15
_PLAIN_TOKENS_AN_UPDATE = 16


class OutputQueue:
    def __init__(self, on_overflow: Callable[[], None]) -> None:
        self._on_overflow = on_overflow
        self._steps: deque[Outputs] = deque()
        self._updates = 0
        self._plain_tokens = 0  # of those
        self._notices: deque[RunResponse] = deque()
        self._has_output = asyncio.Event()
        self._closed = False
        self._error: RequestError | None = None

    def put(self, outputs: Outputs) -> None:
        if self._closed:
            return
        self._steps.append(outputs)
        self._updates += len(outputs)
        self._plain_tokens += len(outputs.job_ids)
        self._has_output.set()
        if self._updates - self._plain_tokens + self._plain_tokens // _PLAIN_TOKENS_AN_UPDATE > MAX_UPDATES:
            self._steps.clear()  # a tail is lost, never a middle, so the gateway can go on from what it has
            self.close()
            self._on_overflow()

    def notify(self, notice: RunResponse) -> None:
        """Sends a message ahead of the outputs that wait."""
        if not self._closed:
            self._notices.append(notice)
            self._has_output.set()

    def close(self, error: RequestError | None = None) -> None:
        """Ends the stream, after what has been put."""
        if not self._closed:
            self._closed, self._error = True, error
            self._has_output.set()

    async def messages(self) -> AsyncGenerator[RunResponse, None]:
        while True:
            if self._notices:
                yield self._notices.popleft()
            elif self._steps:
                yield self._take()
            elif self._error:
                raise self._error
            elif self._closed:
                return
            else:
                self._has_output.clear()
                await self._has_output.wait()

    def _take(self) -> RunResponse:
        steps = [self._steps.popleft() for _ in range(len(self._steps) if self._updates >= _BEHIND_UPDATES else 1)]
        self._updates -= sum(map(len, steps))
        self._plain_tokens -= sum(len(outputs.job_ids) for outputs in steps)
        return write_outputs(steps)
