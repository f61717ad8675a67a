"""Copies the native back end's pages to and from stored blocks."""

import numpy as np

from splitfire.kernels.cache import Bytes, Cache, KvCache
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, cache_of


class NativeCopier:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._library = cache, abi.library()

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        if isinstance(self._cache, KvCache):
            self._library.sf_export_page(cache_of(self._cache), page, tokens, *_units(self._cache, block))
        else:
            block[:] = _state(self._cache, page, block)

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        if isinstance(self._cache, KvCache):
            self._library.sf_import_page(cache_of(self._cache), page, tokens, *_units(self._cache, block))
        else:
            _state(self._cache, page, block)[:] = block


def _units(cache: KvCache, block: Bytes) -> tuple[int | None, int, int]:
    if len(block) > cache.shape.layers * cache.shape.heads:
        raise ValueError(f"a block of {len(block)} heads does not fit a page of {cache.shape}")
    return address(block), len(block), block.strides[0]


def _state(cache: Cache, page: int, block: Bytes) -> Bytes:
    units: Bytes = cache.data[page].view(np.uint8).reshape(-1, block.shape[1])
    return units[: len(block)]
