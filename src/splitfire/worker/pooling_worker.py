"""A loaded worker of an embedder or a reranker. It has the role of prefill, and needs no other service."""

import os

from splitfire.config import WorkerConfig
from splitfire.engine.policy import PREFILL
from splitfire.engine.pooling.engine import PoolingEngine
from splitfire.engine.pooling.runners import load_pooling_runner
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.loading.source import resolve_model
from splitfire.models.pooling import read_pooling_spec
from splitfire.planning.pooling import input_limit
from splitfire.planning.pooling_flags import NO_DECODE, check_worker_flags, not_for_pooling
from splitfire.tokenizer.tokenizer_files import read_tokenizer_files
from splitfire.tokenizer.vocabulary_digest import vocabulary_digest
from splitfire.v1.status_pb2 import RankStatus, ServiceStatus
from splitfire.v1.worker_pb2 import DescribeResponse
from splitfire.worker.status import ready_status


class PoolingWorker:
    def __init__(self, config: WorkerConfig, role: str) -> None:
        folder = resolve_model(config.model, config.revision)
        spec = read_pooling_spec(folder, config.quantisation)
        if role != PREFILL.role:
            raise not_for_pooling(f"`splitfire {role}`", f"{NO_DECODE}, so run `splitfire prefill`", spec)
        check_worker_flags(config, spec)
        self._vocabulary_digest = vocabulary_digest(read_tokenizer_files(folder))
        self._max_tokens = input_limit(config, spec)
        self._batch_invariant = config.batch_invariant
        self._runner = load_pooling_runner(config, spec, folder)
        self.engine = PoolingEngine(self._runner, role)

    def run(self) -> None:
        """Steps until the engine is stopped."""
        self.engine.run()
        self._runner.kernels.rest()

    async def reset_cache(self) -> None:
        """Does nothing, since nothing of an input outlasts its job."""

    def summary(self) -> dict[str, str | int]:
        """Returns what the launcher's banner says of the model."""
        spec = self._runner.spec
        if spec.reranks:
            output = f"a score{' from 0 to 1' if spec.files.has_sigmoid else ', which is a logit'}"
        else:
            length = "normalised" if spec.files.normalises else "not normalised"
            output = f"{spec.width} dimensions, {spec.files.mode} pooling, {length}"
        return {"task": "rerank" if spec.reranks else "embeddings", "output": output, "model_limit": self._max_tokens}

    def describe(self) -> DescribeResponse:
        runner, limits = self._runner, self.engine.limits
        return DescribeResponse(
            role=PREFILL.role,
            weights_digest=runner.weights.digest,
            config_digest=runner.spec.digest(),
            vocabulary_digest=self._vocabulary_digest,
            kv_dtype=runner.kv_dtype,
            kernels=runner.kernels.name,
            batch_dependent=not self._batch_invariant,
            vocab_size=limits.vocab_size,
            max_model_len=limits.max_model_len,
            kv_capacity_tokens=max(runner.kv_blocks * BLOCK_TOKENS, limits.max_model_len),
            max_num_seqs=runner.limits.sequences,
            step_tokens=runner.limits.tokens,
        )

    def status(self) -> ServiceStatus:
        runner, engine = self._runner, self.engine
        rank = RankStatus(
            pid=os.getpid(),
            workspace_bytes=runner.workspace_bytes,
            busy_seconds=runner.busy_s,
            weight_bytes=runner.weights.size_bytes,
            kv_bytes=runner.kv_bytes,
        )
        own = ServiceStatus(
            blocks_in_use=runner.kv_blocks - engine.scheduler.free_blocks,
            blocks_total=runner.kv_blocks,
            prompt_tokens_computed=engine.tokens_computed,
            kernels=runner.kernels.name,
            batch_invariant=self._batch_invariant,
        )
        return ready_status(PREFILL.role, engine, [rank], own)
