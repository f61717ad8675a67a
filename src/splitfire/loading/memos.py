"""Remembers in the cache folder what a pass over a checkpoint's files found. A memo is only ever a short cut."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from splitfire.files import cache_folder
from splitfire.kv.keys import digest
from splitfire.loading.locks import locked

MAX_MEMOS = 4096
_DIGEST_BYTES = 32
_SECOND_NS = 10**9


def remembered_digest(files: list[os.stat_result], compute: Callable[[], bytes]) -> bytes:
    """`compute()`, or what it gave before for files of the same identity."""
    identities = (f"{s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}".encode() for s in files)
    return remembered(digest(b"weights survey 1", *identities), compute, lambda: all(map(_is_settled, files)))


def remembered(key: bytes, compute: Callable[[], bytes], may_keep: Callable[[], bool] = lambda: True) -> bytes:
    """`compute()`, or what it gave before for this key."""
    path = cache_folder() / "digests" / key.hex()
    if value := _recall(path, key):
        return value
    with ExitStack() as held:
        # Ranks and workers start together. One reads the checkpoint, and the others wait for its memo.
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = path.with_suffix(".lock")
            held.enter_context(locked(lock, partial(os.open, lock, os.O_RDWR | os.O_CREAT, 0o600), wait=True))
            held.callback(lock.unlink, missing_ok=True)
        return _recall(path, key) or _memorised(path, key, may_keep(), compute)


def _recall(path: Path, key: bytes) -> bytes | None:
    with suppress(OSError):
        memo = path.read_bytes()
        if memo[-_DIGEST_BYTES:] == digest(key, memo[:-_DIGEST_BYTES]):
            return memo[:-_DIGEST_BYTES]
    return None


def _memorised(path: Path, key: bytes, keep: bool, compute: Callable[[], bytes]) -> bytes:
    value = compute()
    if keep:
        with suppress(OSError):
            path.write_bytes(value + digest(key, value))  # a torn write fails its check
            for old in sorted(path.parent.iterdir(), key=lambda memo: memo.stat().st_mtime_ns)[:-MAX_MEMOS]:
                old.unlink()
    return value


def _is_settled(status: os.stat_result) -> bool:
    """A file could change again within one tick of its file system's clock, and keep its identity."""
    tick_ns = 2 * _SECOND_NS if status.st_ctime_ns % _SECOND_NS == 0 else _SECOND_NS // 50
    return time.time_ns() - status.st_ctime_ns > tick_ns
