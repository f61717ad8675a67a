"""Locks on unfinished files and folders. They die with their process, so what is not locked was abandoned."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, open_path: Callable[[], int], *, wait: bool) -> Iterator[None]:
    """Whoever holds the lock may rename or remove `path`. Without `wait`, BlockingIOError means that another does."""
    while True:
        fd = open_path()
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if _still_names(path, fd):
                yield
                return
        finally:
            os.close(fd)


def _still_names(path: Path, fd: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(fd))
    return False
