"""Shares --kv-dir among stores: which folder is whose, and what happens to those that no store holds.

Every call here blocks. A running store holds an exclusive `flock` on its folder.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import structlog

from splitfire.errors import ConfigError
from splitfire.services.kvstore.disk_files import FORMAT, BlockFiles, Stopped

log = structlog.get_logger()

LOCK_WAIT_S = 3.0  # a store that was killed keeps its lock until the system has freed its memory

# The format and the identity are in a name, where damage to the contents of files cannot reach them.
_HOME = re.compile(rf"splitfire-kv-v{FORMAT}-[0-9a-f]{{16}}")
_OTHER_FORMAT = re.compile(rf"splitfire-kv-v(?!{FORMAT}-)[0-9]+-.+")
_NUMBERED = re.compile(r"store-([2-9]|[1-9][0-9]+)")
_BAD_PATH = (errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class StoreFolder:
    """One store's folder, which it holds until the process ends, and its view of the others under --kv-dir.

    If the disk gives it no folder, `failure` says why, and `files` is an empty home that must not be written.
    """

    def __init__(self, root: Path, number: int | None = 1, stores: int = 1) -> None:
        """Takes the folder of store `number`, or else the first that is free. Raises ConfigError for a wrong path."""
        self.root, self.stores = root, stores
        self.failure: OSError | None = None
        self._held: Path | None = None
        new_name = f"splitfire-kv-v{FORMAT}-{secrets.token_hex(8)}"
        self.files = BlockFiles(root / new_name)
        try:
            self._held = _claim(root, [number] if number else range(1, stores + 1))
            self.files = BlockFiles(next(filter(_is_ours, _subfolders(self._held, _HOME)), self._held / new_name))
            for path in _subfolders(self._held, _OTHER_FORMAT):
                log.warning("blocks of another format are left alone, and not used", folder=str(path))
            self.files.create()
        except OSError as error:
            if error.errno in _BAD_PATH:
                raise ConfigError(f"cannot use --kv-dir {root}: {error.strerror}") from None
            self.failure = error

    def adopt_orphans(self, stopped: Stopped) -> None:
        """Takes over the blocks of the folders that are left from a larger --kv-stores, and removes those folders."""
        if self.failure:
            return
        for folder in self._folders():
            if folder == self._held or (folder != self.root and int(folder.name.removeprefix("store-")) > self.stores):
                with _warning_on_failure(folder):
                    for orphan in self._unused_homes(folder):
                        self.files.adopt(orphan, partial(self._must_leave, folder, stopped))
                    self._remove_if_empty(folder)

    def expire_unused(self, before_ns: int, stopped: Stopped) -> None:
        """Removes the blocks last used before that time from the folders of stores that are not running."""
        for folder in self._folders():
            with _warning_on_failure(folder):
                for home in self._unused_homes(folder):
                    home.expire(before_ns, partial(self._must_leave, folder, stopped))
                self._remove_if_empty(folder)

    def erase(self, stopped: Stopped) -> list[OSError]:
        """Removes the blocks, of any format, from every folder that no other store holds. Returns what went wrong."""
        failures: list[OSError] = []

        @contextmanager
        def noting_failure() -> Iterator[None]:
            try:
                yield
            except FileNotFoundError:  # another store is erasing it too
                pass
            except OSError as error:
                failures.append(error)

        folders = []
        with noting_failure():
            folders = self._folders()
        for folder in folders:
            must_leave = partial(self._must_leave, folder, stopped)
            with noting_failure():
                for path in () if must_leave() else _subfolders(folder, _HOME, _OTHER_FORMAT):
                    with noting_failure():
                        if not _is_ours(path):
                            raise PermissionError(errno.EPERM, "it belongs to another user", str(path))
                        if _HOME.fullmatch(path.name):
                            failures.extend(BlockFiles(path).clear(must_leave))
                        else:
                            shutil.rmtree(path, onerror=lambda _, name, info: _note(failures, name, info[1]))
                self._remove_if_empty(folder)
        if stopped():
            failures.append(OSError(errno.EINTR, "the store is stopping", str(self.root)))
        return failures

    def _folders(self) -> list[Path]:
        return [self.root, *_subfolders(self.root, _NUMBERED)] if self.root.exists() else []

    def _unused_homes(self, folder: Path) -> list[BlockFiles]:
        paths = [] if self._held_by_another(folder) else _subfolders(folder, _HOME)
        return [BlockFiles(path) for path in paths if path != self.files.home and _is_ours(path)]

    def _must_leave(self, folder: Path, stopped: Stopped) -> bool:
        """Returns whether work on a folder must end.

        The work holds no lock, which would keep the folder's store from starting.
        """
        return stopped() or self._held_by_another(folder)

    def _held_by_another(self, folder: Path) -> bool:
        with self._keeping_stores_out(folder) as free:
            return not free

    def _remove_if_empty(self, folder: Path) -> None:
        with self._keeping_stores_out(folder) as free:
            for home in self._unused_homes(folder) if free else ():
                home.remove_if_empty()
            if free and folder not in (self.root, self._held):
                with suppress(OSError):  # it has other files
                    folder.rmdir()

    @contextmanager
    def _keeping_stores_out(self, folder: Path) -> Iterator[bool]:
        """Gives False if another store holds the folder. The lock is shared, so two that only look do not collide."""
        fd = _lock(folder, fcntl.LOCK_SH)
        try:
            yield fd is not None or folder == self._held
        finally:
            if fd is not None:
                os.close(fd)


def _claim(root: Path, numbers: Sequence[int]) -> Path:
    """Locks the first free folder among those of `numbers`, and returns it.

    The first store keeps `root` itself, so that its blocks are still found when the number of stores changes.
    """
    folders = [root if number == 1 else root / f"store-{number}" for number in numbers]
    with suppress(FileExistsError):
        root.mkdir(0o700, parents=True)
    deadline = time.monotonic() + LOCK_WAIT_S
    while time.monotonic() < deadline:
        for folder in folders:
            with suppress(FileExistsError):
                folder.mkdir(0o700)
            if _lock(folder, fcntl.LOCK_EX) is not None:
                return folder
        time.sleep(0.02)
    root.stat()  # raises for a link to a folder that is gone
    raise ConfigError(
        f"--kv-dir {folders[0]} is in use by another store: "
        "give each store a folder of its own, or say how many share it with --kv-stores"
    )


def _lock(folder: Path, kind: int) -> int | None:
    """Returns the descriptor that holds the lock, or None if the folder is taken or has just been removed."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(fd), folder.stat()):
            return fd
    os.close(fd)
    return None


def _subfolders(folder: Path, *names: re.Pattern[str]) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if any(name.fullmatch(path.name) for name in names))
    return [path for path in paths if path.is_dir() and not path.is_symlink()]


def _is_ours(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def _note(failures: list[OSError], path: str, error: BaseException) -> None:
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
        failures.append(OSError(error.errno, error.strerror, str(path)))


@contextmanager
def _warning_on_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # another store got there first
        pass
    except OSError as error:
        log.warning("cannot clear up a folder that no store uses", folder=str(folder), cause=error.strerror)
