"""A forward pass, ready to run for whatever the batch holds."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import torch

from splitfire.kernels.cuda.step import Step

# The sizes of step that graphs hold. Padding costs little, since a tile without live rows ends at once.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, *range(512, 2560, 256), *range(2560, 8193, 512))
TUNED_ROWS = (16, 32, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)  # a step has the winners of the next up
# A replay shows no progress until its end. This is nine times a row of Llama-3-70B on one A100, at a context of 128K.
REPLAY_ROW_S = 0.025


class Graphs(Protocol):
    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Records what `launch` starts, without running it, and returns what replays it."""


class CudaGraphs:
    def __init__(self) -> None:
        # Graphs never run at the same time, and keep nothing in the pool from one step to the next.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), _capture_stream(torch.cuda.current_device())

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Other threads may copy pages or ask for progress meanwhile, which the default mode would not allow.
        with _no_collection(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay


class Program:
    def __init__(self, step: Step, launch: Callable[[], None], surveyed_rows: Sequence[int] = ()) -> None:
        """Surveys `launch`, which runs the forward pass for the step's `rows`, `has_prefill` and `has_adapters`.

        `surveyed_rows` are sizes of step that may need more scratch memory than the largest does.
        """
        self.step, self.replays, self.eager_steps = step, 0, 0
        self.launch = launch
        self.skips_graphs: Callable[[], bool] = lambda: False  # for the batch as it is now
        self._graphs: dict[tuple[int, bool, bool], Callable[[], None]] = {}
        step.launcher.enter()
        for rows in (step.rows, *surveyed_rows):
            step.rows = rows
            launch()
        step.settle()

    def prepare(self, graphs: Graphs | None, replayable: Callable[[bool], bool]) -> None:
        """Runs each kind of step once without rows, which compiles and loads every kernel that serving can need."""
        step, row_sets = self.step, self.step.row_sets.values()
        capacity = max((each.capacity for each in row_sets), default=1)
        sequences = max((len(each.page_tables) for each in row_sets), default=1)
        step.empty()
        step.in_graph = True
        for rows in sorted({_bucket(min(each, capacity)) for each in (*BUCKETS, *TUNED_ROWS, capacity)}, reverse=True):
            for has_adapters in (True, False) if step.adapter_checks else (False,):
                step.rows, step.has_prefill, step.has_adapters = rows, True, has_adapters
                self.launch()
                for step.has_prefill in (True, False) if rows <= _bucket(sequences) else (True,):
                    if graphs and rows <= BUCKETS[-1] and replayable(step.has_prefill):
                        self._graphs[rows, step.has_adapters, step.has_prefill] = graphs.capture(self.launch)

    def __call__(self) -> None:
        step = self.step
        step.launcher.enter()
        # Peers must send each other as many rows, so the bucket depends on nothing but the count.
        step.rows = _bucket(max((int(each.count[0]) for each in step.row_sets.values()), default=0))
        step.in_graph = bool(self._graphs) and step.rows <= BUCKETS[-1] and not self.skips_graphs()
        step.upload()
        kind = (step.rows, step.has_adapters)
        replay = self._graphs.get((*kind, step.has_prefill)) or self._graphs.get((*kind, True))
        if replay and step.in_graph:
            replay()
            self.replays += 1
            step.launcher.mark(step.rows * REPLAY_ROW_S)
        else:
            self.launch()
            self.eager_steps += 1
            step.launcher.mark()  # for `progress`


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Returns one stream for all captures, since PyTorch keeps a workspace for each stream that cuBLAS has run on."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Turns the garbage collector off, since CUDA fails a capture during which a dead cycle's graph is destroyed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bucket(rows: int) -> int:
    return next((bucket for bucket in BUCKETS if bucket >= rows), rows)
