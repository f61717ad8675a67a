"""Starts the processes of services. They import their code while the launcher is still finding the model."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from splitfire.launcher.child import PID, ServiceConfig, encode_start_message

CHILD_COMMAND = (sys.executable, "-P", "-m", "splitfire.launcher.child")
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")  # children are given folders, so they need neither


@dataclass(frozen=True)
class Child:
    """A service's process, which the caller must reap, and the pipe for its heartbeats and its fatal error."""

    pid: int
    report_fd: int


class Spawner:
    """A new process that imports the code of some roles, and waits for `start`.

    To start one service, it becomes that service. To start several, it forks them and exits, so the imports are paid
    for once. The launcher must then have called `host.adopt_orphans`.
    """

    def __init__(self, roles: Sequence[str], shared_fds: Sequence[int] = ()) -> None:
        self._report_fds: list[int] = []  # those that no Child owns yet
        self._child_fds: list[int] = []
        with contextlib.ExitStack() as unwanted, contextlib.ExitStack() as on_failure:
            for _ in roles:
                own_end, child_end = os.pipe()
                unwanted.callback(os.close, child_end)
                on_failure.callback(os.close, own_end)
                os.set_blocking(own_end, False)
                self._report_fds.append(own_end)
                self._child_fds.append(child_end)
            # Ctrl-C goes to the whole process group. Children inherit this mask, so they leave it to the launcher.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            unwanted.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            env = {name: value for name, value in os.environ.items() if name not in _HUB_TOKENS}
            self._process = subprocess.Popen(
                [*CHILD_COMMAND, *roles], stdin=subprocess.PIPE, pass_fds=(*self._child_fds, *shared_fds), env=env
            )
            on_failure.pop_all()
        self._inherited_fds = [*self._child_fds, *shared_fds]

    def start(self, configs: Sequence[tuple[str, ServiceConfig]]) -> list[Child]:
        """Starts at most one service for each of its roles. If forking fails, the list of processes ends early."""
        assert self._process.stdin is not None
        services = [(role, config, fd) for (role, config), fd in zip(configs, self._child_fds, strict=False)]
        with contextlib.suppress(BrokenPipeError), self._process.stdin:  # its death is noticed like any other
            self._process.stdin.write(encode_start_message(services, self._inherited_fds))
        if len(configs) == 1:
            self._process.returncode = 0  # or Popen would reap it behind the supervisor's back
            pids = [self._process.pid]
        else:
            self._process.wait()
            pids = [pid for fd in self._report_fds if (pid := _forked_pid(fd))]
        return [Child(pid, self._report_fds.pop(0)) for pid in pids]

    def close(self) -> None:
        """Ends the process if it has started nothing, and closes the pipes that were not used."""
        if self._process.returncode is None:
            with self._process:
                self._process.kill()
        while self._report_fds:
            os.close(self._report_fds.pop())


def spawn(role: str, config: ServiceConfig, shared_fds: Sequence[int]) -> Child:
    """Starts one service in a new process."""
    with contextlib.closing(Spawner([role], shared_fds)) as spawner:
        return spawner.start([(role, config)])[0]


def _forked_pid(report_fd: int) -> int | None:
    with contextlib.suppress(BlockingIOError):
        if data := os.read(report_fd, PID.size):
            return int(PID.unpack(data)[0])
    return None
