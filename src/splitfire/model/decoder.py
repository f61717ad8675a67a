"""The decoder that every family runs on."""

from splitfire.kernels.batch import Batch, Rows, RowSet
from splitfire.kernels.interface import Kernels, KvCache
from splitfire.model.attention import GroupedAttentionLayer, LatentAttentionLayer
from splitfire.model.parts import Parts, Workspace
from splitfire.model.positions import rope_table, temperature_table
from splitfire.spec.memory import workspace_widths
from splitfire.spec.model import ExpertMlp, GroupedAttention, ModelSpec
from splitfire.weights.loader import Weights


class Decoder:
    """`forward` calls only kernels and never looks at the batch, so a back end can record it once."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels, weights: Weights, cache: KvCache, batch: Batch, positions: int
    ) -> None:
        attentions = [layer.attention for layer in spec.layers]
        temperatures = {a.temperature for a in attentions if isinstance(a, GroupedAttention) and a.temperature}
        self._spec, self._batch = spec, batch
        self._parts = Parts(
            kernels,
            weights,
            cache,
            spec.norm_eps,
            kernels.constant(rope_table(spec.rope, positions)),
            spec.rope.interleaved,
            {each: kernels.constant(temperature_table(each, positions)) for each in temperatures},
        )
        self._attentions = [
            GroupedAttentionLayer(self._parts, index, attention)
            if isinstance(attention, GroupedAttention)
            else LatentAttentionLayer(self._parts, index, attention)
            for index, attention in enumerate(attentions)
        ]

        def buffer(row_set: RowSet, width: int) -> Rows:
            return Rows(kernels.zeros(row_set.capacity, width), row_set)

        widths = workspace_widths(spec)
        self._tokens = {name: buffer(batch.tokens, width) for name, width in widths.items()}
        self._outputs = {name: buffer(batch.outputs, width) for name, width in widths.items()}
        self.logits = buffer(batch.outputs, spec.vocab_size)

    def forward(self) -> None:
        parts, kernels, space = self._parts, self._parts.kernels, self._tokens
        kernels.embed(parts.weights.matrices["embedding"], self._batch.token_ids, space["residual"])
        for index, attention in enumerate(self._attentions):
            self._norm(f"{index}.attention_norm", space, add_delta=index > 0)
            attention.prepare(space)
            if attention is self._attentions[-1]:
                # All KV is written, so from here on only the rows that need logits matter.
                rows = self._batch.output_rows
                kernels.take_rows(space["residual"], rows, self._outputs["residual"])
                kernels.take_rows(attention.queries(space), rows, attention.queries(self._outputs))
                space = self._outputs
            attention.finish(space)
            self._norm(f"{index}.mlp_norm", space)
            self._mlp(index, space)
        self._norm("norm", space)
        parts.linear("head" if "head" in parts.weights.matrices else "embedding", space["normed"], self.logits)

    def _norm(self, name: str, space: Workspace, add_delta: bool = True) -> None:
        """Folds the last block's result into the residual stream, and makes the next block's input."""
        parts, delta = self._parts, space["delta"] if add_delta else None
        parts.kernels.norm(space["residual"], parts.weights.vectors[name], parts.norm_eps, space["normed"], delta)

    def _mlp(self, index: int, space: Workspace) -> None:
        parts, mlp, x = self._parts, self._spec.layers[index].mlp, space["normed"]
        # In a layer with experts, this is the shared one.
        parts.linear(f"{index}.down", parts.linear(f"{index}.up", x, space["gated"]), space["delta"])
        if isinstance(mlp, ExpertMlp):
            scores = parts.linear(f"{index}.router", x, space["scores"])
            bias = parts.weights.vectors[f"{index}.router_bias"] if mlp.routing.biased else None
            parts.kernels.route(scores, mlp.routing, bias, space["choices"])
            up, down = (parts.weights.matrices[f"{index}.experts.{name}"] for name in ("up", "down"))
            parts.kernels.experts(x, space["choices"], up, down, mlp.weighs_input, space["delta"])
