"""The time between SIGTERM and the end of a service."""

import asyncio
import signal
import time
from collections.abc import Callable

import structlog

log = structlog.get_logger()

_POLL_S = 0.02


async def drain(
    in_flight: Callable[[], int], timeout_s: float, expects_more: Callable[[], bool] = lambda: False
) -> None:
    """Returns when nothing is in flight or expected, when the time is up, or at a second signal."""
    hurry = asyncio.Event()
    # The launcher starts its children with SIGINT blocked. They hurry only on that, since a SIGTERM to the whole
    # process group reaches them twice.
    launched = signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    for number in [signal.SIGINT] if launched else [signal.SIGINT, signal.SIGTERM]:
        asyncio.get_running_loop().add_signal_handler(number, hurry.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if in_flight():
        log.info("draining", requests=in_flight(), timeout_s=timeout_s)
    deadline_s = time.monotonic() + timeout_s
    while in_flight() or expects_more():
        if hurry.is_set() or time.monotonic() >= deadline_s:
            if in_flight():
                log.warning("the drain is cut short", requests=in_flight())
            return
        await asyncio.sleep(_POLL_S)
