"""Tells a child that has hung from one that is loading, or that the machine keeps waiting."""

import contextlib

HANG_S = 7.0
_LOOK_AFTER_S = 1.5  # one missed beat is only jitter
_STARVED_SHARE = 0.05  # so that a wait for a dead disk ends too


class Silence:
    """The time for which a process could have sent a pulse, and did not."""

    def __init__(self, pid: int) -> None:
        self.was_ready = False
        self._pid = pid
        self._quiet_s = 0.0
        self._blamed_s = 0.0
        self._cpu_s: float | None = None

    @property
    def is_hang(self) -> bool:
        return self._blamed_s >= HANG_S

    def end(self) -> None:
        self.was_ready, self._quiet_s, self._blamed_s, self._cpu_s = True, 0.0, 0.0, None

    def lengthen(self, tick_s: float) -> None:
        self._quiet_s += tick_s
        if self._quiet_s < _LOOK_AFTER_S:
            self._blamed_s += tick_s
            return
        import psutil  # a start that is quick never needs it

        with contextlib.suppress(psutil.Error):  # it has just died
            process = psutil.Process(self._pid)
            if not self.was_ready:  # loading has no pulse, and may wait for a lock or a peer
                stopped = any(each.status() == psutil.STATUS_STOPPED for each in (process, *process.children()))
                self._blamed_s = self._blamed_s + tick_s if stopped else 0.0
                return
            states = {process.status()}
            for thread in process.threads() if psutil.LINUX else ():
                with contextlib.suppress(psutil.Error):
                    states.add(psutil.Process(thread.id).status())
            cpu_s = sum(process.cpu_times()[:2])
            used_s, self._cpu_s = cpu_s - (self._cpu_s or cpu_s), cpu_s
            if states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}:
                tick_s = min(tick_s, max(used_s, _STARVED_SHARE * tick_s))
            self._blamed_s += tick_s
