"""Arithmetic on runs of bytes, and the arena's allocator."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from splitfire.kv.client.arena import Span

GRANULE_BYTES = 64 << 10


def total_bytes(spans: Iterable[Span]) -> int:
    return sum(length for _, length in spans)


def merged(spans: Iterable[Span]) -> list[Span]:
    """Returns the fewest spans that cover the same bytes, in order."""
    result: list[Span] = []
    for offset, length in sorted(spans):
        if result and offset <= sum(result[-1]):
            start, old_length = result[-1]
            result[-1] = (start, max(old_length, offset + length - start))
        else:
            result.append((offset, length))
    return result


def locate(extents: Sequence[Span], ranges: Iterable[Span]) -> list[Span]:
    """Returns the arena's spans for `ranges` of a block that is stored in `extents`, end to end."""
    starts = list(accumulate((length for _, length in extents), initial=0))
    spans = []
    for offset, length in ranges:
        index = bisect_right(starts, offset) - 1
        end = offset + length
        while offset < end:
            stop = min(end, starts[index + 1])
            spans.append((extents[index][0] + offset - starts[index], stop - offset))
            offset = stop
            index += 1
    return spans


class Allocator:
    """Hands out whole granules. A block may lie in several extents, so any free granule serves any block."""

    def __init__(self, capacity_bytes: int, granule_bytes: int = GRANULE_BYTES) -> None:
        self._granule_bytes = granule_bytes
        self.capacity_bytes = self.free_bytes = capacity_bytes - capacity_bytes % granule_bytes
        self._holes: list[Span] = [(0, self.capacity_bytes)]  # in order, and never adjacent

    def rounded(self, size_bytes: int) -> int:
        return size_bytes + -size_bytes % self._granule_bytes

    def take(self, size_bytes: int) -> list[Span]:
        """Takes the lowest free bytes: those have been used before, and a page's first use is the slow one."""
        wanted = self.rounded(size_bytes)
        self.free_bytes -= wanted
        extents = []
        while wanted:
            offset, length = self._holes.pop(0)
            taken = min(wanted, length)
            extents.append((offset, taken))
            wanted -= taken
            if taken < length:
                self._holes.insert(0, (offset + taken, length - taken))
        return extents

    def give_back(self, extents: Iterable[Span]) -> None:
        for extent in extents:
            self.free_bytes += extent[1]
            index = bisect_right(self._holes, extent)
            neighbours = slice(max(index - 1, 0), index + 1)
            self._holes[neighbours] = merged([*self._holes[neighbours], extent])
