"""Calls src/blocks.cpp, which moves a batch of blocks between pages in host memory and their stored form."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import POINTER, c_double, c_int32, c_int64, c_void_p
from functools import cache
from typing import Any

import xxhash

from splitfire.kernels.cache import Bytes, HostPages, KvCache
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import cache_of

_ERRORS = {
    -1: "the lease has expired",
    -2: "there is no memory for the block",
    -3: "a block's spans are outside the store's memory, or too short",
}


class _PageUnits(ctypes.Structure):
    _fields_ = (
        ("panels", abi.Cache),
        ("data", c_void_p),
        *((name, c_int64) for name in ("page_stride", "unit_stride", "token_bytes", "state_bytes")),
        ("numbers", c_void_p),
        ("first", c_int64),
        ("count", c_int64),
    )


class _StoredBytes(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_int64), ("populated", c_void_p))


@cache
def _functions() -> tuple[Any, c_void_p] | None:
    """Returns the native function, and the XXH3-64 of the C library inside the `xxhash` package for it to call."""
    try:
        library, hashes = abi.library(), ctypes.CDLL(vars(xxhash)["_xxhash"].__file__)
        # The first picks its instruction set at run time, and only newer builds for x86 have it.
        checksum = getattr(hashes, "XXH3_64bits_withSeed_dispatch", None) or hashes.XXH3_64bits_withSeed
    except (OSError, AttributeError, KeyError):
        return None
    arguments = (POINTER(_PageUnits), POINTER(_StoredBytes), c_void_p, c_int64, c_int32, c_void_p, c_double)
    return abi.declare(library, "move_blocks", c_int64, *arguments), ctypes.cast(checksum, c_void_p)


def is_available() -> bool:
    """Returns False on a host where the native library was not built, or `xxhash` hides its C functions."""
    return _functions() is not None


class BlockKernel:
    """Encodes and decodes one cache group's blocks. `numbers` are the places of the rank's units in a whole block."""

    def __init__(self, numbers: Sequence[int], token_bytes: int, state_bytes: int) -> None:
        functions = _functions()
        assert functions
        self._move, self._checksum = functions
        self._numbers = array("Q", numbers)
        self._unit_sizes = token_bytes, state_bytes

    def move(
        self,
        pages: HostPages,
        units: range,
        records: Sequence[Sequence[int]],
        stored: Bytes,
        populated: Bytes | None,
        encodes: bool,
        seconds: float,
    ) -> int:
        """Moves these of the rank's units for each block, without the GIL. Returns how many leading blocks were good.

        A record is a block's page, tokens, seed and number of spans, then each span's offset in `stored` and length.
        Raises OSError if `stored` has no memory behind it, or is needed after `seconds`.
        """
        data = pages.data
        panels = cache_of(KvCache(data, pages.panels)) if pages.panels else abi.Cache()
        numbers = self._numbers.buffer_info()[0]
        here = _PageUnits(panels, data.ctypes.data, *data.strides[:2], *self._unit_sizes, numbers, units[0], len(units))
        there = _StoredBytes(stored.ctypes.data, stored.size, None if populated is None else populated.ctypes.data)
        table = array("Q", [value for record in records for value in record])
        moved: int = self._move(here, there, table.buffer_info()[0], len(records), encodes, self._checksum, seconds)
        if moved < 0:
            raise OSError(_ERRORS[moved])
        return moved
