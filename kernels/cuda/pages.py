"""Copies pages to and from the host, beside the steps and from other threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitfire.kernels.batch import RowSet
from splitfire.kernels.cache import Bytes, Cache, KvCache, StateCache
from splitfire.kernels.cuda.jit.rowwise import move_block
from splitfire.kernels.cuda.launcher import Launcher
from splitfire.kernels.cuda.layout import ceil_div
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.spec import KvShape, StateShape

_BLOCK = 4096


class _Lane:
    """One direction's stream and buffers. They exist beforehand, so a copy allocates nothing."""

    def __init__(self, launcher: Launcher, values: int) -> None:
        self.lock = threading.Lock()
        # A high priority, or its kernel would wait for all the programs of a step's.
        self.stream = torch.cuda.Stream(launcher.device, priority=-1) if launcher.on_gpu else None  # type: ignore[no-untyped-call]
        self.host = launcher.staging(values, torch.int16)
        self.device = torch.empty(values, dtype=torch.int16, device=launcher.device)


class DeviceCopier:
    """A copy waits only for the last step that wrote to its page, and is over when it returns."""

    def __init__(self, launcher: Launcher, cache: KvCache) -> None:
        self._launcher, self._shape, self._pool = launcher, cache.shape, cache.data.view(torch.int16)
        self._writers = np.full(len(self._pool), None, object)  # events
        launcher.enter()
        self._outward, self._inward = (_Lane(launcher, self._pool.stride(0)) for _ in range(2))
        self._move(self._outward.device, 0, 1, 0, True)  # compiles it
        if launcher.on_gpu:
            torch.cuda.synchronize(launcher.device)  # the memory may have served earlier work on the steps' stream

    def note_writes(self, row_set: RowSet, done: torch.cuda.Event | None) -> None:
        count = row_set.count[0]
        self._writers[row_set.page_tables[row_set.sequences[:count], row_set.positions[:count] // BLOCK_TOKENS]] = done

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        with self._outward.lock:
            host, device = self._buffers(self._outward, page, tokens, block)
            with self._beside_steps(self._outward, page):
                self._move(device, page, len(block), tokens, True)
                host.copy_(device, non_blocking=True)
            block[:] = host.numpy().view(np.uint8).reshape(block.shape)

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        with self._inward.lock:
            host, device = self._buffers(self._inward, page, tokens, block)
            host.numpy().view(np.uint8).reshape(block.shape)[:] = block
            with self._beside_steps(self._inward, page):
                device.copy_(host, non_blocking=True)
                self._move(device, page, len(block), tokens, False)

    def _buffers(self, lane: _Lane, page: int, tokens: int, block: Bytes) -> tuple[Tensor, Tensor]:
        shape = self._shape
        if len(block) > shape.layers * shape.heads or tokens > BLOCK_TOKENS or not 0 <= page < len(self._pool):
            raise ValueError(f"a block of {len(block)} heads and {tokens} tokens does not fit page {page} of {shape}")
        values = len(block) * tokens * shape.stored_dim
        return lane.host[:values], lane.device[:values]

    @contextmanager
    def _beside_steps(self, lane: _Lane, page: int) -> Iterator[None]:
        if lane.stream is None:
            yield
            return
        self._launcher.enter()
        with torch.cuda.stream(lane.stream):
            if (writer := self._writers[page]) is not None:
                lane.stream.wait_event(writer)
            yield
        lane.stream.synchronize()

    def _move(self, block: Tensor, page: int, units: int, tokens: int, gathers: bool) -> None:
        width = self._shape.stored_dim
        grid = (units, max(1, ceil_div(tokens * width, _BLOCK)))
        arguments = (self._pool, self._pool.stride(0), int(page), block, int(tokens), int(gathers))
        self._launcher(move_block, grid, *arguments, STORED=width, BLOCK=_BLOCK)


@dataclass(frozen=True)
class DeviceKvCache(KvCache):
    copier: DeviceCopier

    @classmethod
    def allocate(cls, launcher: Launcher, shape: KvShape, pages: int) -> "DeviceKvCache":
        size = (pages, shape.layers, shape.heads, BLOCK_TOKENS, shape.stored_dim)
        data = torch.empty(size, dtype=torch.bfloat16, device=launcher.device)
        return cls(data, shape, DeviceCopier(launcher, KvCache(data, shape)))


@dataclass(frozen=True)
class DeviceStateCache(StateCache):
    @classmethod
    def allocate(cls, launcher: Launcher, shape: StateShape, pages: int) -> "DeviceStateCache":
        return cls(torch.empty(pages, shape.layers, shape.heads, shape.values, device=launcher.device), shape)


class StateCopier:
    def __init__(self, cache: StateCache) -> None:
        self._pool = cache.data.flatten(1, 2).view(torch.uint8)

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        block[:] = self._pool[page, : len(block)].cpu().numpy()

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        self._pool[page, : len(block)].copy_(torch.from_numpy(block.copy()))


def copier_of(cache: Cache) -> Any:
    if isinstance(cache, StateCache):
        return StateCopier(cache)
    assert isinstance(cache, DeviceKvCache)
    return cache.copier
