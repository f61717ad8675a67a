"""Receives gRPC messages from untrusted callers, in bounded memory."""

import asyncio
import itertools
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from splitfire.errors import Code, RequestError, TooLarge

# Health checks and reflection requests hold one name.
MAX_SMALL_MESSAGE_BYTES = 4096
_CHECK_S = 0.1
_NEVER = itertools.repeat(False)

M = TypeVar("M", bound=Message)


class ReaderBusy(RequestError):
    def __init__(self, slots: int) -> None:
        message = f"the server is already receiving {slots} large or slow messages, its limit: try again"
        super().__init__(message, Code.RESOURCE_EXHAUSTED)


class MessageReader:
    """Limits how many messages are being received at once.

    gRPC tells a message's size only once it has all of it, so each read may take the server's whole message limit.
    A call that is not being read holds at most its flow-control window. A message within that window has already
    arrived when its read begins, so only large or stalled ones keep a slot for long.
    """

    def __init__(self, slots: int, max_waiting: int, patience_s: float, deadline_s: float) -> None:
        """A read fails once it has stalled for `patience_s` while other calls wait, and after `deadline_s` anyway."""
        self._slots = self._free = slots
        self._max_waiting = max_waiting
        self._patience_s = patience_s
        self._deadline_s = deadline_s
        self._waiting: deque[asyncio.Future[bool]] = deque()

    async def read(self, context: Any, arriving: Iterator[bool] = _NEVER) -> bytes | None:
        """Returns the call's next message, or None if it has no more. The handler must have no deserialiser.

        `arriving` is asked at the start, and a few times a second, whether more of the message has come. It may raise.
        """
        await self._acquire()
        # It is never cancelled: gRPC would go on receiving. It ends with the call.
        reading = asyncio.ensure_future(context.read())
        reading.add_done_callback(self._release)
        next(arriving)
        started_s = progress_s = time.monotonic()
        while not (await asyncio.wait((reading,), timeout=_CHECK_S))[0]:
            now_s = time.monotonic()
            if next(arriving):
                progress_s = now_s
            elif self._waiting and now_s >= progress_s + self._patience_s:
                raise ReaderBusy(self._slots)
            if now_s >= started_s + self._deadline_s:
                raise RequestError(f"the request did not arrive within {self._deadline_s:g} s", Code.DEADLINE_EXCEEDED)
        message = reading.result()
        return None if message is grpc.aio.EOF else message

    async def _acquire(self) -> None:
        if self._free:
            self._free -= 1
            return
        if len(self._waiting) >= self._max_waiting:
            self._waiting.popleft().set_result(False)
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            granted = await asyncio.shield(turn)
        except asyncio.CancelledError:
            if not turn.done():
                self._waiting.remove(turn)
            elif turn.result():
                self._pass_on()
            raise
        if not granted:
            raise ReaderBusy(self._slots)

    def _release(self, reading: asyncio.Future[Any]) -> None:
        if not reading.cancelled():
            reading.exception()  # its call may have gone, and asyncio logs an exception that nobody took
        self._pass_on()

    def _pass_on(self) -> None:
        """Gives a slot to the newest waiter, so that a fresh call does not wait behind a flood of stalled ones."""
        if self._waiting:
            self._waiting.pop().set_result(True)
        else:
            self._free += 1


@contextmanager
def counting(counts: Counter[str], peer: str) -> Iterator[None]:
    """Adds one to a peer's count for the duration of the block, and drops a count of zero."""
    counts[peer] += 1
    try:
        yield
    finally:
        counts[peer] -= 1
        if not counts[peer]:
            del counts[peer]


def check_small(message: bytes | None) -> bytes:
    """Returns the message of a health check or a reflection request, if it is there and within their limit."""
    if message is None:
        raise RequestError("the call has no request message")
    if len(message) > MAX_SMALL_MESSAGE_BYTES:
        raise TooLarge(f"the message has {len(message)} bytes, but this method's limit is {MAX_SMALL_MESSAGE_BYTES}")
    return message


def parse(kind: type[M], message: bytes) -> M:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise malformed() from None


def malformed() -> RequestError:
    return RequestError("the request is not a valid protobuf message of this method's type")
