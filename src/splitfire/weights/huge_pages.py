"""Memory for weights. Decode streams all of it for every token, and small pages would cost a TLB miss every 4 KiB."""

import mmap
from contextlib import suppress

import numpy as np

from splitfire.weights.tensor_file import Bytes

HUGE_PAGE_BYTES = 2 << 20


def map_file(fd: int, size_bytes: int) -> Bytes:
    """Shared and read-only. Linux itself aligns the mapping to a huge page on file systems that can supply them."""
    return _as_array(mmap.mmap(fd, size_bytes, mmap.MAP_SHARED, mmap.PROT_READ))


def private_memory(size_bytes: int) -> Bytes:
    memory = _as_array(mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE))
    return memory[-memory.ctypes.data % HUGE_PAGE_BYTES :][:size_bytes]


def _as_array(mapping: mmap.mmap) -> Bytes:
    """The array and its views keep the mapping alive."""
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
