"""Tunes glibc's allocator for bursts of large requests: memory is reused while one lasts, and returned after it."""

import asyncio
import ctypes
import gc
import mmap
import os
import platform
from collections.abc import Callable

from splitfire.config import MIB

_INTERVAL_S = 2.0
_GROWTH_BYTES = 16 * MIB
_BURST_BYTES = 8 * MIB  # received in one interval
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Call it before any thread starts. Copying a large message into fresh pages takes several times as long."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 256 * MIB)
        _glibc.mallopt(_M_ARENA_MAX, 1)  # malloc_trim cannot shrink the top of any other arena


async def return_freed_memory(received_bytes: Callable[[], int]) -> None:
    """Runs until cancelled, and does no work while the process stays near its smallest size."""
    if not _glibc:
        return
    statm = os.open("/proc/self/statm", os.O_RDONLY)  # kept, since a flood may leave no file to spare
    smallest_bytes = collected_bytes = _resident_bytes(statm)
    while True:
        received_before = received_bytes()
        await asyncio.sleep(_INTERVAL_S)
        size_bytes = _resident_bytes(statm)
        smallest_bytes, collected_bytes = min(smallest_bytes, size_bytes), min(collected_bytes, size_bytes)
        if size_bytes > collected_bytes + 4 * _GROWTH_BYTES:
            gc.collect()  # the collector counts objects, not bytes, so a few large ones in a cycle never set it off
            collected_bytes = size_bytes
        if size_bytes > smallest_bytes + _GROWTH_BYTES and received_bytes() < received_before + _BURST_BYTES:
            await asyncio.to_thread(_glibc.malloc_trim, 0)


def _resident_bytes(statm: int) -> int:
    return int(os.pread(statm, 256, 0).split()[1]) * mmap.PAGESIZE
