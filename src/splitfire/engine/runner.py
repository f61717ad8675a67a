"""Runs step plans on a loaded shard. The whole model is a shard too."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from splitfire.config import WorkerConfig
from splitfire.engine.fit import Fit, fit_shard
from splitfire.engine.model_shard import ModelShard
from splitfire.engine.pace import Pace
from splitfire.engine.plan import StepPlan
from splitfire.engine.warm_up import warm_up_steps
from splitfire.kernels.formats import Backend
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.keys import CPU_NUMERICS, GPU_NUMERICS
from splitfire.loading.loader import Weights
from splitfire.models.shard import cache_groups
from splitfire.planning.memory import StepLimits
from splitfire.v1.status_pb2 import RankStatus


class Runner:
    def __init__(self, fit: Fit, weights: Weights, pool_pages: Sequence[int]) -> None:
        shard, kernels, limits = fit.shard, fit.kernels, fit.limits
        self.shard, self.kernels = shard, kernels
        self._fit, self._weights, self._device = fit, weights, fit.device
        self.kernels_name, self.kv_dtype, self.reductions = kernels.name, kernels.kv_dtype, kernels.reductions
        self.numerics = GPU_NUMERICS if kernels.storage.backend is Backend.GPU else CPU_NUMERICS
        self.weights_digest, self.config_digest = weights.digest, shard.spec.digest()
        self.vocab_size, self.max_model_len = shard.spec.vocab_size, limits.context_tokens
        self.cache_groups, self.stages = cache_groups(shard.spec), shard.shape.pp
        self.busy_s = 0.0
        self._sizes = RankStatus(weight_bytes=weights.size_bytes, workspace_bytes=fit.workspace_bytes)

        self._build(fit.least_pages if fit.device else pool_pages)
        self._pace = Pace()
        self._contended = False
        self._ramp = np.arange(self.max_model_len, dtype=np.int32)

    def fill_device(self, agree: Callable[[Sequence[int]], Sequence[int]] = tuple) -> None:
        """Gives the KV pool the memory that is free once everything else has run. All ranks call it together.

        Graphs hold the pool's address, so they are captured twice: first for their size, beside a pool of one block.
        """
        if not (device := self._device):
            return
        device.release()
        self._warm_up()
        pool_pages = agree(self._fit.measure_pages(self.pool_pages))
        self._drop()
        device.release()
        self._build(pool_pages)
        self._warm_up()

    def load_draft(self) -> "Runner":
        """The worker's draft model, whose memory is then reported as this rank's."""
        fit = self._fit.for_draft()
        draft = Runner(fit, fit.load_weights(), fit.pages)
        if self._device:
            draft._warm_up()
        self._sizes.weight_bytes += draft._sizes.weight_bytes
        self._sizes.workspace_bytes += draft._sizes.workspace_bytes
        self._sizes.kv_bytes += draft._sizes.kv_bytes
        return draft

    def submit(self, plan: StepPlan, draws: Sequence[Draw]) -> Future[list[Drawn]]:
        drawn = self.step(plan, draws)
        # After the step rather than before it, so that the wait absorbs the step's own jitter.
        streams = 0 if plan.has_prompts else len(plan.lengths)
        if wait_s := self._pace.wait_s(time.monotonic(), streams, self._contended, sum(plan.drafts)):
            self.kernels.rest()
            time.sleep(wait_s)
        future: Future[list[Drawn]] = Future()
        future.set_result(drawn)
        return future

    def step(self, plan: StepPlan, draws: Sequence[Draw]) -> list[Drawn]:
        """One draw for each of the plan's output rows."""
        started_s = time.monotonic()
        self._contended = self.kernels.announce(plan.has_prompts)
        self._enter()
        self._fill(plan)
        self._forward()
        drawn = self._sample(draws)
        if self._device:  # a rank that samples nothing would run ahead, and overwrite a batch that is still being read
            self._device.finish()
        self.busy_s += time.monotonic() - started_s
        return drawn

    def progress(self) -> int:
        self._enter()  # or asking about an event would make a context on GPU 0
        progress = self.kernels.progress()
        return self._device.excuse(progress) if self._device else progress

    def rest(self) -> None:
        self._pace.interrupt()
        self.kernels.rest()

    def own_status(self) -> RankStatus:
        status = RankStatus(pid=os.getpid(), stage=self.shard.stage, busy_seconds=self.busy_s)
        status.MergeFrom(self._sizes)
        return status

    def rank_statuses(self) -> list[RankStatus]:
        return [self.own_status()]

    def close(self) -> None:
        self.kernels.rest()

    def _build(self, pool_pages: Sequence[int]) -> None:
        model = ModelShard(self._fit, self._weights, pool_pages)
        self.pool_pages, self.num_pages, self._sizes.kv_bytes = model.pool_pages, pool_pages[0], model.cache_bytes
        self._batch, self._decoder, self.group_pages = model.batch, model.decoder, model.group_pages
        self._forward = self.kernels.capture(self._decoder.forward)

    def _drop(self) -> None:
        del self._forward, self._decoder, self.group_pages

    def _warm_up(self) -> None:
        # The interpreter has nothing to compile.
        limits = self._fit.limits if self._device and self._device.gpu is not None else StepLimits(1, 1, 1)
        for plan, draws in warm_up_steps(limits, len(self.cache_groups)):
            self.step(plan, draws)
        self.busy_s = 0.0

    def _enter(self) -> None:
        if self._device:
            self._device.enter()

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
    runner = Runner(fit, fit.load_weights(), fit.pages)
    runner.fill_device()
    return runner
