"""The disk tier's folder and its files, as docs/kv-store.md describes them. Every call here blocks."""

import fcntl
import heapq
import os
import re
import secrets
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import structlog
from xxhash import xxh3_128

from splitfire.errors import ConfigError
from splitfire.rpc.arena import CHUNK_BYTES, Arena, Span
from splitfire.services.kvstore.extents import locate

log = structlog.get_logger()

FORMAT = 1
LOCK_WAIT_S = 3.0  # a store that was killed keeps its lock until the system has freed its memory

# The format and the identity are in a name, where damage to the contents of files cannot reach them.
_HOME = re.compile(r"splitfire-kv-v([0-9]+)-(.+)")
_STORE_ID = re.compile(r"[0-9a-f]{16}")
_KEY = re.compile(r"(?:[0-9a-f]{2}){1,64}")
_INCOMING = "incoming"
_MAGIC = b"SFKV"
_HEADER = struct.Struct("<4sIQ")  # the magic, the format and the block's size
_CHECKSUM_BYTES = 16
_FRAME_BYTES = _HEADER.size + _CHECKSUM_BYTES
_SECTOR_BYTES = 4096


def footprint_bytes(block_bytes: int) -> int:
    return -(-(block_bytes + _FRAME_BYTES) // _SECTOR_BYTES) * _SECTOR_BYTES


class BlockFiles:
    """Touches only the one subfolder that is its own. Any thread may read, and one at a time may do the rest."""

    def __init__(self, root: Path, numbers: Sequence[int] = (1,)) -> None:
        """Holds the first free one of these stores' folders until the process ends. Raises ConfigError or OSError."""
        folder = _claim(root, numbers)
        self.home = _find_home(folder) or folder / f"splitfire-kv-v{FORMAT}-{secrets.token_hex(8)}"
        self.home.mkdir(0o700, exist_ok=True)
        self.home.chmod(0o700)
        self.store_id = int(self.home.name.rpartition("-")[2], 16)
        self._local = threading.local()

    def scan(self, stopped: Callable[[], bool]) -> Iterator[tuple[bytes, int]]:
        """Each block's key and size, the least recently used first. No file is opened."""
        (self.home / _INCOMING).unlink(missing_ok=True)
        # A sort holds the GIL, and one of millions of files would silence the store.
        shelves = [sorted(self._list(shelf)) for shelf in range(256) if not stopped()]
        for _, key, size_bytes in heapq.merge(*shelves):
            if stopped():
                return
            yield key, size_bytes

    def find(self, keys: Sequence[bytes]) -> list[tuple[bytes, int]]:
        """Those that have a file, with their sizes."""
        found = []
        for key in filter(None, keys):
            with suppress(OSError):
                if stat.S_ISREG((status := self._path(key).lstat()).st_mode):
                    found.append((key, status.st_size - _FRAME_BYTES))
        return found

    def write(self, key: bytes, size_bytes: int, arena: Arena, extents: Sequence[Span], ok: Callable[[], bool]) -> bool:
        """The file appears whole or not at all, and only if `ok` says afterwards that the extents were the block's."""
        incoming, path = self.home / _INCOMING, self._path(key)
        self.home.mkdir(0o700, parents=True, exist_ok=True)  # someone may have cleared the cache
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

    def _list(self, shelf: int) -> Iterator[tuple[int, bytes, int]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.home / f"{shelf:02x}") as entries:
            for entry in entries:
                if _KEY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    yield status.st_mtime_ns, bytes.fromhex(entry.name), status.st_size - _FRAME_BYTES

    def _path(self, key: bytes) -> Path:
        return self.home / f"{key[0]:02x}/{key.hex()}"

    def _chunks(self, extents: Sequence[Span], size_bytes: int) -> Iterator[tuple[list[Span], memoryview]]:
        """A thread's one buffer stays in the processor's cache between the read, the checksum and the write."""
        if not hasattr(self._local, "buffer"):
            self._local.buffer = np.empty(CHUNK_BYTES, np.uint8).data
        for offset in range(0, size_bytes, CHUNK_BYTES):
            chunk = self._local.buffer[: size_bytes - offset]
            yield locate(extents, [(offset, len(chunk))]), chunk


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _claim(root: Path, numbers: Sequence[int]) -> Path:
    """The first store keeps the folder itself, so that its blocks are still found when the number changes."""
    folders = [root if number == 1 else root / f"store-{number}" for number in numbers]
    with suppress(FileExistsError):
        root.mkdir(0o700, parents=True)
    deadline = time.monotonic() + LOCK_WAIT_S
    while not (folder := next(filter(_lock, folders), None)):
        if time.monotonic() > deadline:
            raise ConfigError(
                f"--kv-dir {folders[0]} is in use by another store: "
                "give each store a folder of its own, or say how many share it with --kv-stores"
            )
        time.sleep(0.02)
    return folder


def _lock(folder: Path) -> bool:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return False
    return True


def _find_home(folder: Path) -> Path | None:
    homes = []
    for path in sorted(folder.iterdir()):
        if not (match := _HOME.fullmatch(path.name)):
            continue
        if int(match[1]) != FORMAT:
            log.warning("blocks of another format are left alone, and not used", folder=str(path))
        elif _STORE_ID.fullmatch(match[2]) and _is_own_folder(path):
            homes.append(path)
    return homes[0] if homes else None


def _is_own_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.geteuid()
