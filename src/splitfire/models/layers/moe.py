"""The mixture of experts (MoE), with its router and its shared expert."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from splitfire.kernels.shapes import SILU, Activation, ExpertsOp, Operation, Routing
from splitfire.models.config_text import added, record
from splitfire.models.layers.base import FeedForward
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.parallel import COLUMN_UNIT, TpRank
from splitfire.models.rounding import Role
from splitfire.models.weights import EXPERT, Slice, Weight, WeightSlicer

if TYPE_CHECKING:
    from splitfire.kernels.batch import Rows
    from splitfire.models.layers.context import LayerContext, Workspace


@dataclass(frozen=True)
class ExpertMlp(FeedForward):
    """An MoE. Under EP a rank holds some whole experts, and otherwise some rows of each one's matrices."""

    routing: Routing
    width: int
    shared: DenseMlp | None
    weighs_input: bool  # the score scales an expert's input, rather than its output
    shared_gate: bool = False  # a sigmoid gate, which is one more row of the router, scales the shared expert's output
    activation: Activation = SILU  # of the routed experts
    bias: bool = False  # the router's logits and the routed experts' projections have biases
    expert_scales: str | None = None  # the tensor that has a factor for each expert's weight, if there is one

    def config_text(self) -> str:
        return record(
            "ExpertMlp",
            routing=self.routing,
            width=self.width,
            shared=self.shared,
            weighs_input=self.weighs_input,
            **added(
                shared_gate=self.shared_gate,
                activation=self.activation != SILU and self.activation,
                bias=self.bias,
                expert_scales=bool(self.expert_scales),
            ),
        )

    @property
    def has_experts(self) -> bool:
        return True

    def tp_error(self, rank: TpRank) -> str | None:
        if not self._experts(rank):
            return f"each rank needs an expert, and it has {self.routing.experts}"
        if self.shared and (fault := self.shared.tp_error(rank)):
            return fault
        if not self._expert_columns(rank):
            return f"each rank needs {COLUMN_UNIT} columns of an expert, which has {self.width}"
        return None

    def inner_columns(self, rank: TpRank) -> range:
        return self.shared.inner_columns(rank) if self.shared else range(0)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        return self.module_weights(cut.under(cut.names.mlp))

    def module_weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        """Yields the weights under the slicer's own prefix."""
        names, count = cut.names, self.routing.experts
        router = [cut.tensor(f"{names.router}.weight", (count, cut.hidden))]
        if self.shared_gate:
            router.append(cut.tensor("shared_expert_gate.weight", (1, cut.hidden)))
        yield cut.matrix("router", *router, role=Role.LOSSLESS)
        if self.bias:
            yield cut.vector("router.bias", cut.tensor(f"{names.router}.bias", (count,)))
        if self.expert_scales:
            yield cut.vector("expert_scales", cut.tensor(self.expert_scales, (count,)))
        if self.routing.biased:
            yield cut.vector("router_bias", cut.tensor(f"{names.router}.e_score_correction_bias", (count,)))
        if self.shared:
            yield from self.shared.module_weights(cut.under(names.shared_expert))
        gate, up, down = self._expert_slices(cut)
        for weight in (
            cut.matrix("experts.up", gate, up, gated=True),
            cut.matrix("experts.down", down, role=Role.DOWN),
        ):
            yield replace(
                weight,
                members=self._experts(cut.rank),
                member_rows=weight.slices[0].shape[1] if names.stacks else 0,
                transposed=bool(names.stacks) and names.stacks_transposed,
                top_k=self.routing.top_k,
            )

    def buffers(self, rank: TpRank) -> Mapping[str, int]:
        return {"scores": self.routing.experts + self.shared_gate, "choices": 2 * self.routing.top_k}

    def operations(self, rank: TpRank) -> Iterator[Operation]:
        exchanged = rank.expert_parallel and rank.size > 1
        yield ExpertsOp(
            top_k=self.routing.top_k,
            hidden=rank.hidden,
            width=self.width,
            outputs=rank.hidden if rank.expert_parallel else len(rank.outputs()),
            weighs_input=self.weighs_input,
            held=min(self.routing.top_k, len(self._experts(rank))) if exchanged else 0,
        )

    def forward(self, context: "LayerContext", space: "Workspace") -> None:
        self.choose(context, space["normed"], space)
        if self.shared:
            context.linear("up", space["normed"], context.inner(self.inner_columns, space), self.shared.activation)
            shared = context.project_own("down", self.inner_columns, space)
            if self.shared_gate:
                context.kernels.gate(shared, space["scores"].columns(self.routing.experts, 1))
        self.run_chosen(context, space["normed"], space, adds=bool(self.shared))

    def choose(self, context: "LayerContext", x: "Rows", space: "Workspace") -> None:
        """Runs the router on `x`, and leaves its choices for `run_chosen`."""
        scores = context.linear("router", x, space["scores"]).columns(0, self.routing.experts)
        bias, scales = context.vectors.get("router_bias"), context.vectors.get("expert_scales")
        context.kernels.route(scores, self.routing, bias, self._choices(space), scales)

    def run_chosen(self, context: "LayerContext", x: "Rows", space: "Workspace", adds: bool = False) -> None:
        """Puts the routed experts' sum into "delta" on every rank. With `adds`, it starts from this rank's columns."""
        from splitfire.kernels.collectives import ExpertSplit

        rank, vectors = context.rank, context.vectors
        parts = rank.split(self._experts if rank.expert_parallel else self._expert_columns)
        context.kernels.experts(
            x,
            self._choices(space),
            context.matrices["experts.up"],
            context.matrices["experts.down"],
            self.weighs_input,
            space["delta"],
            adds=adds,
            split=ExpertSplit(rank.expert_parallel, parts, rank.split(TpRank.outputs)) if rank.size > 1 else None,
            activation=self.activation,
            biases=(vectors["experts.up.bias"], vectors["experts.down.bias"]) if self.bias else None,
        )
        context.gather_delta(space)

    def _choices(self, space: "Workspace") -> "Rows":
        return space["choices"].columns(0, 2 * self.routing.top_k)

    def _experts(self, rank: TpRank) -> range:
        return rank.part(self.routing.experts) if rank.expert_parallel else range(self.routing.experts)

    def _expert_columns(self, rank: TpRank) -> range:
        return range(self.width) if rank.expert_parallel else rank.columns(self.width)

    def _expert_slices(self, cut: WeightSlicer) -> tuple[Slice, Slice, Slice]:
        """Returns the first expert's gate, up and down projections, whether or not the checkpoint stacks experts."""
        own, hidden, stacks = self._expert_columns(cut.rank), range(cut.hidden), cut.names.stacks
        outputs = hidden if cut.rank.expert_parallel else cut.rank.outputs()
        if not stacks:
            cut = cut.under(f"experts.{EXPERT}.")
            *inputs, output = cut.names.expert_modules
            gate, up = (cut.linear(module, self.width, cut.hidden, own) for module in inputs)
            return gate, up, cut.linear(output, cut.hidden, self.width, outputs)

        def stacked(tensor: str, height: int, width: int, rows: range, columns: range) -> Slice:
            if cut.names.stacks_transposed:
                return Slice(cut.prefix + tensor, (self.routing.experts, width, height), columns, rows)
            return Slice(cut.prefix + tensor, (self.routing.experts, height, width), rows, columns)

        halves = own, range(self.width + own.start, self.width + own.stop)
        gate, up = (stacked(stacks[0], 2 * self.width, cut.hidden, half, hidden) for half in halves)
        return gate, up, stacked(stacks[1], cut.hidden, self.width, outputs, range(self.width))
