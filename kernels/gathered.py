"""Sums over ranks by gathering every rank's rows, for any back end. A library's own sum would change its order."""

from collections.abc import Callable

from splitfire.kernels.batch import DeviceArray, Rows
from splitfire.kernels.peers import Peers
from splitfire.planning.memory import round_rows


class GatheredSum:
    def __init__(self, peers: Peers, max_rows: int, width: int, zeros: Callable[[int, int], DeviceArray]) -> None:
        self._peers, self._rows = peers, round_rows(max_rows, width)
        self._own, self._everyone = (zeros(1, ranks * self._rows * width)[0, 0] for ranks in (1, peers.size))
        self.size_bytes = 4 * (1 + peers.size) * self._rows * width

    def __call__(self, x: Rows) -> None:
        live, ranks = x.data[: x.row_set.count[0], 0], self._peers.size
        for first in range(0, len(live), self._rows):
            part = live[first : first + self._rows]
            values = part.shape[0] * part.shape[1]
            own = self._own[:values].reshape(part.shape)
            everyone = self._everyone[: ranks * values].reshape(ranks, *part.shape)
            own[:] = part
            self._peers.all_gather(own, everyone)
            part[:] = everyone[0]
            for addend in everyone[1:]:
                part += addend
