"""Says which steps are better off outside their graphs, where attention's libraries can have the host's view of them.

Launching a layer from Python takes over a millisecond, which only long attention hides. NCCL needs all ranks to decide
alike, so the rule knows neither a rank's own heads nor its winners.
"""

from collections import Counter
from collections.abc import Hashable

from splitfire.kernels.batch import RowSet
from splitfire.kernels.cuda.attention import LONE_ROWS, AttentionCall, first_visible, runs_of
from splitfire.kernels.cuda.step import identity
from splitfire.kv.spec import Window

LAYER_FLOPS = 6e11  # of prefill attention in the average layer. That is 1.5 ms at 400 TFLOP/s


class AttentionLoad:
    """The attention of a forward pass."""

    def __init__(self) -> None:
        self.layers = 0  # recurrent ones too, which take as long to launch
        self._key_flops: Counter[tuple[Hashable, Window | None]] = Counter()  # of one row and one key, in all layers
        self._row_sets: dict[Hashable, RowSet] = {}

    def add(self, call: AttentionCall, most_heads: int) -> None:
        shape, row_set, heads = call.cache.shape, call.queries.row_set, max(call.queries.data.shape[1], most_heads)
        self._row_sets[identity(row_set.count)] = row_set
        self._key_flops[identity(row_set.count), call.window] += 2 * heads * (shape.key_dim + shape.value_dim)
        self.layers += 1

    def outlasts_launches(self) -> bool:
        """Says whether it does so for the rows that the batch holds now."""
        flops = sum(each * _keys(self._row_sets[rows], window) for (rows, window), each in self._key_flops.items())
        return flops > self.layers * LAYER_FLOPS


def _keys(row_set: RowSet, window: Window | None) -> int:
    """Counts the keys that all rows of prefill see."""
    _, lengths = runs_of(row_set)
    positions = row_set.positions[: row_set.count[0]][(lengths > LONE_ROWS).repeat(lengths)]
    return int((positions + 1 - (first_visible(positions, window) if window else 0)).sum())
