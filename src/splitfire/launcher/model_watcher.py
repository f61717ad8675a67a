"""Decides whether a stack's model has changed on disk, without blocking the launcher's event loop."""

import signal
import threading

from splitfire.errors import SplitfireError
from splitfire.launcher.model_files import ModelFiles, Stamp, describe_change


class _HashThread(threading.Thread):
    """Hashes the model's files once. It is a daemon, so that the launcher can exit in the middle."""

    def __init__(self, files: ModelFiles, stamp: Stamp) -> None:
        super().__init__(name="model-hash", daemon=True)
        self.stamp = stamp
        self.result: bytes | BaseException | None = None
        self._files = files

    def run(self) -> None:
        try:
            self.result = self._files.content()
        except BaseException as error:
            self.result = error
        signal.raise_signal(signal.SIGCHLD)  # wakes the event loop, and is ignored once that has ended


class ModelWatcher:
    """Tracks the version of the model's files that the stack is to serve.

    A file that was only touched, or copied over itself, is no change, so files with a new stamp are hashed. That takes
    minutes for a large model, and runs on a thread. The thread touches no state here: `poll` applies its result.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.stamp = files.stamp()  # of the files that the stack is to serve
        self.error = ""  # why the changed files cannot be loaded yet
        self.is_checking = False  # the files have a new stamp, and whether they have changed is not yet known
        self._files = files
        self._content: bytes | None = None  # the hash of the files at `stamp`, once it is known
        self._checked_stamp = self.stamp  # of the files that were last hashed
        self._hashing: _HashThread | None = None

    def record_content(self) -> None:
        """Starts to hash the files that the services have loaded, for later files to be compared with."""
        if self._content is None:
            self._start_hashing(self.stamp)

    def check(self) -> None:
        """Starts to hash the files if their stamp is new."""
        stamp = self._files.stamp()
        self.is_checking = stamp != self._checked_stamp
        if self.is_checking:
            self._start_hashing(stamp)

    def poll(self) -> str | None:
        """Applies a hash that has finished. If the model has changed, `stamp` moves on, and the files are named."""
        if not self._hashing or (result := self._hashing.result) is None:
            return None
        stamp, self._hashing, changed = self._hashing.stamp, None, None
        if not isinstance(result, bytes | SplitfireError | OSError):
            raise result
        if not isinstance(result, bytes) and stamp != self.stamp:
            self._checked_stamp, self.error, self.is_checking = stamp, str(result), False
            return None
        content = result if isinstance(result, bytes) else None
        if self._files.stamp() == stamp:  # or else the hash may be of two versions
            if stamp != self.stamp and content != self._content:
                changed = describe_change(self.stamp, stamp)
            if changed or stamp == self.stamp:
                self.stamp, self._content = stamp, content
            self._checked_stamp, self.error = stamp, ""
        if self.is_checking:
            self.check()
        return changed

    def _start_hashing(self, stamp: Stamp) -> None:
        if not self._hashing:
            self._hashing = _HashThread(self._files, stamp)
            self._hashing.start()
