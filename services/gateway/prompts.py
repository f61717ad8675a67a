"""Encodes prompts without holding up the streams that share the event loop, or any smaller prompt."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from splitfire.services.gateway.prompt_tokenizer import PromptTokenizer, check_length, field_of, work_size
from splitfire.services.gateway.request import Limits, Prompt, Text, Tokens
from splitfire.services.gateway.tokenizer_process import TokenizerProcess
from splitfire.text.dialect import Chat, Dialect
from splitfire.text.tokenizer import Tokenizer

__all__ = ["PromptEncoder", "field_of"]

T = TypeVar("T")

# Up to this size, the work takes about as long as handing it to a thread would.
_INLINE_CHARS = 1024
# Up to this size, the work takes tens of milliseconds at most, so there is no need to stop it.
_SMALL_BYTES = 1 << 16
# A waiting job is passed by smaller ones that come within this time for each byte of the difference.
_PASSING_S_PER_BYTE = 1e-4
# The child process ends when it has been idle this long, which returns its memory.
_IDLE_S = 60.0
# After a job of this size it has grown by tens of megabytes, and ends sooner.
_HUGE_BYTES = 1 << 20
_IDLE_AFTER_HUGE_S = 1.0


class PromptEncoder:
    """Encodes small prompts in a thread, and large ones in a child process. Cancelling a call stops its work."""

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer = PromptTokenizer(tokenizer, dialect)
        self._small, self._large = _Queue("small-prompts"), _Queue("large-prompts")
        self._process: TokenizerProcess | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def encode(self, prompts: Sequence[Prompt], limits: Limits, spare_tokens: int = 0) -> list[list[int]]:
        """Each prompt must leave `spare_tokens` of the context free."""
        size = 0
        for prompt in prompts:
            check_length(prompt, chars := _content_chars(prompt), limits, spare_tokens)
            size += max(chars, work_size(prompt, _SMALL_BYTES - size))
        if len(prompts) == 1 and isinstance(prompts[0], Text) and len(prompts[0].text) <= _INLINE_CHARS:
            return self._tokenizer.encode(prompts, limits, spare_tokens)
        # Token ids are only checked, which is less work than sending them to the child.
        if size <= _SMALL_BYTES or all(isinstance(prompt, Tokens) for prompt in prompts):
            queue = self._small if size <= _SMALL_BYTES else self._large
            async with queue.turn(size):
                return await queue.run(self._tokenizer.encode, prompts, limits, spare_tokens)
        encoded: list[list[int]] = await self._in_child(size, "encode", [*map(_plain, prompts)], limits, spare_tokens)
        return encoded

    async def decode(self, token_ids: list[int]) -> str:
        if (size := len(token_ids)) > _SMALL_BYTES:
            return str(await self._in_child(size, "decode", token_ids))
        async with self._small.turn(size):
            return await self._small.run(self._tokenizer.decode, token_ids)

    def close(self) -> None:
        """Ends the child process, if there is one. It also ends by itself when the gateway does."""
        if self._process:
            self._process.kill()
            self._large.thread.submit(self._process.close)
            self._process = None

    async def _in_child(self, size: int, method: str, *arguments: object) -> Any:
        async with self._large.turn(size):
            if self._idle_timer:
                self._idle_timer.cancel()
            if not (self._process and self._process.alive):
                self.close()
                self._process = TokenizerProcess(self._tokenizer)
            try:
                return await self._large.run(self._process.call, method, *arguments)
            except asyncio.CancelledError:
                self.close()
                raise
            finally:
                idle_s = _IDLE_AFTER_HUGE_S if size > _HUGE_BYTES else _IDLE_S
                self._idle_timer = asyncio.get_running_loop().call_later(idle_s, self.close)


class _Queue:
    """A thread that takes one job at a time. Smaller jobs pass larger ones, but not for ever."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []  # a heap
        self._arrivals = count()
        self._busy = False

    @asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        """Waits until the job is next. The queue keeps nothing of the job, so a cancelled one is freed at once."""
        if self._busy:
            granted = asyncio.get_running_loop().create_future()
            heapq.heappush(
                self._waiting, (time.monotonic() + size * _PASSING_S_PER_BYTE, next(self._arrivals), granted)
            )
            try:
                await granted
            except asyncio.CancelledError:
                if not granted.cancelled():
                    self._pass_on()
                raise
        self._busy = True
        try:
            yield
        finally:
            self._pass_on()

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.thread, work, *arguments)

    def _pass_on(self) -> None:
        while self._waiting:
            if not (granted := heapq.heappop(self._waiting)[-1]).cancelled():
                granted.set_result(None)
                return
        self._busy = False


def _content_chars(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) for message in prompt.messages)
    return len(prompt.text) if isinstance(prompt, Text) else 0


def _plain(prompt: Prompt) -> Prompt:
    """Returns the prompt with no protobuf container in it, since those cannot be pickled."""
    if isinstance(prompt, Chat) and prompt.tool_use.only is not None:
        return replace(prompt, tool_use=replace(prompt.tool_use, only=list(prompt.tool_use.only)))
    return prompt
