"""A supervised service: its current process, its watchdog and its restart back-off."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from splitfire.launcher.child import ServiceConfig, encode_start_message
from splitfire.launcher.model_files import Stamp
from splitfire.process.heartbeat import HEARTBEAT
from splitfire.process.progress import Report, take_reports

CHILD_COMMAND = (sys.executable, "-P", "-m", "splitfire.launcher.child")
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 5.0
STABLE_S = 10.0  # a process that was ready, and lived this long, is no part of a crash loop
WATCHDOG_TIMEOUT_S = 7.0
_INSPECT_AFTER_S = 1.5  # one missed heartbeat is only jitter
_STARVED_SHARE = 0.05  # of the time spent waiting for a core or a disk counts, so that a dead disk is a hang too
_PIPE_BYTES = 1 << 16
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")  # children are given folders, so they need neither


@dataclass(frozen=True)
class Exit:
    """How a service's process ended."""

    pid: int
    status: int
    cause: str  # as in "was killed by SIGKILL"
    error: str  # the message that the service itself gave, if any


class Watchdog:
    """Detects a hung process, by the time for which it could have sent a heartbeat and did not.

    A process that is loading, or that waits for a core or a disk, has not hung.
    """

    def __init__(self, pid: int) -> None:
        self.was_ready = False
        self._pid = pid
        self._since_heartbeat_s = 0.0
        self._stalled_s = 0.0
        self._cpu_s: float | None = None

    @property
    def expired(self) -> bool:
        return self._stalled_s >= WATCHDOG_TIMEOUT_S

    def reset(self) -> None:
        """Records a heartbeat."""
        self.was_ready, self._since_heartbeat_s, self._stalled_s, self._cpu_s = True, 0.0, 0.0, None

    def tick(self, tick_s: float) -> None:
        """Records that `tick_s` has passed with no heartbeat."""
        self._since_heartbeat_s += tick_s
        if self._since_heartbeat_s < _INSPECT_AFTER_S:
            self._stalled_s += tick_s
            return
        import psutil  # a start that is quick never needs it

        with contextlib.suppress(psutil.Error):  # it has just died
            process = psutil.Process(self._pid)
            if not self.was_ready:  # loading sends no heartbeat, and may wait for a lock or a peer
                stopped = any(each.status() == psutil.STATUS_STOPPED for each in (process, *process.children()))
                self._stalled_s = self._stalled_s + tick_s if stopped else 0.0
                return
            states = {process.status()}
            for thread in process.threads() if psutil.LINUX else ():
                with contextlib.suppress(psutil.Error):
                    states.add(psutil.Process(thread.id).status())
            cpu_s = sum(process.cpu_times()[:2])
            used_s, self._cpu_s = cpu_s - (self._cpu_s or cpu_s), cpu_s
            if states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}:
                tick_s = min(tick_s, max(used_s, _STARVED_SHARE * tick_s))
            self._stalled_s += tick_s


class Service:
    """One service of the stack, across restarts. Its process writes heartbeats and a fatal error to a pipe."""

    def __init__(self, role: str, shared_fds: Sequence[int] = ()) -> None:
        self.role = role
        self.process: subprocess.Popen[bytes] | None = None
        self.ever_ready = False
        self.progress: Report = {}
        self.restart_at_s = 0.0
        self.stamp: Stamp = frozenset()  # of the model's files, when its process was told to load them
        self.retire_by_s: float | None = None  # when a process that is being replaced gets killed
        self._shared_fds = shared_fds
        self._backoff_s = FIRST_BACKOFF_S

    @property
    def is_loading(self) -> bool:
        return bool(self.process) and not self._watchdog.was_ready

    def fileno(self) -> int:
        """Returns the pipe of the process's reports, for `select`."""
        return self._report_fd

    def spawn(self) -> None:
        """Starts a process, which imports its code and then waits for `start`."""
        with contextlib.ExitStack() as unwanted, contextlib.ExitStack() as on_failure:
            self._report_fd, child_end = os.pipe()
            unwanted.callback(os.close, child_end)
            on_failure.callback(os.close, self._report_fd)
            os.set_blocking(self._report_fd, False)
            # Ctrl-C goes to the whole process group. Children inherit this mask, so they leave it to the launcher.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            unwanted.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            env = {name: value for name, value in os.environ.items() if name not in _HUB_TOKENS}
            self.process = subprocess.Popen(
                [*CHILD_COMMAND, self.role], stdin=subprocess.PIPE, pass_fds=(child_end, *self._shared_fds), env=env
            )
            on_failure.pop_all()
        self._child_end = child_end

    def discard(self) -> None:
        """Ends a process that was spawned and never started."""
        if self.process and self.process.stdin and not self.process.stdin.closed:
            with self.process:
                self.process.kill()
            self.process = None
            os.close(self._report_fd)

    def start(self, config: ServiceConfig, stamp: Stamp) -> None:
        if not self.process:
            self.spawn()
        assert self.process is not None and self.process.stdin is not None
        self.config, self.stamp, self.retire_by_s = config, stamp, None
        self._started_s = time.monotonic()
        self._watchdog = Watchdog(self.process.pid)
        self._error = b""
        with contextlib.suppress(BrokenPipeError), self.process.stdin:  # its death is noticed like any other
            self.process.stdin.write(encode_start_message(config, report_fd=self._child_end))

    def signal(self, number: int) -> None:
        if self.process:  # not Popen's own method, which would reap it behind the supervisor's back
            os.kill(self.process.pid, number)

    def retire(self, grace_s: float) -> None:
        """Asks the process to end, so that another can take its place. A later call kills it if it is overdue."""
        if self.retire_by_s is None:
            self.retire_by_s = time.monotonic() + grace_s
            self.signal(signal.SIGTERM)
        elif time.monotonic() > self.retire_by_s:
            self.signal(signal.SIGKILL)

    def check(self, tick_s: float) -> None:
        """Kills the process if it has hung, or has reported a fatal error and not exited."""
        if self.process and not self.read_report():
            self._watchdog.tick(tick_s)
            if self._watchdog.expired or self._error:
                self.signal(signal.SIGKILL)

    def on_exit(self, status: int) -> Exit:
        """Records the exit status of the process, which the caller has reaped."""
        assert self.process is not None
        self.read_report()
        os.close(self._report_fd)
        process, self.process = self.process, None
        process.returncode = status
        if self._watchdog.was_ready and time.monotonic() - self._started_s > STABLE_S:
            self._backoff_s = FIRST_BACKOFF_S
        cause = f"sent no heartbeat for {WATCHDOG_TIMEOUT_S:.0f} s" if self._watchdog.expired else _describe(status)
        return Exit(process.pid, status, cause, self._error.decode(errors="replace"))

    def back_off(self) -> float:
        """Sets the time of the next start, and returns the wait."""
        wait_s, self._backoff_s = self._backoff_s, min(2 * self._backoff_s, MAX_BACKOFF_S)
        self.restart_at_s = time.monotonic() + wait_s
        return wait_s

    def read_report(self) -> bool:
        """Reads what the process has written to its pipe, and returns whether there was anything."""
        try:
            report = os.read(self._report_fd, _PIPE_BYTES)
        except BlockingIOError:
            return False
        progress, report = take_reports(report)
        self.progress = self.progress if progress is None else progress
        if HEARTBEAT in report:
            self._watchdog.reset()
            self.ever_ready = True
        self._error += report.replace(HEARTBEAT, b"")
        return bool(report)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {next((known.name for known in signal.Signals if known == -status), -status)}"
