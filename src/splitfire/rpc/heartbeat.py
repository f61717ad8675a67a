"""The sign of life that a service gives the launcher. It comes from the event loop, so it stops when that does."""

import contextlib
import os

BEAT = b"\0"
INTERVAL_S = 1.0

_waiting_fds: list[int] = []


def direct_to(fd: int) -> None:
    os.set_blocking(fd, False)
    _waiting_fds.append(fd)


def start() -> None:
    """Call it once the service is ready. It does nothing the second time, or with no launcher."""
    while _waiting_fds:
        _beat(_waiting_fds.pop())


def _beat(fd: int) -> None:
    import asyncio  # the launcher imports this module, and would start later for it

    with contextlib.suppress(OSError):  # the launcher is suspended and its pipe is full, or it is gone
        os.write(fd, BEAT)
    asyncio.get_running_loop().call_later(INTERVAL_S, _beat, fd)
