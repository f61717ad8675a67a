"""Converts between a rank's pages and the bytes of stored blocks.

A block is its units (one head of one layer) end to end, each followed by an 8-byte checksum. The checksum's seed comes
from the block's key and the unit's number, so bytes that are whole but in the wrong place fail too, and a rank can take
and check just the units that it holds.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from splitfire.kernels.cache import Bytes, HostCopier, HostPages, StagedCopier
from splitfire.kernels.cpu import blocks as native
from splitfire.kv.client.arena import Span
from splitfire.kv.client.pages import Block, GroupPages
from splitfire.kv.client.store_client import BlockSlice
from splitfire.kv.client.transports import Placements, StoreError
from splitfire.kv.keys import BLOCK_TOKENS

CHECKSUM_BYTES = 8


class BlockCodec:
    """Encodes and decodes one rank's slice of each block, from any thread.

    A unit reaches its page only after its checksum has passed, so a bad block leaves at most some good units there.
    """

    def __init__(self, groups: Sequence[GroupPages]) -> None:
        self._groups = groups
        self._layout = cache(partial(_slice_layout, groups))
        batched = all(isinstance(group.copier, HostCopier | StagedCopier) for group in groups)
        # Without native code, blocks go one at a time through `export_page`, `import_page` and Python's checksums.
        self.is_native = batched and native.is_available()
        self._native = [_NativeGroup(group) for group in groups] if self.is_native else []

    def slice_bytes(self, block: Block) -> int:
        """Returns the size of the rank's part of a block, which is 0 if it has no layer of the block's group."""
        return self._layout(block.group, block.tokens)[0]

    def slice_of(self, block: Block) -> BlockSlice:
        _, block_bytes, ranges = self._layout(block.group, block.tokens)
        return BlockSlice(block.key, block_bytes, ranges, block.stripe)

    def encode(self, block: Block) -> memoryview:
        """Returns the rank's part of a block in a new buffer."""
        data = np.empty(self.slice_bytes(block), np.uint8)
        if self.is_native:
            self.move([block], _whole(data), encodes=True)
            return data.data
        units = self._units(block, data)
        self._groups[block.group].copier.export_page(block.page, block.tokens, units[:, :-CHECKSUM_BYTES])
        units[:, -CHECKSUM_BYTES:] = self._checksums(block, units)
        return data.data

    def decode(self, block: Block, data: memoryview) -> bool:
        """Fills a block's page, and returns False if the bytes are bad. No other process may be able to write them."""
        if len(data) != self.slice_bytes(block):
            return False
        if self.is_native:
            return self.move([block], _whole(np.asarray(data)), encodes=False) == 1
        units = self._units(block, np.asarray(data))
        if not np.array_equal(units[:, -CHECKSUM_BYTES:], self._checksums(block, units)):
            return False
        self._groups[block.group].copier.import_page(block.page, block.tokens, units[:, :-CHECKSUM_BYTES])
        return True

    def move(self, blocks: Sequence[Block], placements: Placements, encodes: bool) -> int:
        """Encodes blocks into their placements or decodes them from there, and returns how many leading ones were good.

        It needs `is_native`. Raises StoreError if the lease ends, or the placements have no memory behind them.
        """
        by_group: defaultdict[int, list[int]] = defaultdict(list)
        for index, block in enumerate(blocks):
            by_group[block.group].append(index)
        good = len(blocks)
        for group, indices in by_group.items():
            own = [(blocks[index], placements.spans[index]) for index in indices]
            if (moved := self._native[group].move(own, placements, encodes)) < len(indices):
                good = min(good, indices[moved])
        return good

    def _units(self, block: Block, data: Bytes) -> Bytes:
        return data.reshape(len(self._groups[block.group].own_units), -1)

    def _checksums(self, block: Block, units: Bytes) -> Bytes:
        seed, numbers = xxh3_64_intdigest(block.key), self._groups[block.group].own_units
        contents = zip(numbers, units[:, :-CHECKSUM_BYTES], strict=True)
        sums = b"".join(xxh3_64_digest(content.data, seed ^ number) for number, content in contents)
        return np.frombuffer(sums, np.uint8).reshape(-1, CHECKSUM_BYTES)


class _NativeGroup:
    """Moves one cache group's blocks with a native call for each batch, or for each fill of a device's staging."""

    def __init__(self, group: GroupPages) -> None:
        self._group = group
        self._host = group.copier.host_pages if isinstance(group.copier, HostCopier) else None
        self._staged = group.copier if isinstance(group.copier, StagedCopier) else None
        self._kernel = native.BlockKernel(group.own_units, group.token_bytes, group.state_bytes)

    def move(self, blocks: Sequence[tuple[Block, Sequence[Span]]], placements: Placements, encodes: bool) -> int:
        def call(units: range, records: Sequence[Sequence[int]], pages: HostPages) -> int:
            self._check(pages, units, records)
            stored = placements.memory, placements.populated
            try:
                return self._kernel.move(
                    pages, units, records, *stored, encodes, placements.expires_at - time.monotonic()
                )
            except OSError as error:
                raise StoreError(str(error)) from None

        unit_count = len(self._group.own_units)
        if self._host:
            return call(range(unit_count), [_record(block.page, block, spans) for block, spans in blocks], self._host)
        assert self._staged
        copy = self._staged.export_pages if encodes else self._staged.import_pages
        for first, count, units in _staged_parts(len(blocks), unit_count, self._staged.staged_units):
            part = blocks[first : first + count]
            records = [_record(staged, block, spans) for staged, (block, spans) in enumerate(part)]
            pages, tokens = [block.page for block, _ in part], [block.tokens for block, _ in part]
            if (moved := copy(pages, tokens, units, partial(call, units, records))) < len(part):
                return first + moved
        return len(blocks)

    def _check(self, pages: HostPages, units: range, records: Sequence[Sequence[int]]) -> None:
        """Refuses what would take the native code outside the pool."""
        page_count, page_units, unit_bytes = pages.data.shape
        page, tokens = max(record[0] for record in records), max(record[1] for record in records)
        too_long = self._group.unit_bytes(tokens) > unit_bytes or (pages.panels and tokens > BLOCK_TOKENS)
        if too_long or page >= page_count or len(units) > page_units:
            raise ValueError(f"{len(units)} heads of {tokens} tokens do not fit page {page} of {pages.data.shape}")


def _record(page: int, block: Block, spans: Sequence[Span]) -> list[int]:
    record = [page, block.tokens, xxh3_64_intdigest(block.key), len(spans)]
    for span in spans:
        record += span
    return record


def _staged_parts(blocks: int, units: int, staged_units: int) -> Iterator[tuple[int, int, range]]:
    """Yields the first block, the number of blocks and the units of each part. A large block takes several parts."""
    count = max(staged_units // units, 1)
    for first in range(0, blocks, count):
        for unit in range(0, units, staged_units):
            yield first, count, range(unit, min(unit + staged_units, units))


def _whole(data: Bytes) -> Placements:
    return Placements(data, None, [[(0, data.size)]], math.inf)


def _slice_layout(groups: Sequence[GroupPages], number: int, tokens: int) -> tuple[int, int, tuple[Span, ...]]:
    """Returns the size of the rank's part of a block, the size of the whole block, and the part's ranges in it."""
    group, ranges = groups[number], list[Span]()
    stride = group.unit_bytes(tokens) + CHECKSUM_BYTES
    for unit in group.own_units:
        if ranges and sum(ranges[-1]) == unit * stride:
            ranges[-1] = ranges[-1][0], ranges[-1][1] + stride
        else:
            ranges.append((unit * stride, stride))
    return len(group.own_units) * stride, group.block_units * stride, tuple(ranges)
