"""The decoder that every family runs on, or one rank's shard of it."""

from splitfire.kernels.batch import Batch, Rows, RowSet
from splitfire.kernels.cache import KvCache
from splitfire.kernels.interface import Kernels
from splitfire.loading.loader import Weights
from splitfire.models.layers.attention import GroupedAttentionLayer, KvPlace, LatentAttentionLayer
from splitfire.models.layers.parts import Parts, Workspace
from splitfire.models.layers.positions import rope_table, temperature_table
from splitfire.models.shard import Shard
from splitfire.models.spec import ExpertMlp, GroupedAttention
from splitfire.planning.memory import workspace_widths


class Decoder:
    """`forward` calls only kernels and never looks at the batch, so a back end can record it once.

    A stage other than the first starts from `hidden`, and one other than the last leaves its result there.
    Only the last has `logits`, whose columns are the shard's tokens.
    """

    def __init__(
        self, shard: Shard, kernels: Kernels, weights: Weights, cache: KvCache, batch: Batch, positions: int
    ) -> None:
        spec = shard.spec
        attentions = {index: spec.layers[index].attention for index in shard.layers}
        temperatures = {a.temperature for a in attentions.values() if isinstance(a, GroupedAttention) and a.temperature}
        self._shard, self._batch = shard, batch
        self._parts = parts = Parts(
            shard,
            kernels,
            weights,
            cache,
            kernels.constant(rope_table(spec.rope, positions)),
            {each: kernels.constant(temperature_table(each, positions)) for each in temperatures},
        )
        places = {
            index: KvPlace(batch.page_tables[group], slot)
            for group, layers in enumerate(shard.group_layers)
            for slot, index in enumerate(layers)
        }
        self._attentions = [
            GroupedAttentionLayer(parts, index, attention, places[index])
            if isinstance(attention, GroupedAttention)
            else LatentAttentionLayer(parts, index, attention, places[index])
            for index, attention in attentions.items()
        ]

        def buffer(row_set: RowSet, width: int) -> Rows:
            return Rows(kernels.zeros(row_set.capacity, width), row_set)

        widths = workspace_widths(shard)
        self._tokens = {name: buffer(batch.tokens, width) for name, width in widths.items()}
        self.hidden = self._tokens["residual"]
        if shard.is_last:
            self._outputs = {name: buffer(batch.outputs, width) for name, width in widths.items()}
            self.logits = buffer(batch.outputs, len(shard.tokens))

    def forward(self) -> None:
        shard, parts, kernels, space = self._shard, self._parts, self._parts.kernels, self._tokens
        if shard.is_first:
            table, scale = parts.weights.matrices["embedding"], shard.spec.embedding_scale
            kernels.embed(table, self._batch.token_ids, self.hidden, first_token=shard.tokens.start, scale=scale)
            self._add_up(self.hidden)
        for index, attention in zip(shard.layers, self._attentions, strict=True):
            self._norm(f"{index}.attention_norm", space, add_delta=index > shard.layers.start)
            attention.prepare(space)
            if shard.is_last and index == shard.layers[-1]:
                # All KV is written, so from here on only the rows that need logits matter.
                rows = self._batch.output_rows
                kernels.take_rows(space["residual"], rows, self._outputs["residual"])
                kernels.take_rows(attention.queries(space), rows, attention.queries(self._outputs))
                space = self._outputs
            attention.finish(space)
            self._add_up(space["delta"])
            self._norm(f"{index}.mlp_norm", space)
            self._mlp(index, space)
            self._add_up(space["delta"])
        if shard.is_last:
            self._norm("norm", space)
            parts.linear("head" if "head" in parts.weights.matrices else "embedding", space["normed"], self.logits)
        else:
            kernels.add(self.hidden, space["delta"], shard.spec.residual_scale)

    def _add_up(self, rows: Rows) -> None:
        """Over the ranks of the stage."""
        if self._shard.shape.tp > 1:
            self._parts.kernels.all_reduce(rows)

    def _norm(self, name: str, space: Workspace, add_delta: bool = True) -> None:
        """Folds the last block's result into the residual stream, and makes the next block's input."""
        parts, spec, delta = self._parts, self._shard.spec, space["delta"] if add_delta else None
        weight = parts.weights.vectors[name]
        parts.kernels.norm(space["residual"], weight, spec.norm_eps, space["normed"], delta, spec.residual_scale)

    def _mlp(self, index: int, space: Workspace) -> None:
        parts, mlp, x = self._parts, self._shard.spec.layers[index].mlp, space["normed"]
        dense = not isinstance(mlp, ExpertMlp) or mlp.shared is not None
        if dense:
            parts.linear(f"{index}.down", parts.linear(f"{index}.up", x, space["gated"]), space["delta"])
        if isinstance(mlp, ExpertMlp):
            scores = parts.linear(f"{index}.router", x, space["scores"])
            bias = parts.weights.vectors[f"{index}.router_bias"] if mlp.routing.biased else None
            parts.kernels.route(scores, mlp.routing, bias, space["choices"])
            up, down = (parts.weights.matrices[f"{index}.experts.{name}"] for name in ("up", "down"))
            first = self._shard.experts(mlp).start
            parts.kernels.experts(x, space["choices"], up, down, mlp.weighs_input, space["delta"], first, dense)
