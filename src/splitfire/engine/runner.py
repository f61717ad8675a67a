"""Runs step plans on a loaded model."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from splitfire.config import WorkerConfig
from splitfire.engine.pace import Pace
from splitfire.engine.sizing import context_length, pool_pages
from splitfire.kernels.batch import Batch
from splitfire.kernels.choice import open_kernels
from splitfire.kernels.draws import Draw, Drawn
from splitfire.kernels.interface import Bytes, Kernels
from splitfire.model.decoder import Decoder
from splitfire.scheduling.plan import StepPlan
from splitfire.spec.families import read_spec
from splitfire.spec.keys import blocks_for
from splitfire.spec.kv_groups import KvGroup, kv_groups
from splitfire.spec.memory import workspace_bytes
from splitfire.spec.model import ModelSpec
from splitfire.spec.shards import Shard
from splitfire.spec.source import resolve_model
from splitfire.weights.checkpoint import open_checkpoint
from splitfire.weights.loader import Weights, expected_bytes, load_weights, match_weights


class Runner:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, weights: Weights, batch: Batch, max_model_len: int, num_pages: int
    ) -> None:
        self.kernels_name, self.kv_dtype = kernels.name, kernels.kv_dtype
        self.weights_digest, self.config_digest = weights.digest, spec.digest()
        self.vocab_size, self.max_model_len = spec.vocab_size, max_model_len
        self.weight_bytes = weights.size_bytes
        self.num_pages, self.kv_bytes = num_pages, num_pages * kernels.page_bytes(spec.kv)
        shard = Shard.whole(spec)
        self._groups = len(shard.group_layers)  # each of the scheduler's pages is a run of one page for each
        self.kv_units = self._groups * shard.kv.layers * shard.kv.heads
        self.kv_unit_token_bytes = spec.kv.stored_width * kernels.kv_value_bytes

        self._kernels, self._batch = kernels, batch
        self._cache = kernels.kv_cache(shard.kv, num_pages * self._groups)
        self._decoder = Decoder(shard, kernels, weights, self._cache, batch, max_model_len)
        self._forward = kernels.capture(self._decoder.forward)
        self._pace = Pace()
        self.stages = 1
        self.kv_groups: tuple[KvGroup, ...] = (KvGroup(None, tuple(range(len(spec.layers)))),)
        self._ramp = np.arange(max_model_len, dtype=np.int32)

    def submit(self, plan: StepPlan, draws: Sequence[Draw]) -> Future[list[Drawn]]:
        """One draw for each of the plan's output rows."""
        prompts = len(plan.token_ids) > len(plan.lengths)
        contended = self._kernels.announce(prompts)
        self._fill(plan)
        self._forward()
        drawn = self._kernels.sample(self._decoder.logits, draws)
        # After the step rather than before it, so that the wait absorbs the step's own jitter.
        if wait_s := self._pace.wait_s(time.monotonic(), 0 if prompts else len(plan.lengths), contended):
            self._kernels.rest()
            time.sleep(wait_s)
        future: Future[list[Drawn]] = Future()
        future.set_result(drawn)
        return future

    def progress(self) -> int:
        return 0

    def logits(self, plan: StepPlan) -> np.typing.NDArray[np.float32]:
        """Runs the plan and samples nothing. [output row, token]."""
        self._fill(plan)
        self._forward()
        return np.asarray(self._decoder.logits.data[: len(plan.output_rows), 0]).copy()

    def rest(self) -> None:
        self._pace.interrupt()
        self._kernels.rest()

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        for group, part in enumerate(np.split(block, self._groups)):
            self._kernels.export_page(self._cache, page * self._groups + group, tokens, part)

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        for group, part in enumerate(np.split(block, self._groups)):
            self._kernels.import_page(self._cache, page * self._groups + group, tokens, part)

    def _fill(self, plan: StepPlan) -> None:
        batch, tokens, outputs = self._batch, self._batch.tokens, self._batch.outputs
        row = 0
        for sequence, (start, length) in enumerate(zip(plan.starts, plan.lengths, strict=True)):
            tokens.positions[row : row + length] = self._ramp[start : start + length]
            tokens.sequences[row : row + length] = sequence
            row += length
        for _, sequence, first, pages in plan.tables():
            for group, tables in enumerate(batch.page_tables):
                tables[sequence, first : first + len(pages)] = np.array(pages) * self._groups + group
        tokens.count[0] = row
        batch.token_ids[:row] = plan.token_ids
        outputs.count[0] = count = len(plan.output_rows)
        rows = batch.output_rows[:count]
        rows[:] = plan.output_rows
        outputs.positions[:count] = tokens.positions[rows]
        outputs.sequences[:count] = tokens.sequences[rows]


def load_runner(config: WorkerConfig, max_batch_tokens: int) -> Runner:
    folder = resolve_model(config.model, config.revision)
    spec, checkpoint = read_spec(folder), open_checkpoint(folder)
    wanted = match_weights(checkpoint, Shard.whole(spec))
    kernels, max_model_len = open_kernels(config), context_length(config, spec)
    sequences = min(config.max_num_seqs, max_batch_tokens)
    fixed_bytes = expected_bytes(wanted, kernels) + workspace_bytes(spec, max_batch_tokens, sequences)
    num_pages = pool_pages(config, max_model_len, kernels.page_bytes(spec.kv), fixed_bytes)
    weights = load_weights(checkpoint, wanted, kernels, config.weight_cache_bytes)
    batch = Batch(max_batch_tokens, sequences, sequences, blocks_for(max_model_len), len(kv_groups(spec)))
    return Runner(spec, kernels, weights, batch, max_model_len, num_pages)
