"""A new folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splitfire.errors import ConfigError
from splitfire.weights.locks import locked


def check_vacant(target: Path) -> None:
    """An empty folder will do, if a rename can replace it."""
    with _writing(target):
        if not os.path.lexists(target):
            return
        if not target.is_dir() or any(target.iterdir()):
            raise ConfigError(f"{target} already exists: name a new folder")
        if os.path.ismount(target.resolve()) or target.samefile("."):
            raise ConfigError(f"{target} is a mount point or the current folder: name a new folder inside it")


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields a hidden sibling of `target` to fill. A run that was killed leaves it, and the next one clears it."""
    check_vacant(target)
    final = target.resolve()
    staging = final.with_name(f".{final.name}.splitfire-partial")

    def open_staging() -> int:
        staging.mkdir(parents=True, exist_ok=True)
        return os.open(staging, os.O_RDONLY | os.O_NOFOLLOW)

    with _writing(target), locked(staging, open_staging, wait=False):
        try:
            for leftover in staging.iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            yield staging
            for path in (*staging.rglob("*"), staging):
                _sync(path)
            staging.rename(final)  # fails rather than replace a file, or a folder with files in it
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        _sync(final.parent)


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise ConfigError(f"another process is writing {target}") from None
    except OSError as error:
        raise ConfigError(f"cannot write {target}: {error.strerror or error}") from None


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
