"""Requests and replies for which no worker has room, or for which there is no decode worker at all."""

import asyncio
from typing import Protocol

from splitfire.errors import Code, RequestError


class Waiter(Protocol):
    def retry(self) -> None:
        """The workers have changed. It keeps its place until it leaves."""

    def fail(self, error: RequestError) -> None: ...


class WaitingRoom:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._timers: dict[Waiter, asyncio.TimerHandle | None] = {}  # oldest first

    def enter(self, waiter: Waiter, has_worker: bool) -> None:
        """Only the time without any worker is limited: one that is merely full is getting through its queue."""
        timer = self._timers.setdefault(waiter)
        if has_worker and timer:
            timer.cancel()
            self._timers[waiter] = None
        elif not has_worker and not timer:
            self._timers[waiter] = asyncio.get_running_loop().call_later(self._timeout_s, self._give_up, waiter)

    def leave(self, waiter: Waiter) -> None:
        if timer := self._timers.pop(waiter, None):
            timer.cancel()

    def wake(self) -> None:
        for waiter in list(self._timers):
            if waiter in self._timers:
                waiter.retry()

    def _give_up(self, waiter: Waiter) -> None:
        self.leave(waiter)
        message = f"no decode worker was ready for this request within {self._timeout_s:g} s: /status has their states"
        waiter.fail(RequestError(message, Code.UNAVAILABLE))
