"""Moves activations between the ranks of a stage. Sizes follow only the step's bucket, so a graph can hold them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from splitfire.kernels.batch import Rows
from splitfire.kernels.collectives import ExpertSplit, Peers, Split
from splitfire.kernels.cuda.jit import collectives as kernels
from splitfire.kernels.cuda.layout import ROUND_VALUES, ceil_div
from splitfire.kernels.cuda.step import Step
from splitfire.kernels.formats import round_values

_BLOCK = 1024


class Collectives:
    """Packs a round's values into one buffer, has the peers move them into another, and unpacks them from there."""

    def __init__(self, peers: Peers, max_rows: int, width: int, device: torch.device) -> None:
        self.rank, self._peers, self._width = peers.rank, peers, width
        values = round_values(ROUND_VALUES, peers.size, max_rows, width)
        self._sent, self._received = torch.zeros(2, values, device=device)
        self.size_bytes = self._sent.nbytes + self._received.nbytes
        self._bounds: dict[Split, Tensor] = {}

    def all_gather(self, step: Step, x: Rows, columns: Split) -> None:
        self.gather_columns(step, x.data[: step.bound(x.row_set), 0], columns, step.count(x.row_set))

    def gather_columns(self, step: Step, x: Tensor, columns: Split, count: Tensor, top_k: int = 1) -> None:
        """Fills the other ranks' columns of `x`, which is [row, column] and has `count * top_k` live rows."""
        ranks, bounds, widest = self._peers.size, self._on_device(columns), max(map(len, columns))
        piece = min(widest, len(self._received) // ranks)
        for first_row, rows in self._rounds(step, len(x), piece):
            sent = _shaped(self._sent.view(x.dtype), 1, rows, piece)
            received = _shaped(self._received.view(x.dtype), ranks, rows, piece)
            for first_column in range(0, widest, piece):
                place = (x, bounds, first_row, first_column, count, top_k)
                _move(step, sent, self.rank, *place, packs=True)
                self._peers.all_gather(sent[0], received)
                _move(step, received, 0, *place, packs=False)

    def exchange_results(self, step: Step, results: Tensor, choices: Rows, split: ExpertSplit) -> None:
        """Fills this rank's columns of `results`, [choice, column], from the ranks that hold the chosen experts.

        Only the device knows the choices, so each peer is sent its columns of every choice, computed here or not.
        """
        ranks, top_k, count = self._peers.size, choices.data.shape[2] // 2, step.count(choices.row_set)
        outputs, experts = self._on_device(split.outputs), self._on_device(split.parts)
        piece, own = max(map(len, split.outputs)), split.outputs[self.rank]
        for first_row, rows in self._rounds(step, len(results), piece):
            sent, received = (_shaped(buffer, ranks, rows, piece) for buffer in (self._sent, self._received))
            _move(step, sent, 0, results, outputs, first_row, 0, count, top_k, packs=True)
            self._peers.all_to_all(sent.view(ranks, -1), received.view(ranks, -1))
            step.launch(
                kernels.take_results, (ceil_div(rows * piece, _BLOCK), ranks), received, rows, piece,
                results, results.stride(0), own.start, len(own), first_row,
                choices.data, choices.data.stride(0), experts, count, top_k, BLOCK=_BLOCK,
            )  # fmt: skip

    def all_reduce(self, step: Step, x: Rows) -> None:
        _, heads, width = x.data.shape
        if heads != 1 or width > self._width or not x.data.is_contiguous():
            raise ValueError(f"the ranks joined to add up one whole head of {self._width}, not {(heads, width)}")
        ranks, count = self._peers.size, step.count(x.row_set)
        for first_row, rows in self._rounds(step, step.bound(x.row_set), width):
            own, received = x.data[first_row : first_row + rows].view(-1), _shaped(self._received, ranks, rows * width)
            self._peers.all_gather(own, received)
            grid, sizes = (ceil_div(len(own), _BLOCK),), (len(own), first_row * width, width, count)
            step.launch(kernels.add_ranks, grid, received, own, *sizes, RANKS=ranks, BLOCK=_BLOCK)

    def _rounds(self, step: Step, rows: int, width: int) -> Iterator[tuple[int, int]]:
        """Yields each round's first row and its number of rows. The survey has no rounds."""
        most = len(self._received) // (self._peers.size * width)
        for first in range(0, 0 if step.surveying else rows, most):
            yield first, min(most, rows - first)

    def _on_device(self, split: Split) -> Tensor:
        """Returns [rank, (start, stop)]. The survey makes it, so that no step and no graph has to."""
        if split not in self._bounds:
            bounds = [(part.start, part.stop) for part in split]
            self._bounds[split] = torch.tensor(bounds, dtype=torch.int32, device=self._sent.device)
        return self._bounds[split]


def _shaped(buffer: Tensor, *shape: int) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)


def _move(
    step: Step,
    parts: Tensor,
    first_rank: int,
    x: Tensor,
    bounds: Tensor,
    first_row: int,
    first_column: int,
    count: Tensor,
    top_k: int,
    packs: bool,
) -> None:
    ranks, rows, piece = parts.shape
    step.launch(
        kernels.move_columns, (ceil_div(rows * piece, _BLOCK), ranks), parts, rows, piece, first_rank,
        x, x.stride(0), bounds, first_row, first_column, count, top_k, PACKS=packs, BLOCK=_BLOCK,
    )  # fmt: skip
