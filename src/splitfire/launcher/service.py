"""A supervised service: its current process, its watchdog and its restart back-off."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitfire.config import GatewayConfig, WorkerConfig
from splitfire.launcher.child import ServiceConfig
from splitfire.launcher.model_files import Stamp
from splitfire.launcher.spawn import Child, spawn
from splitfire.process.heartbeat import HEARTBEAT
from splitfire.process.progress import Report, take_reports

FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 5.0
STABLE_S = 10.0  # a process that was ready, and lived this long, is no part of a crash loop
WATCHDOG_TIMEOUT_S = 7.0
_INSPECT_AFTER_S = 1.5  # one missed heartbeat is only jitter
_STARVED_SHARE = 0.05  # of the time spent waiting for a core or a disk counts, so that a dead disk is a hang too
_PIPE_BYTES = 1 << 16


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

    def __init__(self, role: str, shared_fds: Sequence[int] = (), model: int | None = None) -> None:
        self.role = role
        self.model = model  # a worker's: its place among the stack's models
        self.process: Child | None = None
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

    @property
    def model_name(self) -> str:
        """The name of a worker's model, or an empty string."""
        return next(iter(self.config.served_model_names), "") if isinstance(self.config, WorkerConfig) else ""

    def fileno(self) -> int:
        """Returns the pipe of the process's reports, for `select`."""
        assert self.process is not None
        return self.process.report_fd

    def start(self, config: ServiceConfig, stamp: Stamp, started: Child | None = None) -> None:
        """Starts a process, unless one has already been `started` with this config."""
        self.process = started or spawn(self.role, config, self._shared_fds)
        self.config, self.stamp, self.retire_by_s = config, stamp, None
        self._started_s = time.monotonic()
        self._watchdog = Watchdog(self.process.pid)
        self._error = b""

    def restart(self, stamp: Stamp) -> None:
        config = self.config
        self.start(replace(config, is_restart=True) if isinstance(config, GatewayConfig) else config, stamp)

    def signal(self, number: int) -> None:
        if self.process:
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
        os.close(self.process.report_fd)
        process, self.process = self.process, None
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
            report = os.read(self.fileno(), _PIPE_BYTES)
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
