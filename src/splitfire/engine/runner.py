"""The model runner: runs steps on one rank's shard of the model."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from splitfire.config import KvCacheDtype, WorkerConfig
from splitfire.engine.fit import Fit, fit_shard
from splitfire.engine.image_batch import ImageBatch
from splitfire.engine.input_batch import InputBatch
from splitfire.engine.interfaces import ImageEncoder, StepOutput
from splitfire.engine.model_shard import ModelShard
from splitfire.engine.sampler import Constraints
from splitfire.engine.step import Floats, StepPlan
from splitfire.engine.tower_runner import Slice, TowerRunner
from splitfire.engine.warm_up import warm_up_steps
from splitfire.kernels.cpu.pace import Pace
from splitfire.kernels.formats import Backend
from splitfire.kernels.sampler import NO_OUTPUT, SamplerOutput
from splitfire.kv.keys import numerics_of
from splitfire.loading.loader import Weights
from splitfire.models.lora_targets import adapter_bytes, lora_modules
from splitfire.models.shard import cache_groups
from splitfire.planning.memory import StepLimits
from splitfire.v1.status_pb2 import RankStatus

_T = TypeVar("_T")


class Runner:
    """On a CPU, a step runs inside `execute` and `sample`. A GPU only queues it there, and a thread awaits its end.

    `--async-scheduling` runs a CPU's steps on that thread, and `--no-async-scheduling` waits for a GPU in `sample`.
    """

    def __init__(self, fit: Fit, weights: Weights, pool_pages: Sequence[int]) -> None:
        shard, kernels = fit.shard, fit.kernels
        self.shard, self.kernels = shard, kernels
        self._fit, self._weights, self._device = fit, weights, fit.device
        self.kernels_name, self.reductions = kernels.name, kernels.reductions
        self.kv_dtype = kernels.kv_dtype if shard.kv_dtype is KvCacheDtype.AUTO else shard.kv_dtype.value
        self.numerics = numerics_of(kernels.storage.backend is Backend.GPU, fit.config.batch_invariant)
        self.weights_digest, self.config_digest = weights.digest, shard.spec.digest()
        self.vocab_size, self.max_model_len = shard.spec.vocab_size, fit.limits.context_tokens
        self.cache_groups, self.stages = cache_groups(shard.spec), shard.layout.pp
        self._on_gpu = bool(fit.device and fit.device.gpu is not None)
        self.is_async = self._on_gpu if fit.config.async_scheduling is None else fit.config.async_scheduling
        self.busy_s = 0.0
        self._thread = ThreadPoolExecutor(1, "device") if self.is_async else None
        self._executed: Future[None] | None = None
        self._plan, self._started_s, self._ended_s, self._contended = StepPlan(), 0.0, 0.0, False
        self._pace, self._paces = Pace(), shard.rank == 0 and self.stages == 1
        self._sizes = RankStatus(weight_bytes=weights.size_bytes, workspace_bytes=fit.workspace_bytes)
        self.lora = lora = fit.limits.lora
        self.lora_modules = lora_modules(shard.spec) if lora.count else {}
        self._sizes.weight_bytes += lora.count * adapter_bytes(shard, lora)
        self.image_encoder: ImageEncoder | None = None
        self.text_only_reason = shard.spec.text_only_reason
        if shard.vision:
            self.image_encoder = tower = TowerRunner(fit, shard.vision, self._encode)
            self._sizes.weight_bytes += tower.weight_bytes
        self._build(fit.least_pages if fit.device else pool_pages)

    # Steps.

    def execute(self, plan: StepPlan) -> None:
        if self._thread and not self._on_gpu:
            self._executed = self._thread.submit(self._execute, plan)
        else:
            self._execute(plan)

    def sample(self, constraints: Constraints) -> Future[StepOutput]:
        return self._run(partial(self._sample_after, self._executed, constraints))

    def _encode(self, work: Slice) -> Future[Floats | None]:
        return self._run(partial(self._launch_slice, work))

    def _run(self, launch: Callable[[], Callable[[], _T]]) -> Future[_T]:
        """Starts some work in its turn on the device. `launch` returns a function that waits for its end."""
        if self._thread and self._on_gpu:
            return self._thread.submit(launch())
        if self._thread:
            return self._thread.submit(lambda: launch()())
        future: Future[_T] = Future()
        future.set_result(launch()())
        return future

    def progress(self) -> int:
        self._enter()  # or asking about an event would make a context on GPU 0
        progress = self.kernels.progress()
        return self._device.progress_with_compilation(progress) if self._device else progress

    def rest(self) -> None:
        self._pace.interrupt()
        self._lend_cores()

    def _lend_cores(self) -> None:
        """Lets other workers have this one's cores, once the steps that are queued on them have run."""
        if self._thread and not self._on_gpu:
            self._thread.submit(self.kernels.rest)
        else:
            self.kernels.rest()

    def _execute(self, plan: StepPlan) -> None:
        self._plan, self._started_s = plan, time.monotonic()
        self._contended = self.kernels.announce_prefill(plan.has_prefill)
        self._enter()
        for slot, data in plan.adapter_loads.items():
            self._loras.load(slot, data)
        self._input_batch.update(plan)
        if self._image_batch:
            self._image_batch.update(plan)
        self._forward()

    def _sample_after(self, executed: Future[None] | None, constraints: Constraints) -> Callable[[], StepOutput]:
        if executed:
            executed.result()
        return self._launch_sampling(constraints)

    def _launch_sampling(self, constraints: Constraints) -> Callable[[], StepOutput]:
        """Returns a function that waits for the step's end."""
        if self.shard.rank in self.sampling_ranks:
            metadata = self._input_batch.sampling_metadata(constraints)
            result = self._sampler.sample(self._decoder.all_logits, metadata)
        else:
            result = partial(_no_output, self._device.fence() if self._device else None)
        return partial(self._await, result, self._plan, self._started_s)

    def _await(self, result: Callable[[], SamplerOutput], plan: StepPlan, started_s: float) -> StepOutput:
        sampled = result()
        seconds, now_s = self._count_busy(started_s), self._ended_s
        if self._paces:  # after the step rather than before it, so that the wait absorbs the step's own jitter
            decodes = 0 if plan.has_prefill else plan.decodes
            if wait_s := self._pace.wait_s(now_s, decodes, self._contended, len(plan.token_ids) - decodes):
                self.kernels.rest()
                time.sleep(wait_s)
        return StepOutput(sampled, seconds)

    def _launch_slice(self, work: Slice) -> Callable[[], Floats | None]:
        started_s = time.monotonic()
        self.kernels.announce_prefill(True)
        self._enter()
        embeddings, fence = work(), self._device.fence() if self._device else None

        def end() -> Floats | None:
            if fence:
                fence()
            self._pace.interrupt()
            self._count_busy(started_s)
            return embeddings

        return end

    def _count_busy(self, started_s: float) -> float:
        """Returns the device's time for the work that has just ended."""
        now_s = time.monotonic()
        seconds, self._ended_s = now_s - max(started_s, self._ended_s), now_s
        self.busy_s += seconds
        return seconds

    @property
    def sampling_ranks(self) -> range:
        """The ranks that pick tokens. Where steps overlap, every rank needs them on its own device, and picks alike."""
        tp = self.shard.layout.tp
        first = (self.stages - 1) * tp
        return range(first, first + (tp if self.is_async and self.stages == 1 else 1))

    # Loading.

    def fill_device(self, agree: Callable[[Sequence[int]], Sequence[int]] = tuple) -> None:
        """Gives the pools the memory that is free once everything else has run. All ranks call it together.

        Graphs hold the pools' addresses, so they are captured twice: first for their size, beside the smallest pools.
        """
        if not (device := self._device):
            return
        device.release()
        self._warm_up()
        pool_pages = agree(self._fit.measure_pages(self.pool_pages))
        del self._forward, self._decoder, self._image_batch, self._loras, self.group_pages
        device.release()  # before the new graphs exist, since destroying one frees the cuBLAS workspace that they share
        self._build(pool_pages)
        self._warm_up()

    def load_draft(self) -> "Runner":
        """Loads the worker's draft model, whose memory is then reported as this rank's."""
        fit = self._fit.for_draft()
        draft = Runner(fit, fit.load_weights(), fit.pages)
        draft._paces = False
        draft._thread = self._thread  # the two share the kernels, which run one step at a time
        if self._device:
            draft._warm_up()
        self._sizes.weight_bytes += draft._sizes.weight_bytes
        self._sizes.workspace_bytes += draft._sizes.workspace_bytes
        self._sizes.kv_bytes += draft._sizes.kv_bytes
        return draft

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
        self.pool_pages, self.group_pages, self._sizes.kv_bytes = model.pool_pages, model.group_pages, model.cache_bytes
        batch, decoder, self._loras = model.batch, model.decoder, model.loras
        self._decoder, self._input_batch = decoder, InputBatch(batch, self.vocab_size)
        spec = self.shard.spec
        self._image_batch = ImageBatch(batch, decoder, self.kernels, spec) if spec.vision else None
        self._sampler = sampler = self.kernels.sampler(self._fit.limits.sequences)
        has_placeholders = self.is_async and self.stages == 1

        def forward() -> None:
            if has_placeholders:
                sampler.fill_placeholders(batch)
            decoder.forward()

        self._forward = self.kernels.capture(forward)

    def _warm_up(self) -> None:
        limits = self._fit.limits if self._on_gpu else StepLimits(1, 1, 1)  # the interpreter has nothing to compile
        for plan, constraints in warm_up_steps(limits):
            self._execute(plan)
            self._launch_sampling(constraints)()
        self.busy_s = 0.0

    def _enter(self) -> None:
        if self._device:
            self._device.enter()


def _no_output(wait: Callable[[], None] | None) -> SamplerOutput:
    if wait:
        wait()
    return NO_OUTPUT


def load_runner(config: WorkerConfig, max_batch_tokens: int) -> Runner:
    """Loads the model for a worker of one rank."""
    fit = fit_shard(config, max_batch_tokens)
    runner = Runner(fit, fit.load_weights(), fit.pages)
    runner.fill_device()
    return runner
