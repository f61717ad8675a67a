"""Where disposable files live, and the digests that are remembered there."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from splitfire.spec.keys import digest

MAX_MEMOS = 4096
_DIGEST_BYTES = 32
_SECOND_NS = 10**9


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    # Unlike Path.expanduser, this does not raise for a user without a home.
    return Path(os.path.expanduser(os.environ.get("SPLITFIRE_CACHE_DIR") or f"{home}/splitfire"))  # noqa: PTH111


def remembered_digest(files: list[os.stat_result], compute: Callable[[], bytes]) -> bytes:
    """`compute()`, or what it gave before for files of the same identity. The memo is only ever a short cut."""
    identities = (f"{s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}".encode() for s in files)
    key = digest(b"weights digest 1", *identities)
    path = cache_folder() / "digests" / key.hex()
    with suppress(OSError):
        memo = path.read_bytes()
        if memo[_DIGEST_BYTES:] == digest(key, memo[:_DIGEST_BYTES]):
            return memo[:_DIGEST_BYTES]
    settled = all(map(_is_settled, files))
    value = compute()
    if settled:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(value + digest(key, value))  # a torn write fails the check above
            for old in sorted(path.parent.iterdir(), key=lambda memo: memo.stat().st_mtime_ns)[:-MAX_MEMOS]:
                old.unlink()
    return value


def _is_settled(status: os.stat_result) -> bool:
    """A file could change again within one tick of its file system's clock, and keep its identity."""
    tick_ns = 2 * _SECOND_NS if status.st_ctime_ns % _SECOND_NS == 0 else _SECOND_NS // 50
    return time.time_ns() - status.st_ctime_ns > tick_ns
