"""Supervises the launcher's children: starts them, restarts those that die or hang, and shuts them down.

If a model's files have changed by the time that one of its workers loads them, every worker that loaded the old ones is
replaced. The gateway takes the new workers as a new version of that model, and no other model is touched.
"""

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from splitfire.config import WorkerConfig
from splitfire.errors import START_AGAIN, SplitfireError
from splitfire.launcher.child import ServiceConfig
from splitfire.launcher.model_files import ModelFiles, Stamp
from splitfire.launcher.model_watcher import ModelWatcher
from splitfire.launcher.service import Exit, Service
from splitfire.launcher.spawn import Child

TICK_S = 1.0
STOP_GRACE_S = 3.0  # for a service with nothing left to do
INTERRUPT_GRACE_S = 1.0


class Supervisor:
    """The launcher's event loop. Signals wake it, SIGCHLD among them, and it reads heartbeats once a tick."""

    def __init__(self, models: Sequence[ModelFiles]) -> None:
        self._models = [ModelWatcher(files) for files in models]
        self._services: list[Service] = []
        self._supervised: list[Service] = []  # those to restart
        self._signals: set[int] = set()
        self._serving = False
        self._tick_at_s = time.monotonic() + TICK_S
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._signalled_fd, wakeup = os.pipe()
        self._cleanup.callback(os.close, self._signalled_fd)
        self._cleanup.callback(os.close, wakeup)
        os.set_blocking(wakeup, False)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
            self._cleanup.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._stop(self._services, signal.SIGKILL)
            self._run(STOP_GRACE_S, lambda: _ended(self._services))
            self._run(STOP_GRACE_S, lambda: not self._kill_orphans())

    def start(self, service: Service, config: ServiceConfig, started: Child | None = None) -> None:
        service.start(config, self._stamp(service), started)
        self._services.append(service)
        self._supervised.append(service)

    def watch_start(self, timeout_s: float) -> bool:
        """Supervises for `timeout_s`. Returns False on SIGINT or SIGTERM, and raises if a service fails to start."""
        self._run(timeout_s, lambda: bool(self._signals))
        # It is not ready while it is in doubt whether files have changed.
        self._run(math.inf, lambda: bool(self._signals) or not any(each.is_checking for each in self._models))
        return not self._signals

    def serve(self, drain_timeout_s: float) -> None:
        """Keeps every service running until SIGINT or SIGTERM, and then ends them."""
        self._serving = True
        self._run(TICK_S, lambda: bool(self._signals))  # the first requests come before the import of numpy
        for model in () if self._signals else self._models:
            model.record_content()
        self._run(math.inf, lambda: bool(self._signals))

        def interrupted() -> bool:
            return signal.SIGINT in self._signals

        # The gateway's requests need the other services, so those are restarted for as long as it drains.
        gateways = [service for service in self._services if service.role == "gateway"]
        self._stop(gateways, signal.SIGTERM)
        self._run(drain_timeout_s + STOP_GRACE_S, lambda: interrupted() or _ended(gateways))
        if interrupted():
            self._stop(self._services, signal.SIGINT)  # it stays blocked until it can cut a drain short
        awaited, grace_s = (self._services, INTERRUPT_GRACE_S) if interrupted() else (self._supervised, STOP_GRACE_S)
        self._stop(self._services, signal.SIGTERM)
        self._run(grace_s, lambda: _ended(awaited))

    def _stop(self, services: list[Service], number: int) -> None:
        """Sends the services a signal, and stops restarting them."""
        self._supervised = [service for service in self._supervised if service not in services]
        for service in services:
            service.signal(number)

    def _run(self, timeout_s: float, done: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not done() and (now_s := time.monotonic()) < deadline_s:
            restarts_s = [service.restart_at_s for service in self._restartable()]
            wait_s = max(min(deadline_s, self._tick_at_s, *restarts_s) - now_s, 0)
            loading = [service for service in self._supervised if service.is_loading and self._model(service)]
            sources: list[int | Service] = [self._signalled_fd, *loading]
            readable = select.select(sources, [], [], wait_s)[0]
            if self._signalled_fd in readable:
                self._signals |= set(os.read(self._signalled_fd, 4096)) - {signal.SIGCHLD}
            # The files may change under a worker that is loading, up to the moment when it reports that it is ready.
            may_have_changed = {self._model(service) for service in loading if service.read_report()}
            self._reap_children()
            if time.monotonic() >= self._tick_at_s:
                # A late tick counts as one. Whatever held the launcher up, such as Ctrl-Z, held its children too.
                self._tick_at_s = time.monotonic() + TICK_S
                may_have_changed |= {*map(self._model, loading), *(each for each in self._models if each.error)}
                for service in self._services:
                    service.check(TICK_S)
            now_s = time.monotonic()  # a restart that falls due later has not had the model's files checked
            for model in self._models:
                self._watch(model, model in may_have_changed)
            if not done():
                self._restart_due(now_s)
                self._retire_outdated()

    def _reap_children(self) -> None:
        for pid, status in _reap():
            for service in self._services:
                if service.process and service.process.pid == pid:
                    exited = service.on_exit(status)
                    if service in self._supervised:
                        self._handle_exit(service, exited)

    def _handle_exit(self, service: Service, exited: Exit) -> None:
        if self._signals and (exited.status == 0 or not self._serving):  # the signal went to the whole group
            service.back_off()
            return
        if service.retire_by_s is not None:
            self._kill_orphans()
            return
        # The stack may serve before its slowest service has loaded. That one's refusal is still a failed start.
        if not service.ever_ready and (exited.error or not self._serving) and not exited.error.endswith(START_AGAIN):
            cause = exited.error or f"{service.role} (pid {exited.pid}) {exited.cause}, so the others were stopped"
            raise SplitfireError(f"{service.model_name}: {cause}" if self._models[1:] and service.model_name else cause)
        self._kill_orphans()
        _warn_of_restart(service, exited.error or exited.cause, pid=exited.pid)

    def _restartable(self) -> list[Service]:
        """Lists the services that lack a process, and wait for nothing but their back-off."""
        return [each for each in self._supervised if not each.process and not self._must_wait(each)]

    def _model(self, service: Service) -> ModelWatcher | None:
        return None if service.model is None else self._models[service.model]

    def _stamp(self, service: Service) -> Stamp:
        return model.stamp if (model := self._model(service)) else frozenset()

    def _must_wait(self, service: Service) -> bool:
        return bool((model := self._model(service)) and model.is_checking and not self._signals)

    def _watch(self, model: ModelWatcher, may_have_changed: bool) -> None:
        """Moves a model on to its files once they have changed and can be loaded, unless the stack is stopping."""
        if self._signals:
            return
        if changed := model.poll():
            _warn("a model's files have changed, so all of its workers restart", changed=changed)
        due = any(self._model(each) is model and each.restart_at_s <= time.monotonic() for each in self._restartable())
        if may_have_changed or (due and not model.error):  # files that cannot be loaded are checked once a tick
            model.check()

    def _restart_due(self, now_s: float) -> None:
        for service in self._restartable():
            if service.restart_at_s > now_s:
                continue
            if (model := self._model(service)) and model.error:
                _warn_of_restart(service, f"the model's files have changed, and cannot be loaded: {model.error}")
                continue
            try:
                service.restart(self._stamp(service))
            except OSError as error:  # such as a lack of memory, which may pass
                _warn_of_restart(service, f"could not be started: {error.strerror}")

    def _retire_outdated(self) -> None:
        for service in self._supervised:
            if service.process and isinstance(service.config, WorkerConfig) and service.stamp != self._stamp(service):
                service.retire(service.config.drain_timeout_s + STOP_GRACE_S)

    def _kill_orphans(self) -> bool:
        """Kills ranks that have lost their worker, and returns whether there were any.

        A rank dies with its worker, unless it was stopped before it could arrange that.
        """
        if not self._serving:
            return False
        import psutil

        services = {service.process.pid for service in self._services if service.process}
        found = False
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                # A shell that ran `exec splitfire serve` may have left children of its own.
                if child.pid not in services and any(word.startswith("splitfire.") for word in child.cmdline()):
                    child.kill()
                    found = True
        return found


def _ended(services: list[Service]) -> bool:
    return not any(service.process for service in services)


def _reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and the exit status of each child that has died, adopted ones too."""
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            yield reaped[0], os.waitstatus_to_exitcode(reaped[1])


def _warn_of_restart(service: Service, cause: str, **fields: int) -> None:
    model = {"model": service.model_name} if service.model_name else {}
    _warn("restarting", role=service.role, **model, **fields, cause=cause, wait_s=service.back_off())


def _warn(event: str, **fields: object) -> None:
    import structlog  # slow to import, and seldom needed

    from splitfire.telemetry.logs import configure_logging

    configure_logging("serve")
    structlog.get_logger().warning(event, **fields)
