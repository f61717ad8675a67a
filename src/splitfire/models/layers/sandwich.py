"""Gemma's decoder layer, with a norm on both sides of each sublayer, and the parts that Gemma 4 adds to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from splitfire.kernels.shapes import GELU_TANH, Operation
from splitfire.models.config_text import record
from splitfire.models.layers.base import FeedForward
from splitfire.models.layers.mlp import DenseMlp
from splitfire.models.layers.moe import ExpertMlp
from splitfire.models.parallel import TpRank
from splitfire.models.rounding import Role
from splitfire.models.spec import LayerSpec, with_norm
from splitfire.models.weights import Weight, WeightSlicer

if TYPE_CHECKING:
    from splitfire.models.layers.context import LayerContext, Workspace

_MEAN = 2**-0.5  # what the sum of a per-layer input's two terms is multiplied by


@dataclass(frozen=True)
class PerLayerInput:
    """Per-layer embeddings (PLE): a last step of the layer, in which the residual stream gates an input of its own.

    That input is the token's row of a table, plus a projection of its ordinary embedding. A checkpoint has one table
    and one projection for all layers, and each layer takes its part. TP divides only the table: the matrices are so
    small that repeating them costs less than gathering their results.
    """

    width: int
    layers: int  # of the model
    vocab_size: int

    def config_text(self) -> str:
        return record("PerLayerInput", width=self.width, layers=self.layers, vocab_size=self.vocab_size)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        assert cut.layer is not None
        model, total = replace(cut, prefix=cut.names.body), self.layers * self.width
        own = range(cut.layer * self.width, (cut.layer + 1) * self.width)
        yield model.table("ple.table", "embed_tokens_per_layer.weight", (self.vocab_size, total), own)
        projection = model.linear("per_layer_model_projection", total, cut.hidden, own)
        yield model.matrix("ple.projection", projection, role=Role.INNER)
        yield replace(model.norm("ple.norm", "per_layer_projection_norm", self.width), factor=_MEAN)
        yield cut.matrix("ple.gate", cut.linear("per_layer_input_gate", self.width, cut.hidden), role=Role.INNER)
        yield cut.matrix("ple.out", cut.linear("per_layer_projection", cut.hidden, self.width), role=Role.INNER)
        yield cut.norm("ple.out_norm", "post_per_layer_input_norm", cut.hidden)

    def buffers(self) -> Mapping[str, int]:
        return {"ple": self.width, "ple_other": self.width}

    def forward(self, context: "LayerContext", space: "Workspace") -> None:
        """Computes "delta" from the residual stream, which must be up to date."""
        kernels, eps = context.kernels, context.spec.norm_eps
        inputs = context.look_up("ple.table", "ple", self.width**0.5 * _MEAN, space)
        projected = context.linear("ple.projection", space["embedded"], space["ple_other"])
        # The projection is meant to be divided by sqrt(hidden), which a norm notices only through its epsilon.
        context.norm("ple.norm", projected, eps * context.spec.hidden)
        kernels.add(inputs, projected)
        kernels.gate(inputs, context.linear("ple.gate", space["residual"], space["ple_other"]), GELU_TANH)
        context.norm("ple.out_norm", context.linear("ple.out", inputs, space["delta"]), eps)


@dataclass(frozen=True)
class DenseBesideExperts(FeedForward):
    """A dense MLP in parallel with an MoE. The router and the experts each norm the residual stream for themselves."""

    dense: DenseMlp
    experts: ExpertMlp

    def config_text(self) -> str:
        return record("DenseBesideExperts", dense=self.dense, experts=self.experts)

    @property
    def has_experts(self) -> bool:
        return True

    def tp_error(self, rank: TpRank) -> str | None:
        return self.dense.tp_error(rank) or self.experts.tp_error(rank)

    def inner_columns(self, rank: TpRank) -> range:
        return self.dense.inner_columns(rank)

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        yield from self.dense.weights(cut)
        yield cut.norm("dense_out_norm", "post_feedforward_layernorm_1", cut.hidden)
        yield replace(cut.vector("router_norm", cut.tensor("router.scale", (cut.hidden,))), factor=cut.hidden**-0.5)
        yield (norm := cut.norm("experts_norm", "pre_feedforward_layernorm_2", cut.hidden))
        yield from self.experts.module_weights(replace(cut, input_norm=norm))
        yield cut.norm("experts_out_norm", "post_feedforward_layernorm_2", cut.hidden)

    def buffers(self, rank: TpRank) -> Mapping[str, int]:
        return {**self.experts.buffers(rank), "dense": rank.hidden}

    def operations(self, rank: TpRank) -> Iterator[Operation]:
        return self.experts.operations(rank)

    def forward(self, context: "LayerContext", space: "Workspace") -> None:
        def norm(name: str, source: str, target: str) -> None:
            context.kernels.norm(space[source], context.vectors[name], context.spec.norm_eps, space[target])

        self.dense.forward(context, space)
        norm("dense_out_norm", "delta", "dense")
        norm("router_norm", "residual", "normed")
        self.experts.choose(context, space["normed"], space)
        norm("experts_norm", "residual", "normed")
        self.experts.run_chosen(context, space["normed"], space)
        norm("experts_out_norm", "delta", "delta")
        context.kernels.add(space["delta"], space["dense"])


@dataclass(frozen=True)
class SandwichLayer(LayerSpec):
    """A decoder layer that also norms what its mixer and its MLP add to the residual stream."""

    own_input: PerLayerInput | None = None
    scaled: bool = False  # at its end, a learned scalar multiplies the whole residual stream

    def config_text(self) -> str:
        return record(
            "SandwichLayer",
            attention=self.mixer,
            mlp=self.mlp,
            rope=self.rope,
            own_input=self.own_input,
            scaled=self.scaled,
        )

    @property
    def reads_embeddings(self) -> bool:
        return self.own_input is not None

    def weights(self, cut: WeightSlicer) -> Iterator[Weight]:
        yield from with_norm(self.mixer, cut, "attention_norm", "input_layernorm")
        yield cut.norm("attention_out_norm", "post_attention_layernorm", cut.hidden)
        yield from with_norm(self.mlp, cut, "mlp_norm", "pre_feedforward_layernorm")
        yield cut.norm("mlp_out_norm", "post_feedforward_layernorm", cut.hidden)
        if self.own_input:
            yield from self.own_input.weights(cut)
        if self.scaled:
            yield cut.vector("scalar", cut.tensor("layer_scalar", (1,)))

    def buffers(self, rank: TpRank) -> Mapping[str, int]:
        return self.own_input.buffers() if self.own_input else {}

    def finish(self, context: "LayerContext", space: "Workspace") -> None:
        kernels, eps, residual, delta = context.kernels, context.spec.norm_eps, space["residual"], space["delta"]
        self.mixer.finish(context, space)
        context.norm("attention_out_norm", delta, eps)
        context.add_and_norm("mlp_norm", space)
        self.mlp.forward(context, space)
        context.norm("mlp_out_norm", delta, eps)
        if self.own_input:
            kernels.add(residual, delta)
            self.own_input.forward(context, space)
        if self.scaled:
            for term in (residual, delta):
                kernels.scale(term, context.vectors["scalar"])
