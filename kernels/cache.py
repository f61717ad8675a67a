"""A pool's pages in a back end's memory, and the copies between them and stored blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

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

    A block is [unit, bytes], where a unit is one head of one layer: `tokens` tokens of KV, each of
    `KvShape.token_bytes`, or a whole recurrent state. If it has fewer units than a page, only the first are copied.
    """

    def export_page(self, page: int, tokens: int, block: Bytes) -> None: ...

    def import_page(self, page: int, tokens: int, block: Bytes) -> None: ...


@dataclass(frozen=True)
class HostPages:
    """Pages in host memory, which native code can encode into stored blocks and decode from them."""

    data: Bytes  # [page, unit, bytes]
    panels: KvShape | None = None  # set if a unit is in the native back end's panels, and not in its stored layout


@runtime_checkable
class HostCopier(PageCopier, Protocol):
    """A copier whose pool is in host memory."""

    host_pages: HostPages


@runtime_checkable
class StagedCopier(PageCopier, Protocol):
    """A copier whose pool is on a device, and which moves batches of pages through a staging buffer on the host.

    The callbacks get that buffer, whose pages are the batch's in order. It holds at most `staged_units` units in all.
    """

    staged_units: int

    def export_pages(
        self, pages: Sequence[int], tokens: Sequence[int], units: range, drain: Callable[[HostPages], int]
    ) -> int:
        """Stages these units of each page, and returns what `drain` does."""

    def import_pages(
        self, pages: Sequence[int], tokens: Sequence[int], units: range, fill: Callable[[HostPages], int]
    ) -> int:
        """Writes the leading pages that `fill` staged, whose number it returns, and returns that too."""
