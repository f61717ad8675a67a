"""File locks on unfinished files and folders. A lock dies with its process, so an unlocked one was abandoned."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, open_path: Callable[[], int], *, wait: bool) -> Iterator[None]:
    """Locks `path`, which the holder may rename or remove. Without `wait`, raises BlockingIOError if it is taken."""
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
