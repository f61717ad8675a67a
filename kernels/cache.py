"""A pool's pages in a back end's memory, and the copies between them and stored blocks."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.batch import DeviceArray
from splitfire.kv.spec import KvShape, StateShape

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class KvCache:
    data: DeviceArray  # in the back end's own layout
    shape: KvShape


@dataclass(frozen=True)
class StateCache:
    data: DeviceArray  # fp32 [page, layer, head, value], contiguous on every back end
    shape: StateShape


Cache = KvCache | StateCache


class PageCopier(Protocol):
    """Copies one pool's pages to and from host memory, from any thread and during a step.

    A block is [unit, bytes], where a unit is one head of one layer: `tokens` tokens of KV in the back end's `kv_dtype`,
    or a whole recurrent state. If it has fewer units than a page, only the page's first units are copied.
    """

    def export_page(self, page: int, tokens: int, block: Bytes) -> None: ...

    def import_page(self, page: int, tokens: int, block: Bytes) -> None: ...
