"""The bytes of a stored block.

A block is its units (one KV head of one layer) end to end, each followed by an 8-byte checksum. The checksum's seed
comes from the block's key and the unit's index, so bytes that are whole but in the wrong place fail too, and a reader
can take and check just the units that it needs.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from splitfire.engine.interfaces import ModelRunner
from splitfire.scheduling.sequence import Block
from splitfire.spec.keys import BLOCK_TOKENS

CHECKSUM_BYTES = 8


class BlockCodec:
    """Only one thread may encode, since the buffer is reused."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._buffer = np.empty(self.block_bytes(BLOCK_TOKENS), np.uint8).data

    def block_bytes(self, tokens: int) -> int:
        return self._runner.kv_units * (tokens * self._runner.kv_unit_token_bytes + CHECKSUM_BYTES)

    def encode(self, block: Block) -> memoryview:
        """Valid until the next call."""
        data = self._buffer[: self.block_bytes(block.tokens)]
        self._runner.export_page(block.page, block.tokens, self._units(data))
        for place, checksum in self._checksums(block.key, data):
            data[place] = checksum
        return data

    def decode(self, block: Block, data: memoryview) -> bool:
        """Fills the page, unless the bytes are bad. No other process may be able to write to `data`."""
        if len(data) != self.block_bytes(block.tokens):
            return False
        if any(data[place] != checksum for place, checksum in self._checksums(block.key, data)):
            return False
        self._runner.import_page(block.page, block.tokens, self._units(data))
        return True

    def _units(self, data: memoryview) -> NDArray[np.uint8]:
        return np.frombuffer(data, np.uint8).reshape(self._runner.kv_units, -1)[:, :-CHECKSUM_BYTES]

    def _checksums(self, key: bytes, data: memoryview) -> Iterator[tuple[slice, bytes]]:
        """Where each unit's checksum belongs, and what it should be."""
        stride = len(data) // self._runner.kv_units
        seed = xxh3_64_intdigest(key)
        for unit, start in enumerate(range(0, len(data), stride)):
            end = start + stride - CHECKSUM_BYTES
            yield slice(end, start + stride), xxh3_64_digest(data[start:end], seed ^ unit)
