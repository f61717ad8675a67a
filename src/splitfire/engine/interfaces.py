"""What the engine needs of the parts around it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from splitfire.engine.plan import StepPlan
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.client.pages import Block
from splitfire.kv.spec import CacheGroup


class ModelRunner(Protocol):
    """A loaded model and its pages of KV memory."""

    kv_dtype: str
    numerics: str  # the version of its kernels' arithmetic, which the keys of its blocks cover
    weights_digest: str
    config_digest: str
    vocab_size: int
    max_model_len: int
    num_pages: int
    cache_groups: tuple[CacheGroup, ...]
    stages: int  # how many steps it can work on at once
    busy_s: float  # how long its first stage has computed, all of it inside `submit`

    def submit(self, plan: StepPlan, draws: Sequence[Draw]) -> Future[list[Drawn]]:
        """Starts a step, with one draw for each output row. Each layer runs the steps in the order of these calls.

        Futures complete in that order too, inside this call or on any thread, and only once every stage has left the
        step's pages alone. An exception in one ends the step loop. The arguments stay unchanged until then.
        """

    def progress(self) -> int:
        """Grows while a step makes headway. It is called from any thread."""

    def rest(self) -> None:
        """No step is in flight, and none is about to follow."""


class DraftRunner(Protocol):
    """A draft model and its pages, whole on the engine's own rank."""

    vocab_size: int
    max_model_len: int
    num_pages: int
    cache_groups: tuple[CacheGroup, ...]
    busy_s: float

    def step(self, plan: StepPlan, draws: Sequence[Draw]) -> list[Drawn]: ...


class BlockMover(Protocol):
    """Copies blocks between pages and the store, without making the caller wait.

    `done` is called exactly once, soon even if the store hangs, and from any thread. It is told the places of the
    blocks that did not arrive, in order. From then on the pages are left alone.
    """

    def fetch(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None: ...

    def publish(self, blocks: list[Block], done: Callable[[list[int]], None]) -> None: ...
