"""What each worker probably has cached, judging by what it was sent. A wrong guess costs time, never an answer."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from splitfire.kv.keys import BLOCK_TOKENS

W = TypeVar("W", bound=Hashable)

# A key stands for the whole prefix that it ends, so a few will do: this many each time that the length doubles.
_MARKS_PER_DOUBLING = 8
MOST_UNSEEN_SHARE = 1 / _MARKS_PER_DOUBLING  # of a cached prefix: what lies beyond its last mark
# Shared equally among the workers.
MAX_MARKS = 1 << 19
_PERIOD_JOBS = 64


class Mark(NamedTuple):
    """One of the few block keys by which the router knows a prefix."""

    key: bytes
    end_tokens: int  # the length of its prefix


def marks_of(keys: Sequence[bytes]) -> list[Mark]:
    """Picks a prompt's marks. They depend only on position, so prompts with a common prefix share those within it."""
    marks, blocks = [], 1
    while blocks <= len(keys):
        marks.append(Mark(keys[blocks - 1], blocks * BLOCK_TOKENS))
        blocks += 1 << max(0, blocks.bit_length() - _MARKS_PER_DOUBLING.bit_length())
    return marks


class Popularity:
    """Counts the recent jobs that had each mark: those of this period and of the one before."""

    def __init__(self) -> None:
        self._current: Counter[bytes] = Counter()
        self._previous: Counter[bytes] = Counter()
        self._jobs = 0

    def uses(self, key: bytes) -> int:
        return self._current.get(key, 0) + self._previous.get(key, 0)

    def note(self, marks: Sequence[Mark]) -> None:
        if self._jobs == _PERIOD_JOBS:
            self._previous, self._current, self._jobs = self._current, Counter(), 0
        self._jobs += 1
        self._current.update([mark.key for mark in marks])


class _Cache:
    def __init__(self, capacity_tokens: int) -> None:
        self.free_tokens = capacity_tokens
        self.spans: OrderedDict[bytes, int] = OrderedDict()  # each mark's own tokens, least recently used first


class CacheEstimate(Generic[W]):
    """Mirrors each worker's prefix cache: it evicts the least recently used first, and a tail before its head."""

    def __init__(self) -> None:
        self._caches: dict[W, _Cache] = {}
        self._holders: dict[bytes, set[W]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, worker: W, capacity_tokens: int) -> None:
        self._caches[worker] = _Cache(capacity_tokens)

    def remove(self, worker: W) -> None:
        for key in self._caches.pop(worker).spans:
            self._drop_holder(key, worker)

    def clear(self) -> None:
        for worker, cache in self._caches.items():
            for key in list(cache.spans):
                self._evict(worker, key)

    def cached_tokens(self, worker: W, marks: Sequence[Mark]) -> int:
        spans, tokens = self._caches[worker].spans, 0
        for key, end_tokens in marks:
            if key not in spans:
                break
            tokens = end_tokens
        return tokens

    def holders(self, marks: Sequence[Mark]) -> Iterator[tuple[Mark, set[W]]]:
        """Yields the workers that have each mark, for as long as anyone does. Each set is part of the one before."""
        for mark in marks:
            if not (workers := self._holders.get(mark.key)):
                return
            yield mark, workers

    def note(self, worker: W, marks: Sequence[Mark]) -> None:
        cache = self._caches[worker]
        spans = cache.spans
        for index in reversed(range(len(marks))):
            key, end_tokens = marks[index]
            if key in spans:
                spans.move_to_end(key)
            else:
                spans[key] = tokens = end_tokens - (marks[index - 1].end_tokens if index else 0)
                cache.free_tokens -= tokens
                self._holders.setdefault(key, set()).add(worker)
        max_marks = MAX_MARKS // len(self._caches)
        while cache.free_tokens < 0 or len(spans) > max_marks:
            self._evict(worker, next(iter(spans)))

    def retract(self, worker: W, marks: Sequence[Mark], kept_tokens: int) -> None:
        for key, end_tokens in marks:
            if end_tokens > kept_tokens and key in self._caches[worker].spans:
                self._evict(worker, key)

    def _evict(self, worker: W, key: bytes) -> None:
        cache = self._caches[worker]
        cache.free_tokens += cache.spans.pop(key)
        self._drop_holder(key, worker)

    def _drop_holder(self, key: bytes, worker: W) -> None:
        holders = self._holders[key]
        holders.remove(worker)
        if not holders:
            del self._holders[key]
