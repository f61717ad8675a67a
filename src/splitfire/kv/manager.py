"""Which pages a sequence holds: in each KV group, those from the start of its window on.

A group without a window has pages for all of the sequence's tokens. One with a window has `pages_for` of them, which
move along with it. Blocks before the first that needs logits are taken by key, so sequences with a common prefix hold
the same pages, filled or not.
"""

from splitfire.engine.sequence import Sequence, Table
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.keys import BLOCK_TOKENS, blocks_for
from splitfire.kv.spec import CacheGroup

Slot = tuple[int, int]  # a block's index and its group


class Pager:
    def __init__(self, pool: BlockPool, groups: tuple[CacheGroup, ...]) -> None:
        self._pool = pool
        self._groups = groups
        self._whole = [number for number, group in enumerate(groups) if not group.window]
        self._windowed = [number for number, group in enumerate(groups) if group.window]

    def open(self, sequence: Sequence) -> None:
        sequence.tables = [Table(group) for group in self._groups]

    def close(self, sequence: Sequence) -> list[int]:
        """Its pages, head first, which are now the caller's to release."""
        held = sorted(pair for table in sequence.tables for pair in enumerate(table.pages, table.first))
        sequence.tables, sequence.fetching = [], None
        sequence.room = sequence.computed = sequence.scheduled = 0
        return [page for _, page in held]

    def cached_position(self, sequence: Sequence) -> int:
        """The furthest from which it could go on with blocks that are in the pool."""

        def has(index: int, group: int) -> bool:
            return self._pool.has(sequence.key(index, group))

        start, end = sequence.computed // BLOCK_TOKENS, sequence.shareable_blocks
        for group in self._whole:
            end = next((index for index in range(start, end) if not has(index, group)), end)
        for index in reversed(range(start, end)):
            needed = [group for group in self._windowed if self._groups[group].first_block(end * BLOCK_TOKENS) <= index]
            if not needed:
                break
            if not all(has(index, group) for group in needed):
                end = index  # every position up to the old end would have seen this block
        return max(end * BLOCK_TOKENS, sequence.computed)

    def trim(self, sequence: Sequence) -> None:
        """Frees what its windows have left behind."""
        if any(table.first < table.group.first_block(sequence.computed) for table in sequence.tables):
            self.slide(sequence, sequence.computed)

    def slide(self, sequence: Sequence, position: int) -> None:
        """Starts each table at the window of a position. If that drops what it needs where it is, it is back at 0."""
        for number in self._windowed:
            table = sequence.tables[number]
            first = table.group.first_block(position)
            dropped = first - table.first if first >= table.first else len(table.pages)
            self._pool.release(table.pages[:dropped])
            table.first, table.pages = first, table.pages[dropped:]
        if not sequence.sees(sequence.computed):
            sequence.computed = sequence.scheduled = 0
        _measure_room(sequence)

    def lacking(self, sequence: Sequence, blocks: int = 0) -> list[Slot]:
        """What its tables lack of their due, and of the first `blocks` blocks."""
        tokens, slots = len(sequence.token_ids), list[Slot]()
        for number, table in enumerate(sequence.tables):
            due = min(table.first + table.group.pages_for(tokens), blocks_for(tokens))
            slots += [(index, number) for index in range(table.end, max(due, blocks))]
        return slots

    def cost(self, sequence: Sequence, slots: list[Slot]) -> int:
        """How many free pages `extend` would use up."""
        keys = _shared_keys(sequence, slots)
        return self._pool.cost(keys) + len(slots) - len(keys)

    def extend(self, sequence: Sequence, slots: list[Slot]) -> None:
        shared, shareable = iter(self._pool.acquire(_shared_keys(sequence, slots))), sequence.shareable_blocks
        for index, group in slots:
            sequence.tables[group].pages.append(next(shared) if index < shareable else self._pool.allocate())
        _measure_room(sequence)

    def retract(self, sequence: Sequence) -> None:
        """Frees the pages that lie beyond its tokens."""
        blocks = blocks_for(len(sequence.token_ids))
        for table in sequence.tables:
            self._pool.release(table.pages[blocks - table.first :])
            del table.pages[blocks - table.first :]
        _measure_room(sequence)

    def growth(self, sequence: Sequence) -> int:
        """How many of its tables may come to be longer than their due is now."""
        blocks, growing = blocks_for(len(sequence.token_ids)), 0
        for table in sequence.tables:
            growing += table.group.pages_for(sequence.max_kv_tokens) > blocks - table.first
        return growing

    def fill(self, sequence: Sequence, start: int) -> None:
        """Records the blocks that it has completed since that position."""
        for index in range(start // BLOCK_TOKENS, sequence.computed // BLOCK_TOKENS):
            for group, page in enumerate(sequence.pages_at(index)):
                self._pool.fill(page, sequence.key(index, group))


def _shared_keys(sequence: Sequence, slots: list[Slot]) -> list[bytes]:
    shareable = sequence.shareable_blocks
    return [sequence.key(index, group) for index, group in slots if index < shareable]


def _measure_room(sequence: Sequence) -> None:
    sequence.room = min(table.end for table in sequence.tables) * BLOCK_TOKENS
