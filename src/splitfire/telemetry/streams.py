"""Standard output and error that neither block nor raise, so that a broken log costs only its own lines."""

import atexit
import io
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TextIO

MAX_WAITING_BYTES = 4 << 20  # for each stream
FLUSH_S = 0.5  # the longest that an exit or an error line waits for a reader
_LINE_OVERHEAD_BYTES = 48  # of a bytes object in a deque
_WAITING_SHARE = 0.01  # of the process's time, for all waits together

_sinks: dict[int, "_Sink"] = {}


def guard_streams() -> None:
    """Replaces `sys.stdout` and `sys.stderr`, which covers prints, warnings and tracebacks as well as log lines."""
    _occupy_closed_streams()
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(2)


def _occupy_closed_streams() -> None:
    """Keeps a socket or a file from taking the number of a closed standard stream, and then receiving log lines."""
    while (fd := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def dropped_lines() -> int:
    """Counts the lines of this process that standard output and error did not take."""
    return sum(sink.dropped for sink in _sinks.values())


def report_drops_with(describe: Callable[[int], str]) -> None:
    """Sets the function that words the line about dropped lines, once standard error works again."""
    if sink := _sinks.get(2):
        sink.describe_drops = describe


def flush_streams() -> None:
    """Waits for queued lines, for at most FLUSH_S for each stream. Call it before `os._exit`."""
    for sink in _sinks.values():
        sink.flush()


def _guarded(fd: int) -> TextIO:
    if fd not in _sinks:
        _sinks[fd] = _Sink(fd)
        atexit.register(_sinks[fd].flush, final=True)
    original = sys.stdout if fd == 1 else sys.stderr
    encoding = original.encoding if original else "utf-8"
    return io.TextIOWrapper(_Lines(_sinks[fd]), encoding, "backslashreplace", line_buffering=True)


def _describe_drops(count: int) -> str:
    return f"log lines were dropped: {count}"


class _Sink:
    """Writes to one descriptor, and counts the lines that it could not write.

    A regular file has no reader to wait for, so it is written at once, and its lines outlive a crash. Anything else is
    written by a thread, from a bounded queue: O_NONBLOCK would also change the descriptor for the shell that shares it.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.dropped = 0
        self.describe_drops: Callable[[int], str] | None = _describe_drops if fd == 2 else None
        self._reported = 0
        self._torn = False  # a failed write left half of a line
        self._changed = threading.Condition()  # reentrant, since a finaliser or a signal handler may log
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0  # of the batch that is being written too
        self._progress_s = self._credited_s = time.monotonic()
        self._credit_s = FLUSH_S
        self._is_file = stat.S_ISREG(os.fstat(fd).st_mode)
        if not self._is_file:
            threading.Thread(target=self._drain, name=f"log-{fd}", daemon=True).start()

    def put(self, data: bytes) -> None:
        with self._changed:
            if self._is_file:
                self._deliver(data)
            elif self._waiting_bytes + _cost(data) > MAX_WAITING_BYTES:
                self.dropped += data.count(b"\n")
            else:
                if not self._waiting_bytes:
                    self._progress_s = time.monotonic()
                self._waiting.append(data)
                self._waiting_bytes += _cost(data)
                self._changed.notify_all()

    def flush(self, final: bool = False) -> None:
        """Waits until the queue is empty. A reader that is already stuck, or is slow again and again, gets no wait."""
        with self._changed:
            now_s = time.monotonic()
            if now_s - self._progress_s > FLUSH_S:
                return
            self._credit_s = min(self._credit_s + _WAITING_SHARE * (now_s - self._credited_s), FLUSH_S)
            self._changed.wait_for(lambda: not self._waiting_bytes, FLUSH_S if final else self._credit_s)
            self._credited_s = time.monotonic()
            self._credit_s -= self._credited_s - now_s

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                # Up to PIPE_BUF, a write is atomic, so the lines of processes that share a pipe do not interleave.
                batch = [self._waiting.popleft()]
                size_bytes = len(batch[0])
                while self._waiting and (size_bytes := size_bytes + len(self._waiting[0])) <= select.PIPE_BUF:
                    batch.append(self._waiting.popleft())
            self._deliver(b"".join(batch))
            with self._changed:
                self._progress_s = time.monotonic()
                self._waiting_bytes -= sum(map(_cost, batch))
                self._changed.notify_all()

    def _deliver(self, data: bytes) -> None:
        if unwritten := self._write(data):
            with self._changed:
                self.dropped += unwritten.count(b"\n")
        elif self.describe_drops and not self._waiting and (count := self.dropped - self._reported):
            failed = self._write(f"{self.describe_drops(count)}\n".encode())
            self._reported += 0 if failed else count

    def _write(self, data: bytes) -> bytes:
        """Writes `data`, and returns what could not be written."""
        rest = b"\n" + data if self._torn else data
        while rest:
            try:
                count = os.write(self.fd, rest)
            except BlockingIOError:  # whoever started this process set O_NONBLOCK
                select.select([], [self.fd], [])
            except OSError:
                break
            else:
                self._torn, rest = not rest.endswith(b"\n", 0, count), rest[count:]
        self._torn &= bool(rest)
        return rest[-len(data) :]


def _cost(data: bytes) -> int:
    return len(data) + _LINE_OVERHEAD_BYTES


class _Lines(io.RawIOBase):
    """The binary stream beneath a guarded text stream, which hands it whole lines."""

    name = "<log>"

    def __init__(self, sink: _Sink) -> None:
        self._sink = sink

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._sink.fd

    def isatty(self) -> bool:
        return os.isatty(self._sink.fd)

    def write(self, data: Any) -> int:
        if chunk := bytes(data):
            self._sink.put(chunk)
        return len(chunk)
