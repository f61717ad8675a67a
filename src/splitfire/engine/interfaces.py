"""What the engine and the KV hand-over need of the parts around them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.draws import Draw, Drawn
from splitfire.scheduling.plan import StepPlan
from splitfire.scheduling.sequence import Block


class ModelRunner(Protocol):
    """A loaded model and its pages of KV memory."""

    kernels_name: str
    kv_dtype: str
    weights_digest: str
    config_digest: str
    vocab_size: int
    max_model_len: int
    weight_bytes: int
    kv_bytes: int
    num_pages: int
    kv_units: int
    kv_unit_token_bytes: int

    def run(self, plan: StepPlan, draws: Sequence[Draw]) -> list[Drawn]: ...

    def rest(self) -> None: ...

    def export_page(self, page: int, tokens: int, block: NDArray[np.uint8]) -> None: ...

    def import_page(self, page: int, tokens: int, block: NDArray[np.uint8]) -> None: ...


class BlockMover(Protocol):
    """Copies blocks between pages and the store, without making the caller wait.

    `done` is called exactly once, soon even if the store hangs, and from any thread. It is told how many leading
    blocks arrived. From then on the pages are left alone.
    """

    def fetch(self, blocks: list[Block], done: Callable[[int], None]) -> None: ...

    def publish(self, blocks: list[Block], done: Callable[[int], None]) -> None: ...
