"""Returns freed memory to the operating system, which glibc does not do by itself after a burst of large requests."""

import asyncio
import ctypes
import gc
import mmap
import sys
from pathlib import Path

from splitfire.config import MIB

_INTERVAL_S = 2.0
_GROWTH_BYTES = 32 * MIB


async def return_freed_memory() -> None:
    """Runs until cancelled, and does no work while the process stays near its smallest size."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is None or sys.platform != "linux":
        return
    smallest_bytes = collected_bytes = _resident_bytes()
    while True:
        size_bytes = _resident_bytes()
        smallest_bytes, collected_bytes = min(smallest_bytes, size_bytes), min(collected_bytes, size_bytes)
        if size_bytes > collected_bytes + _GROWTH_BYTES:
            gc.collect()  # the collector counts objects, not bytes, so a few large ones in a cycle never set it off
            collected_bytes = size_bytes
        if size_bytes > smallest_bytes + _GROWTH_BYTES:
            await asyncio.to_thread(trim, 0)
        await asyncio.sleep(_INTERVAL_S)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
