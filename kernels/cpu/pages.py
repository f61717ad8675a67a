"""Copies the native back end's pages to and from stored blocks."""

import numpy as np

from splitfire.kernels.cache import Bytes, Cache, HostPages, KvCache
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, cache_of


class NativeCopier:
    """A `HostCopier`: the pages are in host memory, so whole batches can also be moved in place."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._library = cache, abi.library()
        pages, units = len(cache.data), cache.shape.layers * cache.shape.heads
        if isinstance(cache, KvCache):
            # A page is padded to an odd number of units: see `page_stride` in src/layout.h.
            self.host_pages = HostPages(cache.data.reshape(pages, units | 1, -1)[:, :units], cache.shape)
        else:
            self.host_pages = HostPages(cache.data.reshape(pages, units, -1).view(np.uint8))

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        units = self._units(page, block)
        if isinstance(self._cache, KvCache):
            self._library.sf_export_page(cache_of(self._cache), page, tokens, *_layout(block))
        else:
            block[:] = units

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        units = self._units(page, block)
        if isinstance(self._cache, KvCache):
            self._library.sf_import_page(cache_of(self._cache), page, tokens, *_layout(block))
        else:
            units[:] = block

    def _units(self, page: int, block: Bytes) -> Bytes:
        if len(block) > self.host_pages.data.shape[1]:
            raise ValueError(f"a block of {len(block)} heads does not fit a page of {self._cache.shape}")
        return self.host_pages.data[page, : len(block)]


def _layout(block: Bytes) -> tuple[int | None, int, int]:
    return address(block), len(block), block.strides[0]
