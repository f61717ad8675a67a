"""Copies batches of pages to and from the host, beside the steps and from other threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.cache import Bytes, Cache, HostPages, KvCache, StateCache
from splitfire.kernels.cuda.jit.pages import move_block
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import STAGING_BYTES, ceil_div
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import SCALES_BYTES, KvShape, StateShape

_BLOCK = 4096


class _Staging:
    """One direction's stream and buffers. They exist beforehand, so a copy allocates nothing."""

    def __init__(self, launcher: Launcher, units: int, unit_values: int) -> None:
        self.lock = threading.Lock()
        # A high priority, or its kernel would wait for all the programs of a step's.
        self.stream = torch.cuda.Stream(launcher.device, priority=-1) if launcher.on_gpu else None  # type: ignore[no-untyped-call]
        self.host = launcher.staging(units * unit_values, torch.int16).view(units, unit_values)
        self.device = torch.empty_like(self.host, device=launcher.device)
        self.host_table = launcher.staging(2 * units, torch.int32).view(units, 2)
        self.table = torch.empty_like(self.host_table, device=launcher.device)

    def pages(self, blocks: int, units: range) -> HostPages:
        return HostPages(self.host.numpy().view(np.uint8)[: blocks * len(units)].reshape(blocks, len(units), -1))


class DeviceCopier:
    """A `StagedCopier` for KV or recurrent state. A batch takes one launch and one copy, and is over when it returns.

    Copies run on streams of their own, and wait for no step. The scheduler publishes only tokens whose step has ended,
    and keeps a page from reuse while a step in flight may write to it.
    """

    def __init__(self, launcher: Launcher, data: Tensor, shape: KvShape | StateShape) -> None:
        self._launcher, self._shape = launcher, shape
        self._pool = data.view(torch.int16).flatten(1, 2).flatten(2)  # [page, unit, value]
        pages, page_units, unit_values = self._pool.shape
        self.staged_units = max(1, min(pages * page_units, STAGING_BYTES // (2 * unit_values)))
        launcher.enter()
        self._outward, self._inward = (_Staging(launcher, self.staged_units, unit_values) for _ in range(2))
        self._move(self._outward, [0], [0], range(1), True)  # compiles it
        if launcher.on_gpu:
            torch.cuda.synchronize(launcher.device)  # the memory may have served earlier work on the steps' stream

    def export_pages(
        self, pages: Sequence[int], tokens: Sequence[int], units: range, drain: Callable[[HostPages], int]
    ) -> int:
        self._check(pages, tokens, units)
        staging, count = self._outward, len(pages) * len(units)
        with staging.lock:
            with self._beside_steps(staging):
                self._move(staging, pages, tokens, units, True)
                staging.host[:count].copy_(staging.device[:count], non_blocking=True)
            return drain(staging.pages(len(pages), units))

    def import_pages(
        self, pages: Sequence[int], tokens: Sequence[int], units: range, fill: Callable[[HostPages], int]
    ) -> int:
        self._check(pages, tokens, units)
        staging = self._inward
        with staging.lock:
            if filled := fill(staging.pages(len(pages), units)):
                with self._beside_steps(staging):
                    count = filled * len(units)
                    staging.device[:count].copy_(staging.host[:count], non_blocking=True)
                    self._move(staging, pages[:filled], tokens[:filled], units, False)
            return filled

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        def drain(part: Bytes, staged: HostPages) -> int:
            part[:] = staged.data[0, :, : part.shape[1]]
            return 1

        for units, part in self._parts(block):
            self.export_pages([page], [tokens], units, partial(drain, part))

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        def fill(part: Bytes, staged: HostPages) -> int:
            staged.data[0, :, : part.shape[1]] = part
            return 1

        for units, part in self._parts(block):
            self.import_pages([page], [tokens], units, partial(fill, part))

    def _parts(self, block: Bytes) -> Iterator[tuple[range, Bytes]]:
        """Splits a block into as many units at a time as can be staged."""
        for first in range(0, len(block), self.staged_units):
            part = block[first : first + self.staged_units]
            yield range(first, first + len(part)), part

    def _check(self, pages: Sequence[int], tokens: Sequence[int], units: range) -> None:
        too_long = isinstance(self._shape, KvShape) and max(tokens) > BLOCK_TOKENS
        if too_long or units.stop > self._pool.shape[1] or not 0 <= min(pages) <= max(pages) < len(self._pool):
            raise ValueError(f"{units.stop} heads of {max(tokens)} tokens do not fit pages {pages} of {self._shape}")

    @contextmanager
    def _beside_steps(self, staging: _Staging) -> Iterator[None]:
        if staging.stream is None:
            yield
            return
        self._launcher.enter()
        with torch.cuda.stream(staging.stream):
            yield
        staging.stream.synchronize()

    def _move(
        self, staging: _Staging, pages: Sequence[int], tokens: Sequence[int], units: range, gathers: bool
    ) -> None:
        _, page_units, unit_values = self._pool.shape
        token_values, scale_values, table = unit_values, 0, staging.host_table[: len(pages)]
        if isinstance(self._shape, KvShape):
            token_values, scale_values = unit_values // BLOCK_TOKENS, SCALES_BYTES // 2 * self._shape.is_quantised
        else:
            tokens = [1] * len(pages)  # a state moves whole, as if it were one token
        table.numpy()[:] = np.transpose([pages, tokens])
        staging.table[: len(pages)].copy_(table, non_blocking=True)
        grid = (len(pages) * len(units), ceil_div(unit_values, _BLOCK))
        arguments = (self._pool, staging.table, staging.device, units.start, len(units), int(gathers))
        sizes = {"PAGE_UNITS": page_units, "UNIT": unit_values, "TOKEN": token_values, "SCALES": scale_values}
        self._launcher(move_block, grid, *arguments, **sizes, BLOCK=_BLOCK)


@dataclass(frozen=True)
class DeviceKvCache(KvCache):
    copier: DeviceCopier

    @classmethod
    def allocate(cls, launcher: Launcher, shape: KvShape, pages: int) -> "DeviceKvCache":
        size = (pages, shape.layers, shape.heads, BLOCK_TOKENS, shape.token_bytes(1))
        data = torch.empty(size, dtype=torch.int8 if shape.is_quantised else torch.bfloat16, device=launcher.device)
        return cls(data, shape, DeviceCopier(launcher, data, shape))


@dataclass(frozen=True)
class DeviceStateCache(StateCache):
    copier: DeviceCopier

    @classmethod
    def allocate(cls, launcher: Launcher, shape: StateShape, pages: int) -> "DeviceStateCache":
        data = torch.empty(pages, shape.layers, shape.heads, shape.values, dtype=torch.float32, device=launcher.device)
        return cls(data, shape, DeviceCopier(launcher, data, shape))


def copier_of(cache: Cache) -> DeviceCopier:
    assert isinstance(cache, DeviceKvCache | DeviceStateCache)
    return cache.copier
