"""How much a gateway takes on. Refusing must cost far less than serving, or overload would feed itself."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import structlog

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.request import Request
from splitfire.services.gateway.workers import WorkerPool

log = structlog.get_logger()

# By default the queue is a few rounds of the workers' room, but holds an ordinary burst however small they are.
_QUEUED_ROUNDS = 3
_MIN_QUEUED = 256
_MIN_PROMPT_TOKENS = 1 << 18
MAX_TOKENIZING = 256
_LOG_INTERVAL_S = 10.0


@dataclass
class _Share:
    replies: int
    prompt_tokens: int = 0


class Admission:
    """Iterating gives the requests in flight."""

    def __init__(self, fleet: WorkerPool, max_queued: int | None) -> None:
        self.rejected = 0
        self._fleet = fleet
        self._max_queued = max_queued
        self._shares: dict[Request, _Share] = {}
        self._replies = 0
        self._prompt_tokens = 0
        self._tokenizing = 0
        self._next_log_s = 0.0

    def __len__(self) -> int:
        return len(self._shares)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._shares))

    @property
    def queued(self) -> int:
        """Replies that no worker runs."""
        return sum(each.queued if each.choices else share.replies for each, share in self._shares.items())

    def check(self, replies: int = 1) -> None:
        """Raises unless there is room. An idle gateway has room for any request."""
        room = self._fleet.room
        queue = max(_MIN_QUEUED, _QUEUED_ROUNDS * room.replies) if self._max_queued is None else self._max_queued
        if self._replies and self._replies + replies > room.replies + queue:
            raise self._refusal(f"{self._replies} replies in flight of at most {room.replies + queue}")
        self._check_tokens()

    def hold(self, generation: Request, replies: int) -> None:
        """Takes room for a request, in place of what it held. Raises if there is none."""
        self.release(generation)
        self.check(replies)
        self._shares[generation] = _Share(replies)
        self._replies += replies

    def add_tokens(self, generation: Request, prompt_tokens: int) -> None:
        """May raise too: a burst of long prompts is admitted before any of them has been counted."""
        self._check_tokens()
        self._shares[generation].prompt_tokens += prompt_tokens
        self._prompt_tokens += prompt_tokens

    def release(self, generation: Request) -> None:
        if share := self._shares.pop(generation, None):
            self._replies -= share.replies
            self._prompt_tokens -= share.prompt_tokens

    @contextmanager
    def tokenizing(self) -> Iterator[None]:
        """Takes room for a call that only tokenises. It needs no worker, but waits for the threads that prompts do."""
        if self._tokenizing >= MAX_TOKENIZING:
            raise self._refusal(f"{self._tokenizing} calls waiting for the tokeniser")
        self._tokenizing += 1
        try:
            yield
        finally:
            self._tokenizing -= 1

    def _check_tokens(self) -> None:
        max_tokens = max(_MIN_PROMPT_TOKENS, (1 + _QUEUED_ROUNDS) * self._fleet.room.kv_tokens)
        if self._max_queued is None and self._prompt_tokens >= max_tokens:
            raise self._refusal(f"{self._prompt_tokens} prompt tokens in flight of at most {max_tokens}")

    def _refusal(self, load: str) -> RequestError:
        self.rejected += 1
        if (now_s := time.monotonic()) >= self._next_log_s:
            self._next_log_s = now_s + _LOG_INTERVAL_S
            log.warning("turning requests away", load=load, rejected_so_far=self.rejected)
        return RequestError(f"the server is full, with {load}: try again", Code.RESOURCE_EXHAUSTED)
