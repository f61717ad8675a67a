"""Memory for weights and KV. Decode streams it for every token, and small pages would cost a TLB miss every 4 KiB.

Each array, or any view of it, keeps its mapping alive.
"""

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np

from splitfire.kernels.cache import Bytes

HUGE_PAGE_BYTES = 2 << 20
_MAP_FIXED = 0x10


def map_file(fd: int, size_bytes: int) -> Bytes:
    """Maps a file, shared and read-only. Not every file system aligns a mapping, so it replaces aligned memory."""
    mapping, memory = _aligned(size_bytes, mmap.PROT_READ)
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    if call(memory.ctypes.data, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != memory.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    _ask_for_huge_pages(mapping)
    return memory


def private_memory(size_bytes: int) -> Bytes:
    mapping, memory = _aligned(size_bytes, mmap.PROT_READ | mmap.PROT_WRITE)
    _ask_for_huge_pages(mapping)
    return memory


def _aligned(size_bytes: int, protection: int) -> tuple[mmap.mmap, Bytes]:
    mapping = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE, protection)
    memory = np.frombuffer(mapping, np.uint8)
    return mapping, memory[-memory.ctypes.data % HUGE_PAGE_BYTES :][:size_bytes]


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)
