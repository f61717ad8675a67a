"""A request to generate: its completions, and the path of its outputs to the API that sends them."""

import asyncio
from collections.abc import Callable, Sequence, Set
from typing import Protocol, Self

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.adapters import ServedAdapter
from splitfire.services.gateway.admission import BodyShare, ResponseSize
from splitfire.services.gateway.completion import Completion
from splitfire.services.gateway.output import CompletionOutput, TextWriter, Usage
from splitfire.services.gateway.request_state import RequestState, RequestStatus
from splitfire.services.gateway.served_model import GenerativeModel, unique_fingerprint
from splitfire.services.gateway.tenants import Account
from splitfire.services.gateway.worker_job import CompletionStatus

# With this many outputs unread, the client has stopped reading, and its jobs are paused until it goes on.
PAUSE_TOKENS = 256
# A client that has taken nothing for this long loses its request.
STALL_S = 60.0
_STALL_CHECKS = 6


class OutputSink(Protocol):
    """Where an API takes a request's outputs. It is called within the worker's step, and must not block."""

    def write(self, outputs: Sequence[CompletionOutput]) -> None: ...

    def text_writer(self, choice: int) -> TextWriter | None:
        """Returns a quicker way to write a choice's later tokens that have only text, if the response has one."""


class Request(RequestState):
    """One request to generate, from its admission to its end.

    An API gets the outputs in one of two ways. `run` pushes each into a sink as it arrives, with no task switch.
    Iterating gives all that have arrived since the last time, for a writer that has to be awaited.
    """

    model: GenerativeModel

    def __init__(self, request_id: str, model: GenerativeModel, account: Account) -> None:
        super().__init__(request_id, model, account)
        self.completions: list[Completion] = []  # prompt by prompt, n to each
        self.fingerprint = ""
        # These are set while it is prepared.
        self.adapter: ServedAdapter | None = None
        self.prompt_token_ids: list[list[int]] = []
        self.unenforced: Sequence[str] = ()  # the schema keywords that its grammar does not enforce
        self.response_size: ResponseSize | None = None  # if the API gathers the response
        self.fetched = BodyShare(model.images.fetched)  # the files of its images' URLs

        self._numerics: Set[tuple[bytes, str]] = frozenset()  # the workers' at its start
        self._unfinished = 0
        self._unread: list[CompletionOutput] = []
        self._sink: OutputSink | None = None
        self._idle_checks = 0
        self._next_check: asyncio.TimerHandle | None = None

    # What an API uses.

    async def run(self, sink: OutputSink) -> None:
        """Passes every output to `sink`, and returns when the last has been written. It raises on a failure."""
        self._sink, unread, self._unread = sink, self._unread, []
        try:
            if len(unread) >= PAUSE_TOKENS:  # they paused it; from now on only the sink does
                self.set_paused(False)
            if unread:
                sink.write(unread)
            while self.status is not RequestStatus.FINISHED:
                await self._wait()
        finally:
            self._sink = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[CompletionOutput]:
        while not self._unread:
            if self.status is RequestStatus.FINISHED:
                raise StopAsyncIteration
            if self._error:
                raise self._error
            if self.status is RequestStatus.PAUSED:
                self.set_paused(False)
            self._waiter = self._loop.create_future()
            await self._waiter
        self._idle_checks = 0
        outputs, self._unread = self._unread, []
        return outputs

    def set_paused(self, paused: bool) -> None:
        """Pauses or resumes its jobs, as its client's connection fills and drains. Tokens on their way still come."""
        if self.status is (RequestStatus.RUNNING if paused else RequestStatus.PAUSED):
            self._enter(RequestStatus.PAUSED if paused else RequestStatus.RUNNING)
            self._idle_checks = 0
            for completion in self.completions:
                completion.set_paused(paused)

    @property
    def finished(self) -> bool:
        """Whether every completion has ended, and the API has taken the last output."""
        return self.status is RequestStatus.FINISHED and not self._unread

    @property
    def completion_tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)

    def usage(self) -> Usage:
        completions = self.completions
        n = len(completions) // len(self.prompt_token_ids) if completions else 1
        by_prompt = (completions[at : at + n] for at in range(0, len(completions), n))
        # A prompt's later completions find it cached by the first, which saved the client nothing.
        cached = (min(completion.cached_tokens for completion in each) for each in by_prompt)
        return Usage(
            prompt_tokens=sum(map(len, self.prompt_token_ids)),
            completion_tokens=self.completion_tokens,
            cached_tokens=sum(cached),
            reasoning_tokens=sum(completion.output.reasoning_tokens for completion in completions),
        )

    def statuses(self) -> list[CompletionStatus]:
        return [each.status for each in self.completions] or [CompletionStatus.QUEUED]

    # The steps of its life, which `Gateway.generate` takes in order.

    def start(self, completions: list[Completion], on_stall: Callable[[], None]) -> None:
        """Submits its completions. A stalled API is stuck in a write, so `on_stall` must release the request."""
        self.account.start(sum(map(len, self.prompt_token_ids)) + sum(each.expected_tokens for each in completions))
        self._enter(RequestStatus.RUNNING)
        self.fingerprint, self._numerics = self.model.fingerprint(self.adapter), self.model.workers.numerics()
        self.completions, self._unfinished = completions, len(completions)
        for completion in completions:
            completion.start()
        self._check_reader(on_stall)

    def close(self) -> None:
        if self._next_check:
            self._next_check.cancel()
        super().close()
        self.completions = []
        self.fetched.release()
        if self.response_size:
            self.response_size.release()
        self.response_size = self._next_check = None

    # What its completions and the queues call.

    def put(self, outputs: Sequence[CompletionOutput]) -> None:
        """Takes one completion's next outputs."""
        if size := self.response_size:
            for output in outputs:
                if output.token_id is not None:
                    size.count_token(len(output.text) + len(output.reasoning))
        if self._error:
            return
        if outputs[-1].finish_reason and self.model.workers.numerics() != self._numerics:
            self.fingerprint = unique_fingerprint()  # two kinds of worker may have had a part in it
        if sink := self._sink:
            sink.write(outputs)
        else:
            self._unread += outputs
            if self._waiter:
                self._wake()
            elif len(self._unread) >= PAUSE_TOKENS:
                self.set_paused(True)
        if outputs[-1].finish_reason:
            self._unfinished -= 1
            if not self._unfinished:
                self._enter(RequestStatus.FINISHED)
                if size:
                    size.complete()
                self._wake()

    def text_writer(self, choice: int) -> TextWriter | None:
        """Returns the sink's writer of plain text for a choice, if its tokens need not pass through `put`."""
        return self._sink.text_writer(choice) if self._sink and not self.response_size else None

    def _end_work(self) -> None:
        for completion in self.completions:
            completion.end()

    def _check_reader(self, on_stall: Callable[[], None]) -> None:
        if self._waiter is None or self.status is RequestStatus.PAUSED:
            self._idle_checks += 1
        if self._idle_checks > _STALL_CHECKS:
            self.fail(RequestError(f"the client read nothing for {STALL_S:g} seconds", Code.RESOURCE_EXHAUSTED))
            on_stall()
        else:
            self._next_check = self._loop.call_later(STALL_S / _STALL_CHECKS, self._check_reader, on_stall)
