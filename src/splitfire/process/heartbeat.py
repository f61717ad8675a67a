"""The heartbeat that a service sends the launcher's watchdog. The event loop sends it, so it stops if that hangs."""

import contextlib
import os

HEARTBEAT = b"\0"
INTERVAL_S = 1.0

_waiting_fds: list[int] = []


def direct_to(fd: int) -> None:
    """Names the launcher's pipe, to which `start` will send heartbeats."""
    os.set_blocking(fd, False)
    _waiting_fds.append(fd)


def send_early(data: bytes) -> None:
    """Writes to the launcher's pipe, but only before the heartbeats have started."""
    for fd in _waiting_fds:
        with contextlib.suppress(OSError):  # as in `_send`
            os.write(fd, data)


def start() -> None:
    """Starts the heartbeats, which says that the service is ready. Does nothing if repeated, or with no launcher."""
    while _waiting_fds:
        _send(_waiting_fds.pop())


def _send(fd: int) -> None:
    import asyncio  # the launcher imports this module, and would start later for it

    with contextlib.suppress(OSError):  # the launcher is suspended and its pipe is full, or it is gone
        os.write(fd, HEARTBEAT)
    asyncio.get_running_loop().call_later(INTERVAL_S, _send, fd)
