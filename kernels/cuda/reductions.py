"""Sums over ranks, in the order of the ranks. The peers only move the numbers."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from splitfire.kernels.batch import Rows
from splitfire.kernels.cuda.jit.rowwise import add_ranks
from splitfire.kernels.cuda.layout import ceil_div, round_values
from splitfire.kernels.cuda.step import Step
from splitfire.kernels.peers import Peers

_GATHERED_VALUES = 1 << 19  # up to this many from all ranks, a second exchange costs more than it saves
_BLOCK = 1024


@runtime_checkable
class Exchanging(Protocol):
    def all_to_all(self, own: Tensor, theirs: Tensor) -> None:
        """Both are [size, n]. Row i of `own` goes to rank i, and row i of `theirs` comes from it."""


class RankSum:
    """Gathering all rows sends each rank `size - 1` times their size. With many, each rank sums only its share of the
    values and the shares are gathered, which sends less than twice their size and gives the same bits."""

    def __init__(self, peers: Peers, max_rows: int, width: int, device: torch.device) -> None:
        self._peers, self._width = peers, width
        self._exchanging = peers if isinstance(peers, Exchanging) and peers.size > 2 else None
        self._landing = torch.zeros(round_values(peers.size, max_rows, width), device=device)
        self._share = torch.zeros(len(self._landing) // peers.size if self._exchanging else 0, device=device)
        self.size_bytes = self._landing.nbytes + self._share.nbytes

    def __call__(self, step: Step, x: Rows) -> None:
        _, heads, width = x.data.shape
        if heads != 1 or width > self._width or not x.data.is_contiguous():
            raise ValueError(f"the ranks joined to add up one whole head of {self._width}, not {(heads, width)}")
        values, count = x.data[: step.bound(x.row_set)].view(-1), step.count(x.row_set)
        if step.surveying:
            return
        peers, ranks = self._peers, self._peers.size

        def add(parts: Tensor, out: Tensor, first: int) -> None:
            sizes = (len(out), first, width, count)
            step.launch(add_ranks, (ceil_div(len(out), _BLOCK),), parts, out, *sizes, RANKS=len(parts), BLOCK=_BLOCK)

        # Whether it is used must not hang on the row count's factors, or a step could meet an uncompiled kernel.
        exchanging = self._exchanging if width % ranks == 0 and ranks * len(values) > _GATHERED_VALUES else None
        round_size = len(self._landing) // (1 if exchanging else ranks)
        for first in range(0, len(values), round_size):
            own = values[first : first + round_size]
            if exchanging:
                landed, share = self._landing[: len(own)].view(ranks, -1), self._share[: len(own) // ranks]
                exchanging.all_to_all(own.view(ranks, -1), landed)
                add(landed, share, first + peers.rank * len(share))
                peers.all_gather(share, landed)
                add(landed.view(1, -1), own, first)
            else:
                landed = self._landing[: ranks * len(own)].view(ranks, -1)
                peers.all_gather(own, landed)
                add(landed, own, first)
