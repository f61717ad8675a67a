"""The block pool: who holds each page, and what the pages that nobody holds still contain (the prefix cache)."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Reference-counted pages, found by the key of the block that they hold or are meant to hold.

    A page can have its key before its content, so that sequences share a prefix that none has computed yet.
    Once filled, a page never changes. If it has a key too, it stays cached after its last holder lets go.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.releases = 0  # grows whenever a holder lets go of a page
        self._holders: Counter[int] = Counter()
        self._pins: Counter[int] = Counter()  # the holders that are transfers or steps in flight
        self._filled: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        # Free pages, in the order of their use. Memory costs nothing until touched, and ascending pages stream best.
        self._blank: list[int] = []  # a heap
        self._first_untouched = 0
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def free(self) -> int:
        return self.num_pages - len(self._holders)

    def draining_pages(self) -> set[int]:
        """Returns the pages that only transfers and steps in flight hold."""
        return {page for page, pins in self._pins.items() if pins == self._holders[page]}

    def drop_cached(self) -> None:
        """Forgets the content of every page that nobody holds."""
        for page in self._cached:
            self._forget(page)
            heapq.heappush(self._blank, page)
        self._cached.clear()

    def is_filled(self, page: int) -> bool:
        return page in self._filled

    def has(self, key: bytes) -> bool:
        """Returns whether some page is filled with that block."""
        return self._page_of.get(key) in self._filled

    def knows(self, key: bytes) -> bool:
        """Returns whether some page holds that block, or is meant to."""
        return key in self._page_of

    def is_held(self, key: bytes) -> bool:
        """Returns whether that block's page is in use, so that `acquire` would take no free page for it."""
        return self._page_of.get(key) in self._holders

    def find(self, key: bytes) -> int | None:
        """Returns the page that is filled with that block, if there is one."""
        return self._page_of[key] if self.has(key) else None

    def discard(self, key: bytes) -> None:
        """Forgets a cached block, unless someone holds its page."""
        if (page := self._page_of.get(key)) is not None and page in self._cached:
            del self._cached[page]
            self._forget(page)
            heapq.heappush(self._blank, page)

    def acquire(self, keys: Sequence[bytes]) -> list[int]:
        """Holds each key's page, and gives a new one to each key that has none."""
        # Hold the known pages first, lest making room for the others evict them.
        self._hold([self._page_of[key] for key in keys if key in self._page_of])
        for key in keys:
            if key not in self._page_of:
                self._name(self.allocate(), key)
        return [self._page_of[key] for key in keys]

    def allocate(self) -> int:
        """Holds a page that no one else can find. The caller has checked `free`."""
        if self._blank:
            page = heapq.heappop(self._blank)
        elif self._first_untouched < self.num_pages:
            page = self._first_untouched
            self._first_untouched += 1
        else:
            page, _ = self._cached.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def fill(self, page: int, key: bytes) -> None:
        """Records that a held page has all of its block. Of two pages with one block, the first keeps the key."""
        self._filled.add(page)
        if key not in self._page_of:
            self._name(page, key)

    def release(self, pages: Sequence[int]) -> None:
        """Takes a chain from head to tail. The tail will be evicted first, being of no use without the head."""
        self.releases += len(pages)
        for page in reversed(pages):
            if _count_down(self._holders, page):
                continue
            if page in self._filled and page in self._key_of:
                self._cached[page] = None
            else:
                self._forget(page)
                heapq.heappush(self._blank, page)

    def pin(self, pages: Sequence[int]) -> None:
        """Holds pages for a transfer or a step, whatever becomes of the sequence that they belong to."""
        self._hold(pages)
        self._pins.update(pages)

    def unpin(self, pages: Sequence[int]) -> None:
        for page in pages:
            _count_down(self._pins, page)
        self.release(pages)

    def _hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._cached.pop(page, None)

    def _name(self, page: int, key: bytes) -> None:
        self._page_of[key] = page
        self._key_of[page] = key

    def _forget(self, page: int) -> None:
        self._filled.discard(page)
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]


def _count_down(counts: Counter[int], page: int) -> int:
    left = counts.pop(page) - 1
    if left:
        counts[page] = left
    return left
