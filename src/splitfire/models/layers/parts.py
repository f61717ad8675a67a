"""What every layer is built from."""

from collections.abc import Mapping
from dataclasses import dataclass

from splitfire.kernels.batch import DeviceArray, Rows
from splitfire.kernels.cache import KvCache
from splitfire.kernels.interface import Kernels
from splitfire.loading.loader import Weights
from splitfire.models.shard import Shard
from splitfire.models.spec import QueryTemperature

Workspace = Mapping[str, Rows]  # by the names in spec.memory


@dataclass(frozen=True)
class Parts:
    shard: Shard
    kernels: Kernels
    weights: Weights
    cache: KvCache
    rope_table: DeviceArray
    temperature_tables: Mapping[QueryTemperature | None, DeviceArray]

    def linear(self, name: str, x: Rows, out: Rows) -> Rows:
        """Returns the columns of `out` that hold the result."""
        matrix = self.weights.matrices[name]
        out = out.columns(0, matrix.shape.outputs)
        self.kernels.linear(x, matrix, out, self.weights.vectors.get(f"{name}.bias"))
        return out

    def norm(self, name: str | None, x: Rows, eps: float) -> None:
        """In place."""
        self.kernels.norm(x, self.weights.vectors[name] if name else None, eps, x)

    def rope(self, x: Rows, out: Rows) -> None:
        self.kernels.rope(x, self.rope_table, self.shard.spec.rope.interleaved, out)
