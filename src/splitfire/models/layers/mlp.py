"""The dense gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from splitfire.kernels.shapes import SILU, Activation
from splitfire.models.config_text import added, record
from splitfire.models.layers.base import FeedForward
from splitfire.models.parallel import COLUMN_UNIT, TpRank
from splitfire.models.rounding import Role
from splitfire.models.weights import Weight, WeightSlicer

if TYPE_CHECKING:
    from splitfire.models.layers.context import LayerContext, Workspace


@dataclass(frozen=True)
class DenseMlp(FeedForward):
    width: int
    bias: bool = False
    activation: Activation = SILU

    def config_text(self) -> str:
        activation = self.activation != SILU and self.activation
        return record("DenseMlp", width=self.width, bias=self.bias, **added(activation=activation))

    def tp_error(self, rank: TpRank) -> str | None:
        if self.inner_columns(rank):
            return None
        return f"each rank needs {COLUMN_UNIT} columns of an MLP, which has {self.width}"

    def inner_columns(self, rank: TpRank) -> range:
        return rank.columns(self.width)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        return self.module_weights(cut.under(cut.names.mlp))

    def module_weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        """Yields the weights under the slicer's own prefix, which may be a shared expert's."""
        rows = self.inner_columns(cut.rank)
        gate, up = (cut.linear(module, self.width, cut.hidden, rows) for module in ("gate_proj", "up_proj"))
        yield from cut.affine("up", gate, up, bias=self.bias, gated=True)
        yield from cut.output_projection("down", "down_proj", self.inner_columns, self.bias, Role.DOWN)

    def forward(self, context: "LayerContext", space: "Workspace") -> None:
        context.linear("up", space["normed"], context.inner(self.inner_columns, space), self.activation)
        context.project_out("down", self.inner_columns, space)
