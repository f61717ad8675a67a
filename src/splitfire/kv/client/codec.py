"""The bytes of a stored block.

A block is its units (one KV head of one layer) end to end, each followed by an 8-byte checksum. The checksum's seed
comes from the block's key and the unit's index, so bytes that are whole but in the wrong place fail too, and a rank
can take and check just the units that it holds.
"""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_client import BlockSlice
from splitfire.kv.keys import BLOCK_TOKENS

CHECKSUM_BYTES = 8


class BlockCodec:
    """Between a rank's pages and its slice of each block. Each thread encodes into a buffer of its own."""

    def __init__(self, groups: Sequence[GroupPages]) -> None:
        self._groups = groups
        self._runs = [_runs(group.own_units) for group in groups]
        self._most_bytes = max(
            len(each.own_units) * (each.unit_bytes(BLOCK_TOKENS) + CHECKSUM_BYTES) for each in groups
        )
        self._local = threading.local()

    def slice_bytes(self, block: Block) -> int:
        """0 if the rank has no layer of the block's group."""
        return len(self._groups[block.group].own_units) * self._stride(block)

    def slice_of(self, block: Block) -> BlockSlice:
        stride = self._stride(block)
        ranges = tuple((first * stride, count * stride) for first, count in self._runs[block.group])
        return BlockSlice(block.key, self._groups[block.group].block_units * stride, ranges, block.stripe)

    def encode(self, block: Block) -> memoryview:
        """Valid until this thread's next call."""
        if not hasattr(self._local, "buffer"):
            self._local.buffer = np.empty(self._most_bytes, np.uint8).data
        data: memoryview = self._local.buffer[: self.slice_bytes(block)]
        self._groups[block.group].copier.export_page(block.page, block.tokens, self._units(block, data))
        for place, checksum in self._checksums(block, data):
            data[place] = checksum
        return data

    def decode(self, block: Block, data: memoryview) -> bool:
        """Fills the page, unless the bytes are bad. No other process may be able to write to `data`."""
        if len(data) != self.slice_bytes(block):
            return False
        if any(data[place] != checksum for place, checksum in self._checksums(block, data)):
            return False
        self._groups[block.group].copier.import_page(block.page, block.tokens, self._units(block, data))
        return True

    def _stride(self, block: Block) -> int:
        return self._groups[block.group].unit_bytes(block.tokens) + CHECKSUM_BYTES

    def _units(self, block: Block, data: memoryview) -> NDArray[np.uint8]:
        return np.frombuffer(data, np.uint8).reshape(-1, self._stride(block))[:, :-CHECKSUM_BYTES]

    def _checksums(self, block: Block, data: memoryview) -> Iterator[tuple[slice, bytes]]:
        """Where each unit's checksum belongs, and what it should be."""
        stride, seed = self._stride(block), xxh3_64_intdigest(block.key)
        for unit, start in zip(self._groups[block.group].own_units, range(0, len(data), stride), strict=True):
            end = start + stride - CHECKSUM_BYTES
            yield slice(end, start + stride), xxh3_64_digest(data[start:end], seed ^ unit)


def _runs(units: Sequence[int]) -> list[tuple[int, int]]:
    """The first unit and the length of each stretch of consecutive ones."""
    runs: list[tuple[int, int]] = []
    for unit in units:
        if runs and sum(runs[-1]) == unit:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((unit, 1))
    return runs
