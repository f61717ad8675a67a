"""What the operations of one forward pass share: the batch's copy on the device, and scratch memory.

A first pass, the survey, launches nothing and only notes what the operations ask for. All of it then gets a fixed
address, so that graphs can be replayed.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.batch import Integers, Rows, RowSet
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import BUSY_PROGRAMS, padded
from splitfire.kv.keys import BLOCK_TOKENS

Fill = Callable[..., bool | None]  # fills its host arrays, and says whether they hold work for the prefill kernels
Picker = Callable[[str, Sequence[Any]], Any]  # given a choice's name and its candidates, returns the one to launch

_ALIGNMENT_BYTES = 256
_Candidate = TypeVar("_Candidate")


@dataclass(frozen=True)
class _Upload:
    places: list[slice]
    fill: Fill


@dataclass(frozen=True)
class _Table:
    host: Integers
    device: Tensor


class Step:
    def __init__(self, launcher: Launcher, most_heads: int) -> None:
        self.launcher, self.surveying = launcher, True
        self.most_heads = most_heads  # on any peer
        self.rows = 1 << 30  # that launches cover
        self.in_graph = False  # if so, its launches must suit any batch of that many rows
        self.has_prefill = True  # whether the prefill kernels are launched
        self.has_adapters = True  # whether the LoRA kernels are
        self.adapter_checks: dict[Hashable, Callable[[], bool]] = {}  # each says whether some rows have an adapter
        self.pick: Picker | None = None  # for the operation that is being launched
        self.scratch_pool: list[Tensor] = []  # steps that never overlap may share one, and so their scratch memory
        self.holds_bf16: Rows | None = None  # rows that the last operation filled with values which bf16 holds exactly
        self.row_sets: dict[Hashable, RowSet] = {}
        self.arrivals = torch.zeros(BUSY_PROGRAMS, dtype=torch.int32, device=launcher.device)  # 0 between launches
        self._uploads: dict[Hashable, _Upload] = {}
        self._tables: dict[Hashable, _Table] = {}
        self._views: dict[Hashable, list[Tensor]] = {}
        self._fixed_ints = self._scratch_bytes = self._taken_bytes = 0
        self._ints = self._scratch = torch.empty(0, device="meta")

    @property
    def size_bytes(self) -> int:
        return self._scratch.nbytes + self._ints.nbytes

    def settle(self) -> None:
        """Ends the survey."""
        ints = self._fixed_ints + sum(table.host.size for table in self._tables.values())
        self._ints = torch.zeros(ints, dtype=torch.int32, device=self.launcher.device)
        if not (pool := self.scratch_pool) or len(pool[-1]) < self._scratch_bytes:
            pool.append(torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self.launcher.device))
        self._scratch = pool[-1]
        self._views = {key: [self._ints[place] for place in each.places] for key, each in self._uploads.items()}
        self.surveying = False

    def upload(self) -> None:
        """Sends the whole batch to the device in one copy. Of the page tables, only the corner in use goes."""
        sequences = blocks = 0
        for row_set in self.row_sets.values():
            if self._tables and (count := row_set.count[0]):
                sequences = max(sequences, int(row_set.sequences[:count].max()) + 1)
                blocks = max(blocks, int(row_set.positions[:count].max()) // BLOCK_TOKENS + 1)
        corners = [table.host[:sequences, :blocks] for table in self._tables.values()]
        staging = self.launcher.staging(self._fixed_ints + sum(corner.size for corner in corners), torch.int32)
        host = staging.numpy()
        self.has_prefill = any([each.fill(*(host[place] for place in each.places)) for each in self._uploads.values()])  # noqa: C419
        self.has_adapters = any(check() for check in self.adapter_checks.values())
        start, landed = self._fixed_ints, []
        for corner in corners:
            host[start : start + corner.size].reshape(corner.shape)[:] = corner
            landed.append(self._ints[start : start + corner.size].view(corner.shape))
            start += corner.size
        self._ints[: len(host)].copy_(staging, non_blocking=True)
        for table, values in zip(self._tables.values(), landed, strict=True):
            table.device[:sequences, :blocks].copy_(values)

    def empty(self) -> None:
        """Leaves no live row on the device, so that any launch is harmless."""
        self._ints.zero_()

    def clear_scratch(self) -> None:
        self._scratch.zero_()

    # For operations.

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if not self.surveying:
            self.launcher(kernel, grid, *arguments, **options)

    def choose(self, name: str, candidates: Sequence[_Candidate]) -> _Candidate:
        """Returns the candidate that the tuner picked for this choice of the operation, or else the first.

        All must give the same bits. A candidate is known by its `str`, in the tuner's cache and in its reports.
        """
        if dropped := self.launcher.dropped:
            candidates = [each for each in candidates if (name, str(each)) not in dropped] or candidates
        return self.pick(name, candidates) if self.pick else candidates[0]

    def bound(self, row_set: RowSet) -> int:
        """Returns an upper bound on the number of live rows, for grids."""
        self.row_sets.setdefault(identity(row_set.count), row_set)
        return min(self.rows, row_set.capacity)

    def count(self, row_set: RowSet) -> Tensor:
        return self.ints(row_set.count)

    def ints(self, host: Integers) -> Tensor:
        return self.derived(identity(host), [len(host)], lambda copy: np.copyto(copy, host))[0]

    def table(self, row_set: RowSet) -> Tensor:
        host = row_set.page_tables
        if self.surveying and identity(host) not in self._tables:
            device = torch.zeros(host.shape, dtype=torch.int32, device=self.launcher.device)
            self._tables[identity(host)] = _Table(host, device)
        return self._tables[identity(host)].device

    def derived(self, key: Hashable, sizes: Sequence[int], fill: Fill) -> list[Tensor]:
        """Arrays that the host computes before each step. Their first word is 0 when there is nothing to do."""
        if self.surveying and key not in self._uploads:
            places = []
            for size in sizes:
                places.append(slice(self._fixed_ints, self._fixed_ints + size))
                self._fixed_ints += padded(size, 4)
            self._uploads[key] = _Upload(places, fill)
            self._views[key] = [torch.empty(size, dtype=torch.int32, device="meta") for size in sizes]
        return self._views[key]

    def begin_operation(self) -> None:
        self._taken_bytes, self.holds_bf16 = 0, None

    def scratch(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Returns memory that lasts until the next operation.

        No operation may need more for fewer rows, since the survey sees only the most.
        """
        start, size_bytes = self._taken_bytes, math.prod(shape) * dtype.itemsize
        self._taken_bytes += padded(size_bytes, _ALIGNMENT_BYTES)
        if self.surveying:
            self._scratch_bytes = max(self._scratch_bytes, self._taken_bytes)
            return torch.empty(shape, dtype=dtype, device="meta")
        return self._scratch[start : start + size_bytes].view(dtype).view(shape)


def identity(array: Integers) -> Hashable:
    """Returns a key that is equal for two views of the same numbers."""
    return array.__array_interface__["data"][0], array.shape


def strided(rows: Rows | Tensor | None) -> tuple[Tensor | None, int, int]:
    """Returns rows as kernels take them. A lone head's stride is 0, or the compiler would build another kernel."""
    if rows is None:
        return None, 0, 0
    data = rows.data if isinstance(rows, Rows) else rows
    return data, data.stride(0), data.stride(1) if data.shape[1] > 1 else 0
