"""Copies the reference back end's pages to and from stored blocks."""

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.cache import Bytes, Cache, KvCache


class ReferenceCopier:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        block[:] = self._units(page, tokens, len(block)).reshape(len(block), -1).numpy().view(np.uint8)

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        target = self._units(page, tokens, len(block))
        target.copy_(torch.from_numpy(block.copy()).view(target.dtype).view(target.shape))

    def _units(self, page: int, tokens: int, count: int) -> Tensor:
        units: Tensor = self._cache.data[page].flatten(0, 1)[:count]
        return units[:, :tokens] if isinstance(self._cache, KvCache) else units
