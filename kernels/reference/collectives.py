"""Moves activations between the ranks of a stage, a bounded number of values at a time."""

import torch
from torch import Tensor

from splitfire.kernels.collectives import Peers, Split
from splitfire.kernels.cpu.layout import ROUND_VALUES, reduction_bytes
from splitfire.kernels.formats import round_values


class Collectives:
    def __init__(self, peers: Peers, max_rows: int, width: int) -> None:
        self.rank, self._peers = peers.rank, peers
        self._round_values = round_values(ROUND_VALUES, peers.size, max_rows, width)
        self.size_bytes = reduction_bytes(peers.size, max_rows, width)

    def all_gather(self, x: Tensor, columns: Split) -> None:
        """Fills the other ranks' columns of `x`, which is [row, column]."""
        widest = max(map(len, columns))
        for rows in torch.split(x, max(1, self._round_values // widest)):
            own = torch.zeros(max(1, len(rows)), widest)  # without rows, the ranks still wait for each other
            own[: len(rows), : len(columns[self.rank])] = take_columns(rows, columns[self.rank])
            for part, theirs in zip(self._gathered(own), columns, strict=True):
                take_columns(rows, theirs).copy_(part[: len(rows), : len(theirs)])

    def reduce_scatter(self, x: Tensor, columns: Split) -> Tensor:
        """Returns this rank's columns of the sum of all ranks' `x`, which is [row, column]."""
        ranks, widest, sums = self._peers.size, max(map(len, columns)), []
        for rows in torch.split(x, max(1, self._round_values // (ranks * widest))):
            own, received = torch.zeros(2, ranks, len(rows), widest)
            for part, theirs in zip(own, columns, strict=True):
                part[:, : len(theirs)] = take_columns(rows, theirs)
            if len(rows):
                self._peers.all_to_all(own.flatten(1), received.flatten(1))
            sums.append(received.sum(0)[:, : len(columns[self.rank])])
        return torch.cat(sums)

    def all_reduce(self, x: Tensor) -> None:
        for rows in torch.split(x, self._round_values // x.shape[1]) if len(x) else ():
            first, *others = self._gathered(rows.contiguous())
            rows.copy_(sum(others, first))

    def _gathered(self, own: Tensor) -> Tensor:
        everyone = torch.empty(self._peers.size, *own.shape)
        self._peers.all_gather(own, everyone)
        return everyone


def take_columns(x: Tensor, columns: range) -> Tensor:
    return x[..., columns.start : columns.stop]
