"""The launcher's children: starting them, watching them without polling, and ending them."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from splitfire.cli.child import ServiceConfig, encode_orders
from splitfire.errors import SplitfireError

STOP_GRACE_S = 3.0
_MAX_REPORT_BYTES = 4096


@dataclass(frozen=True)
class _Child:
    role: str
    process: subprocess.Popen[bytes]


class Supervisor:
    """Each child holds the writing end of a pipe. It sends its last words there, and its death closes it."""

    def __init__(self) -> None:
        self._children: list[_Child] = []
        self._selector = selectors.DefaultSelector()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._cleanup.enter_context(self._selector)
        signalled, wakeup = os.pipe()
        self._cleanup.callback(os.close, wakeup)
        self._listen(signalled, None)
        os.set_blocking(wakeup, False)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup))
        for number in (signal.SIGINT, signal.SIGTERM):
            self._cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.process.wait()
        self._cleanup.close()

    def start(self, role: str, config: ServiceConfig, shared_fds: Sequence[int] = ()) -> None:
        report, child_end = os.pipe()
        # Ctrl-C goes to the whole process group. Children inherit this mask, so they leave it to the launcher.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "splitfire.cli.child", role],
                stdin=subprocess.PIPE,
                pass_fds=(child_end, *shared_fds),
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(child_end)
        self._children.append(child := _Child(role, process))
        self._listen(report, child)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:  # `watch` reports a child that is already dead
            process.stdin.write(encode_orders(config, report_fd=child_end))

    def watch(self, timeout_s: float | None = None) -> bool:
        """True when the time is up, False on SIGINT or SIGTERM. Raises if a child has failed."""
        events = [key for key, _ in self._selector.select(timeout_s)]
        if any(key.data is None for key in events):  # first, since a signal to the group ends children too
            return False
        if events:
            last_words = os.read(events[0].fd, _MAX_REPORT_BYTES).decode(errors="replace")
            raise SplitfireError(last_words or _describe_death(events[0].data))
        return True

    def stop(self) -> None:
        """Asks the children to end, in the order of their start. Leaving the `with` block kills those that do not."""
        deadline = time.monotonic() + STOP_GRACE_S
        for child in self._children:
            child.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children:
                child.process.wait(deadline - time.monotonic())

    def _listen(self, fd: int, child: _Child | None) -> None:
        self._cleanup.callback(os.close, fd)
        self._selector.register(fd, selectors.EVENT_READ, child)


def _describe_death(child: _Child) -> str:
    status = child.process.wait()
    cause = f"exited with status {status}"
    if status < 0:
        cause = f"was killed by {next((known.name for known in signal.Signals if known == -status), -status)}"
    return f"{child.role} (pid {child.process.pid}) {cause}, so the other services were stopped"
