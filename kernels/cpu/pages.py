"""Copies the native back end's pages to and from stored blocks."""

from splitfire.kernels.cache import Bytes, Cache, KvCache
from splitfire.kernels.cpu import abi
from splitfire.kernels.cpu.views import address, cache_of


class NativeCopier:
    def __init__(self, cache: Cache) -> None:
        assert isinstance(cache, KvCache)
        self._cache, self._library = cache, abi.library()

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        self._library.sf_export_page(cache_of(self._cache), page, tokens, *_units(self._cache, block))

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        self._library.sf_import_page(cache_of(self._cache), page, tokens, *_units(self._cache, block))


def _units(cache: KvCache, block: Bytes) -> tuple[int | None, int, int]:
    if len(block) > cache.shape.layers * cache.shape.heads:
        raise ValueError(f"a block of {len(block)} heads does not fit a page of {cache.shape}")
    return address(block), len(block), block.strides[0]
