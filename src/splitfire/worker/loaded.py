"""What a worker needs of a runner, beyond what its engine does."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.engine.interfaces import DraftRunner, ModelRunner
from splitfire.engine.kv_slice import KvSlice
from splitfire.v1.status_pb2 import RankStatus


class Pages(Protocol):
    """One rank's KV memory. A block here is [own unit, bytes]."""

    kv_slice: KvSlice

    def export_page(self, page: int, tokens: int, block: NDArray[np.uint8]) -> None: ...

    def import_page(self, page: int, tokens: int, block: NDArray[np.uint8]) -> None: ...


class LoadedModel(ModelRunner, Pages, Protocol):
    kernels_name: str
    reductions: str

    def rank_statuses(self) -> list[RankStatus]: ...

    def load_draft(self) -> DraftRunner: ...

    def close(self) -> None:
        """No step and no copy follows."""
