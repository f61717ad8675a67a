"""A loaded worker: the runner, the engine over it, and its way to the store."""

from splitfire.config import WorkerConfig
from splitfire.engine.engine import Engine
from splitfire.engine.interfaces import ModelRunner
from splitfire.rpc.store_client import StoreClient
from splitfire.scheduling.policy import Policy
from splitfire.spec.keys import BLOCK_TOKENS
from splitfire.v1.status_pb2 import ServiceStatus
from splitfire.v1.worker_pb2 import DescribeResponse
from splitfire.worker.mover import StoreMover


class Worker:
    def __init__(self, config: WorkerConfig, policy: Policy, runner: ModelRunner, store: StoreClient | None) -> None:
        self._role = policy.role
        self._runner = runner
        self._store = store
        self._mover = StoreMover(runner, store) if store else None
        self.engine = Engine(runner, policy, config.max_num_seqs, self._mover)

    def run(self) -> None:
        """Steps until the engine is stopped, and leaves no copy running."""
        self.engine.run()
        if self._mover:
            self._mover.close()

    def describe(self) -> DescribeResponse:
        runner, engine = self._runner, self.engine
        return DescribeResponse(
            role=self._role,
            cache_root=engine.cache_root,
            weights_digest=runner.weights_digest,
            config_digest=runner.config_digest,
            kv_dtype=runner.kv_dtype,
            vocab_size=runner.vocab_size,
            max_model_len=runner.max_model_len,
            kv_capacity_tokens=engine.limits.kv_capacity_tokens,
            max_num_seqs=engine.scheduler.max_num_seqs,
            kv_block_bytes=BLOCK_TOKENS * runner.kv_units * runner.kv_unit_token_bytes,
        )

    def status(self) -> ServiceStatus:
        runner, engine, mover = self._runner, self.engine, self._mover
        return ServiceStatus(
            role=self._role,
            state="ready",
            requests=engine.requests,
            blocks_in_use=engine.pool.in_use,
            blocks_cached=engine.pool.cached,
            weight_bytes=runner.weight_bytes,
            kv_bytes=runner.kv_bytes,
            prompt_tokens_computed=engine.counters.prompt_tokens_computed,
            tokens_generated=engine.counters.tokens_generated,
            kv_tokens_received=mover.tokens_received if mover else 0,
            kv_tokens_sent=mover.tokens_sent if mover else 0,
            preemptions=engine.counters.preemptions,
            kernels=runner.kernels_name,
            transport=self._store.transport if self._store else "",
        )
