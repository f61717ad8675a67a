"""Creates a folder atomically: it appears whole or not at all."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from splitfire.errors import ConfigError
from splitfire.loading.locks import locked

_PRIVATE = 0o700
_ACCESS_LIST = "system.posix_acl_access"


def check_vacant(target: Path) -> None:
    """Raises ConfigError unless `target` is absent, or is an empty folder that a rename can replace."""
    with _writing(target):
        if not os.path.lexists(target):
            return
        if not target.is_dir() or any(target.iterdir()):
            raise ConfigError(f"{target} already exists: name a new folder")
        if os.path.ismount(target.resolve()) or target.samefile("."):
            raise ConfigError(f"{target} is a mount point or the current folder: name a new folder inside it")


@contextmanager
def staged_folder(target: Path, source: Path) -> Iterator[Path]:
    """Yields a hidden sibling of `target` to fill. A run that was killed leaves it, and the next one clears it.

    It is private until it is whole. It then takes the permissions of `source`, and so do its subfolders.
    """
    check_vacant(target)
    final = target.resolve()
    staging = final.with_name(f".{final.name}.splitfire-partial")

    def open_staging() -> int:
        staging.mkdir(_PRIVATE, parents=True, exist_ok=True)
        return os.open(staging, os.O_RDONLY | os.O_NOFOLLOW)

    with _writing(target), locked(staging, open_staging, wait=False):
        try:
            _clear(staging)
            yield staging
            for path in (*staging.rglob("*"), staging):
                _sync(path)
                if path.is_dir():
                    copy_permissions(source / path.relative_to(staging), path)
            if final.exists():  # whoever made it may have closed it on purpose
                staging.chmod(staging.stat().st_mode & (final.stat().st_mode | _PRIVATE) & 0o7777)
            staging.rename(final)  # fails rather than replace a file, or a folder with files in it
        except BaseException:
            with suppress(OSError):
                _clear(staging)
                staging.rmdir()
            raise
        _sync(final.parent)


def copy_permissions(source: Path, target: Path) -> None:
    """Gives `target` the mode, access list and group of `source`. If the group stays another, it gains nothing."""
    status = source.stat()
    mode = status.st_mode & 0o777
    with suppress(OSError):  # we are not one of its members
        os.chown(target, -1, status.st_gid)
    if target.stat().st_gid != status.st_gid:
        shared = mode >> 3 & mode & 0o7
        mode = mode & _PRIVATE | shared << 3 | shared
    if sys.platform == "linux":
        with suppress(OSError):  # there is no list
            os.setxattr(target, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    with suppress(OSError):  # some file systems, such as FAT, have no modes
        target.chmod(mode)


def _clear(staging: Path) -> None:
    """Empties the folder, which may already have taken on read-only permissions."""
    for folder in (staging, *(path for path in staging.iterdir() if path.is_dir() and not path.is_symlink())):
        with suppress(OSError):
            folder.chmod(_PRIVATE)
    for leftover in staging.iterdir():
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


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
