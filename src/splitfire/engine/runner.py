"""Runs step plans on a loaded shard. The whole model is a shard too."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from splitfire.config import WorkerConfig
from splitfire.engine.fit import Fit, fit_shard
from splitfire.engine.kv_slice import KvSlice
from splitfire.engine.pace import Pace
from splitfire.kernels.batch import Batch
from splitfire.kernels.draws import Draw, Drawn
from splitfire.kernels.interface import Bytes
from splitfire.model.decoder import Decoder
from splitfire.scheduling.plan import StepPlan
from splitfire.spec.keys import blocks_for
from splitfire.spec.kv_groups import kv_groups
from splitfire.v1.status_pb2 import RankStatus
from splitfire.weights.loader import Weights


class Runner:
    def __init__(self, fit: Fit, weights: Weights, num_pages: int) -> None:
        shard, kernels, limits = fit.shard, fit.kernels, fit.limits
        self.shard, self.kernels = shard, kernels
        self.kernels_name, self.kv_dtype, self.reductions = kernels.name, kernels.kv_dtype, kernels.reductions
        self.weights_digest, self.config_digest = weights.digest, shard.spec.digest()
        self.vocab_size, self.max_model_len = shard.spec.vocab_size, limits.context_tokens
        self.num_pages, self.kv_groups, self.stages = num_pages, kv_groups(shard.spec), shard.shape.pp
        self.kv_slice = KvSlice.of(shard, kernels.kv_value_bytes)
        self.busy_s = 0.0
        self._sizes = RankStatus(
            weight_bytes=weights.size_bytes,
            workspace_bytes=fit.workspace_bytes,
            kv_bytes=num_pages * kernels.page_bytes(shard.kv),
        )

        max_blocks = blocks_for(self.max_model_len)
        self._batch = Batch(limits.tokens, limits.sequences, limits.sequences, max_blocks, len(self.kv_groups))
        self._cache = kernels.kv_cache(shard.kv, num_pages)
        self._decoder = Decoder(shard, kernels, weights, self._cache, self._batch, self.max_model_len)
        self._forward = kernels.capture(self._decoder.forward)
        self._pace = Pace()
        self._contended = False
        self._ramp = np.arange(self.max_model_len, dtype=np.int32)

    def submit(self, plan: StepPlan, draws: Sequence[Draw]) -> Future[list[Drawn]]:
        drawn = self.step(plan, draws)
        # After the step rather than before it, so that the wait absorbs the step's own jitter.
        streams = 0 if _has_prompts(plan) else len(plan.lengths)
        if wait_s := self._pace.wait_s(time.monotonic(), streams, self._contended):
            self.kernels.rest()
            time.sleep(wait_s)
        future: Future[list[Drawn]] = Future()
        future.set_result(drawn)
        return future

    def step(self, plan: StepPlan, draws: Sequence[Draw]) -> list[Drawn]:
        """One draw for each of the plan's output rows."""
        started_s = time.monotonic()
        self._contended = self.kernels.announce(_has_prompts(plan))
        self._fill(plan)
        self._forward()
        drawn = self._sample(draws)
        self.busy_s += time.monotonic() - started_s
        return drawn

    def progress(self) -> int:
        return self.kernels.progress()

    def rest(self) -> None:
        self._pace.interrupt()
        self.kernels.rest()

    def export_page(self, page: int, tokens: int, block: Bytes) -> None:
        self.kernels.export_page(self._cache, page, tokens, block)

    def import_page(self, page: int, tokens: int, block: Bytes) -> None:
        self.kernels.import_page(self._cache, page, tokens, block)

    def own_status(self) -> RankStatus:
        status = RankStatus(pid=os.getpid(), stage=self.shard.stage, busy_seconds=self.busy_s)
        status.MergeFrom(self._sizes)
        return status

    def rank_statuses(self) -> list[RankStatus]:
        return [self.own_status()]

    def close(self) -> None:
        self.kernels.rest()

    def _sample(self, draws: Sequence[Draw]) -> list[Drawn]:
        return self.kernels.sample(self._decoder.logits, draws)

    def _fill(self, plan: StepPlan) -> None:
        batch, tokens, outputs = self._batch, self._batch.tokens, self._batch.outputs
        row = 0
        for sequence, (start, length) in enumerate(zip(plan.starts, plan.lengths, strict=True)):
            tokens.positions[row : row + length] = self._ramp[start : start + length]
            tokens.sequences[row : row + length] = sequence
            row += length
        for group, sequence, first, pages in plan.tables():
            batch.page_tables[group, sequence, first : first + len(pages)] = pages
        tokens.count[0] = row
        batch.token_ids[:row] = plan.token_ids
        outputs.count[0] = count = len(plan.output_rows)
        rows = batch.output_rows[:count]
        rows[:] = plan.output_rows
        outputs.positions[:count] = tokens.positions[rows]
        outputs.sequences[:count] = tokens.sequences[rows]


def load_runner(config: WorkerConfig, max_batch_tokens: int) -> Runner:
    """For a worker of one rank."""
    fit = fit_shard(config, max_batch_tokens)
    return Runner(fit, fit.load_weights(), fit.pages)


def _has_prompts(plan: StepPlan) -> bool:
    return len(plan.token_ids) > len(plan.lengths)
