"""The operations that the decoder is written in. Each writes into a buffer that it is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from splitfire.kernels.batch import DeviceArray, Integers, Rows
from splitfire.kernels.cache import Bytes, Cache, KvCache, PageCopier, StateCache
from splitfire.kernels.deltanet import DeltaNetCall
from splitfire.kernels.formats import Storage
from splitfire.kernels.matrices import Unencoded
from splitfire.kernels.peers import Peers
from splitfire.kernels.sampler import Sampler
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.spec import KvShape, StateShape, Window
from splitfire.models.spec import Routing
from splitfire.models.tensors import MatrixShape


@dataclass(frozen=True)
class Matrix:
    data: DeviceArray  # in the back end's own format
    shape: MatrixShape


class Kernels(Protocol):
    name: str
    matrix_format: str  # names what `encode` produces, for the weight cache
    storage: Storage  # says how much memory its matrices, pages and buffers take
    kv_dtype: str
    kv_value_bytes: int
    reductions: str  # how `all_reduce` reaches the peers: "shm", "gloo", or "" if there are none
    reduction_bytes: int  # the memory that it holds; what is shared counts in equal parts

    # Memory.

    def zeros(self, rows: int, width: int) -> DeviceArray:
        """fp32 [rows, 1, width]."""

    def constant(self, values: NDArray[np.float32]) -> DeviceArray: ...

    def encode(self, matrices: Iterable[Unencoded], shape: MatrixShape) -> Bytes:
        """Takes the stack's matrices one at a time: `Quantised` ones if the shape says so. Thread-safe."""

    def matrix(self, encoded: Bytes, shape: MatrixShape) -> Matrix: ...

    def page_bytes(self, shape: KvShape) -> int: ...

    def kv_cache(self, shape: KvShape, pages: int) -> KvCache: ...

    def state_cache(self, shape: StateShape, pages: int) -> StateCache: ...

    def copier(self, cache: Cache) -> PageCopier: ...

    # The forward pass.

    def embed(self, table: Matrix, token_ids: Integers, out: Rows, first_token: int = 0, scale: float = 1.0) -> None:
        """The table holds the tokens from `first_token` on. Any other token gets zeros."""

    def norm(
        self,
        x: Rows,
        weight: DeviceArray | None,
        eps: float,
        out: Rows,
        add: Rows | None = None,
        add_scale: float = 1.0,
    ) -> None:
        """RMS norm of each head. With `add`, first `x += add * add_scale`. `out` may be `x`."""

    def add(self, x: Rows, delta: Rows, scale: float = 1.0) -> None:
        """`x += delta * scale`, with the same bits as in `norm`."""

    def linear(self, x: Rows, matrix: Matrix, out: Rows, bias: DeviceArray | None = None) -> None:
        """Head i goes through matrix i of the stack. Only a stack of one can have a bias."""

    def rope(self, x: Rows, table: DeviceArray, interleaved: bool, out: Rows) -> None:
        """`table` is [position, (cosines, sines)]. `out` may be `x`."""

    def write_kv(self, cache: KvCache, layer: int, keys: Rows, values: Rows) -> None: ...

    def attend(
        self,
        cache: KvCache,
        layer: int,
        queries: Rows,
        scale: float,
        out: Rows,
        window: Window | None = None,
        position_scales: DeviceArray | None = None,
    ) -> None:
        """Causal attention over the cache, which already holds the queries' own tokens.

        Pages wholly before the window of a sequence's first query may hold anything.
        """

    def gated_deltanet(self, call: DeltaNetCall) -> None: ...

    def gate(self, x: Rows, gates: Rows) -> None:
        """`x *= sigmoid(gates)`. `gates` has a value for each of a head's columns, or one for all of them."""

    def route(self, scores: Rows, routing: Routing, bias: DeviceArray | None, choices: Rows) -> None:
        """A row of `choices` is the top_k experts' numbers, then their weights."""

    def experts(
        self,
        x: Rows,
        choices: Rows,
        up: Matrix,
        down: Matrix,
        weighs_input: bool,
        out: Rows,
        first_expert: int = 0,
        adds: bool = True,
    ) -> None:
        """Adds the chosen experts' results to `out`, or unless `adds`, to zeros.

        The stacks hold the experts from `first_expert` on. Any other is skipped.
        """

    def all_reduce(self, x: Rows) -> None:
        """Replaces the one head of `x` with its sum over the peers, added in the order of their ranks."""

    def take_rows(self, x: Rows, indices: Integers, out: Rows) -> None: ...

    # Running.

    def join(self, peers: Peers, max_rows: int, width: int, most_heads: int = 0) -> None:
        """Prepares `all_reduce` for rows up to this wide. All peers call it together, once, before `capture`.

        `most_heads` is the most that any of them attends with, so that all can cut a step's work alike.
        """

    def progress(self) -> int:
        """Grows while a step computes, but not while it waits for a peer. Any thread may ask."""

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `forward` does, for whatever the batch holds when it is called."""

    def sampler(self, slots: int) -> Sampler: ...

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> list[Drawn]:
        """One draw for each row. It may overwrite the logits."""

    def rest(self) -> None:
        """No step follows for now."""

    def announce(self, prompts: bool) -> bool:
        """Says whether the next step reads prompts. True if a worker that shares our cores is reading some."""
