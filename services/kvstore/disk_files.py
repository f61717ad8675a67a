"""The block files of one store, as docs/kv-store.md describes them. Every call here blocks."""

import errno
import heapq
import os
import re
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from splitfire.kv.client.arena import CHUNK_BYTES, Arena, Span
from splitfire.services.kvstore.extents import locate

FORMAT = 1
STAMP_STEP_NS = 1000  # between the times of use of blocks that were used together, which keeps their order

Stopped = Callable[[], bool]  # whether long work should end early

_KEY = re.compile(r"(?:[0-9a-f]{2}){1,64}")
_INCOMING = "incoming"
_EXPIRING = "expiring"  # an empty folder in each home whose files' times count towards the expiry
_SHELVES = [f"{shelf:02x}" for shelf in range(256)]
_MAGIC = b"SFKV"
_HEADER = struct.Struct("<4sIQ")  # the magic, the format and the block's size
_CHECKSUM_BYTES = 16
_FRAME_BYTES = _HEADER.size + _CHECKSUM_BYTES
_SECTOR_BYTES = 4096


def footprint_bytes(block_bytes: int) -> int:
    return -(-(block_bytes + _FRAME_BYTES) // _SECTOR_BYTES) * _SECTOR_BYTES


class Entry(NamedTuple):
    used_ns: int
    size_bytes: int


class BlockFiles:
    """The files in a home, `splitfire-kv-v1-ID/`. Any thread may read, and one at a time may do the rest.

    A file is ours only if its name is a key's. No other is touched.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.store_id = int(home.name.rpartition("-")[2], 16)
        self._local = threading.local()

    def create(self) -> None:
        """Makes the home if there is none, and closes it to other users."""
        if not self.home.exists():
            self.home.mkdir(0o700, parents=True)
            (self.home / _EXPIRING).mkdir(0o700)
        elif (mode := self.home.stat().st_mode) & 0o077:
            self.home.chmod(mode & 0o700)

    def check_writable(self) -> None:
        """Raises OSError if the disk is read-only or full. It also removes what a crash left half written."""
        incoming = self.home / _INCOMING
        incoming.unlink(missing_ok=True)
        try:
            with open(incoming, "wb", opener=_open) as file:
                file.write(bytes(_SECTOR_BYTES))
        finally:
            incoming.unlink(missing_ok=True)

    def scan(self, stopped: Stopped) -> Iterator[tuple[bytes, Entry]]:
        """Lists the blocks, the least recently used first. No file is opened.

        Blocks that were stored with no expiry start their time now, in the same order, as do those dated in the future.
        """
        # A sort holds the GIL, and one of millions of files would stall the store.
        shelves = [sorted(self._list(shelf)) for shelf in _SHELVES if not stopped()]
        expiring, now_ns = self._is_expiring(), time.time_ns()
        first_ns = now_ns - sum(map(len, shelves)) * STAMP_STEP_NS
        for index, (entry, key) in enumerate(heapq.merge(*shelves)):
            if index % 1024 == 0 and stopped():
                return
            if not expiring or entry.used_ns > now_ns:
                entry = entry._replace(used_ns=first_ns + index * STAMP_STEP_NS)
                with suppress(OSError):  # a read-only disk is still read
                    self.stamp(key, entry.used_ns)
            yield key, entry
        if not stopped():
            self._mark_expiring()

    def find(self, keys: Sequence[bytes], since_ns: int) -> list[tuple[bytes, int]]:
        """Returns the keys that have a file which has not expired, with their blocks' sizes."""
        found, expiring = [], self._is_expiring()
        for key in filter(None, keys):
            with suppress(OSError):
                status = self._path(key).lstat()
                if stat.S_ISREG(status.st_mode) and (status.st_mtime_ns >= since_ns or not expiring):
                    found.append((key, status.st_size - _FRAME_BYTES))
        return found

    def write(self, key: bytes, size_bytes: int, arena: Arena, extents: Sequence[Span], ok: Callable[[], bool]) -> bool:
        """Writes a block's file atomically.

        It appears only if `ok` says afterwards that the extents were still the block's.
        """
        incoming, path = self.home / _INCOMING, self._path(key)
        self.create()  # someone may have cleared the cache
        path.parent.mkdir(0o700, exist_ok=True)
        header = _HEADER.pack(_MAGIC, FORMAT, size_bytes)
        checksum = xxh3_128(key + header)
        try:
            with open(incoming, "wb", opener=_open) as file:
                file.write(header)
                for spans, chunk in self._chunks(extents, size_bytes):
                    arena.read(spans, chunk)
                    checksum.update(chunk)
                    file.write(chunk)
                file.write(checksum.digest())
            if kept := ok():
                incoming.replace(path)
            return kept
        finally:
            incoming.unlink(missing_ok=True)

    def read(self, key: bytes, size_bytes: int, arena: Arena, extents: Sequence[Span]) -> bool:
        """Fills the extents. False if the file is gone, damaged or another block's."""
        header = _HEADER.pack(_MAGIC, FORMAT, size_bytes)
        checksum = xxh3_128(key + header)
        try:
            with open(self._path(key), "rb", buffering=0, opener=_open) as file:
                if file.read(_HEADER.size) != header:
                    return False
                for spans, chunk in self._chunks(extents, size_bytes):
                    if file.readinto(chunk) != len(chunk):
                        return False
                    checksum.update(chunk)
                    arena.write(spans, chunk)
                return file.read(_CHECKSUM_BYTES) == checksum.digest()
        except OSError:
            return False

    def remove(self, key: bytes) -> None:
        self._path(key).unlink(missing_ok=True)

    def stamp(self, key: bytes, used_ns: int) -> None:
        with suppress(FileNotFoundError):
            os.utime(self._path(key), ns=(used_ns, used_ns), follow_symlinks=False)

    def adopt(self, orphan: "BlockFiles", stopped: Stopped) -> None:
        """Moves another home's blocks into this one, with their times of use."""
        for key, _ in orphan.scan(stopped):
            path = self._path(key)
            path.parent.mkdir(0o700, exist_ok=True)
            try:
                if not path.exists():
                    orphan._path(key).rename(path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EXDEV):  # another store took it; it is on another disk
                    raise
            orphan.remove(key)

    def expire(self, before_ns: int, stopped: Stopped) -> None:
        """Removes the blocks that were last used before that time."""
        for key, entry in self.scan(stopped):
            if entry.used_ns < before_ns:
                self.remove(key)

    def clear(self, stopped: Stopped) -> list[OSError]:
        """Removes every block that it can, so that a power cut brings none back. Returns what went wrong."""
        failures = []
        for shelf in _SHELVES:
            if stopped():
                break
            try:
                for entry in self._files(shelf):
                    try:
                        Path(entry).unlink(missing_ok=True)
                    except OSError as error:
                        failures.append(error)
            except OSError as error:
                failures.append(error)
            with suppress(OSError):
                (self.home / shelf).rmdir()
        try:
            if not stopped() and (self.home / _INCOMING).exists():
                (self.home / _INCOMING).unlink(missing_ok=True)
        except OSError as error:
            failures.append(error)
        if not failures:
            self._mark_expiring()
            self._sync()
        return failures

    def remove_if_empty(self) -> None:
        """Removes the home once it has no block. Files that are not ours keep the folders that they are in."""
        if not any(self._files(shelf) for shelf in _SHELVES):
            with suppress(OSError):
                (self.home / _INCOMING).unlink()
            for path in (*(self.home / name for name in (*_SHELVES, _EXPIRING)), self.home):
                with suppress(OSError):
                    path.rmdir()

    def _is_expiring(self) -> bool:
        return os.path.isdir(self.home / _EXPIRING)  # noqa: PTH112 - unlike Path.is_dir, it never raises

    def _mark_expiring(self) -> None:
        with suppress(OSError):
            (self.home / _EXPIRING).mkdir(0o700)

    def _sync(self) -> None:
        with suppress(OSError):  # not every file system can sync a folder
            fd = os.open(self.home, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def _files(self, shelf: str) -> list[os.DirEntry[str]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.home / shelf) as entries:
            return [entry for entry in entries if _KEY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)]
        return []

    def _list(self, shelf: str) -> Iterator[tuple[Entry, bytes]]:
        for file in self._files(shelf):
            with suppress(FileNotFoundError):
                status = file.stat()
                yield Entry(status.st_mtime_ns, status.st_size - _FRAME_BYTES), bytes.fromhex(file.name)

    def _path(self, key: bytes) -> Path:
        return self.home / f"{key[0]:02x}/{key.hex()}"

    def _chunks(self, extents: Sequence[Span], size_bytes: int) -> Iterator[tuple[list[Span], memoryview]]:
        """Yields each chunk's spans, with a buffer for its bytes.

        A thread's one buffer stays in the CPU's cache between the read, the checksum and the write.
        """
        if not hasattr(self._local, "buffer"):
            self._local.buffer = np.empty(CHUNK_BYTES, np.uint8).data
        for offset in range(0, size_bytes, CHUNK_BYTES):
            chunk = self._local.buffer[: size_bytes - offset]
            yield locate(extents, [(offset, len(chunk))]), chunk


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
