"""One request in flight: the buffer between its replies and the front door that sends them."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, Self, TypeVar

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.completion import Completion
from splitfire.services.gateway.output import CompletionOutput, Usage
from splitfire.services.gateway.response_budget import ResponseSize

# With this many tokens unsent, the client has stopped reading, and its jobs are paused until it goes on.
PAUSE_TOKENS = 256
# A client that has taken nothing for this long loses its request.
STALL_S = 60.0
_STALL_CHECKS = 6

T = TypeVar("T")


class OutputSink(Protocol):
    def write(self, outputs: Sequence[CompletionOutput]) -> None: ...

    def text_writer(self, choice: int) -> Callable[[str], None] | None: ...


class Request:
    """Iterating gives all the deltas since the last time, until every reply has ended. It raises on a failure."""

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.paused = False
        self.fingerprint = "fp_"
        self.choices = 0
        self.size: ResponseSize | None = None  # if the front door gathers the response
        self._prompt_tokens = 0
        self._replies_by_prompt: list[list[Completion]] = []
        self._unsent: list[CompletionOutput] = []
        self._unfinished = 0
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._new_future = asyncio.get_running_loop().create_future
        self._idle_checks = 0
        self._next_check: asyncio.TimerHandle | None = None

    def start(self, prompt_tokens: int, replies: list[Completion]) -> None:
        """Submits the replies to one prompt."""
        if self._error:
            raise self._error
        self._prompt_tokens += prompt_tokens
        self._replies_by_prompt.append(replies)
        self.choices += len(replies)
        self._unfinished += len(replies)
        for reply in replies:
            reply.start()

    def watch_reader(self, on_stall: Callable[[], None]) -> None:
        """A stalled reader is stuck in a write, where no error reaches it, so `on_stall` must free what it holds."""
        if self._waiter is None:
            self._idle_checks += 1
        if self._idle_checks > _STALL_CHECKS:
            self.fail(RequestError(f"the client read nothing for {STALL_S:g} seconds", Code.RESOURCE_EXHAUSTED))
            on_stall()
        else:
            loop = asyncio.get_running_loop()
            self._next_check = loop.call_later(STALL_S / _STALL_CHECKS, self.watch_reader, on_stall)

    @property
    def finished(self) -> bool:
        """Every reply has ended, and its last delta has been taken."""
        return self.choices > 0 and not self._unfinished and not self._unsent

    @property
    def queued(self) -> int:
        return sum(reply.queued for reply in self._replies())

    async def wait(self) -> None:
        """Before it has started: returns at `retry`, and raises at `fail`."""
        if not self._error:
            self._waiter = self._new_future()
            await self._waiter
        if self._error:
            raise self._error

    async def unless_failed(self, work: Coroutine[Any, Any, T]) -> T:
        """Before it has started: `fail` cancels the work, and raises."""
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._wake())
        try:
            while not task.done():
                await self.wait()
            return task.result()
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log one that `fail` has overtaken
            del task  # its exception's traceback has this frame

    def retry(self) -> None:
        self._wake()

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=sum(len(reply.token_ids) for reply in self._replies()),
            # A prompt's later replies find it cached by the first, which saved the client nothing.
            cached_tokens=sum(min(reply.cached_tokens for reply in replies) for replies in self._replies_by_prompt),
        )

    def put(self, delta: CompletionOutput) -> None:
        if self.size:
            self.size.count(delta)
            if self._error:  # it must not pass for finished
                return
        self._unsent.append(delta)
        if delta.finish_reason:
            self._unfinished -= 1
        if self._waiter:
            self._wake()
        elif len(self._unsent) >= PAUSE_TOKENS and not self.paused:
            self._set_paused(True)

    def fail(self, error: Exception) -> None:
        """Stops all the replies. The reader gets the deltas so far, and then the first error."""
        self._error = self._error or error
        for reply in self._replies():
            reply.end()
        self._wake()

    def close(self) -> None:
        if self._next_check:
            self._next_check.cancel()
        for reply in self._replies():
            reply.end()
        # Replies point back here, and the cycle would keep their tokens until a full collection.
        self._replies_by_prompt.clear()
        if self.size:
            self.size.release()
        self._error = self.size = None

    async def run(self, sink: OutputSink) -> None:
        """Passes every output to `sink`, until every completion has ended. It raises on a failure."""
        async for outputs in self:
            sink.write(outputs)

    def set_paused(self, paused: bool) -> None:
        self._set_paused(paused)

    @property
    def completion_tokens(self) -> int:
        return self.usage().completion_tokens

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[CompletionOutput]:
        while not self._unsent:
            if not self._unfinished:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            if self.paused:
                self._set_paused(False)
            self._waiter = self._new_future()
            await self._waiter
        self._idle_checks = 0
        deltas, self._unsent = self._unsent, []
        return deltas

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        for reply in self._replies():
            reply.set_paused(paused)

    def _replies(self) -> list[Completion]:
        return [reply for replies in self._replies_by_prompt for reply in replies]
