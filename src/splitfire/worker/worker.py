"""A loaded worker: the runner, the engine over it, and its way to the store."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

from splitfire.config import SPECULATE_OFF, Device, WorkerConfig
from splitfire.engine.engine import Engine
from splitfire.engine.interfaces import ModelRunner
from splitfire.engine.policy import Policy
from splitfire.engine.spec_decode.costs import CPU_WEIGHTS_ROWS, GPU_WEIGHTS_ROWS, StepCosts
from splitfire.engine.spec_decode.draft_model import DraftModel
from splitfire.engine.spec_decode.ngram import NgramProposer
from splitfire.engine.spec_decode.speculator import Proposer, Speculator
from splitfire.errors import CheckpointError, RequestError
from splitfire.grammar.compiler import GrammarFiles, Grammars
from splitfire.kv.client.embeddings import StoredEmbeddings
from splitfire.kv.client.pages import GroupPages
from splitfire.kv.client.store_cluster import StoreCluster
from splitfire.kv.client.transfers import RankTransfer, TransferAgent
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.loading.source import resolve_model
from splitfire.lora.adapter import Adapter, check_factors, most_bytes, read_factors
from splitfire.models.lora_targets import Modules
from splitfire.tokenizer.vocabulary_digest import vocabulary_digest
from splitfire.v1.status_pb2 import RankStatus, ServiceStatus
from splitfire.v1.worker_pb2 import DescribeResponse, WorkerSpeed
from splitfire.worker.status import ready_status

if TYPE_CHECKING:
    from splitfire.worker.pooling_worker import PoolingWorker

_RESET_POLL_S = 0.01

T = TypeVar("T")
AnyWorker: TypeAlias = "Worker | PoolingWorker"


class LoadedModel(ModelRunner, Protocol):
    """What a worker needs of a runner, beyond what its engine does."""

    group_pages: tuple[GroupPages, ...]
    kernels_name: str
    reductions: str
    lora_modules: Modules

    def rank_statuses(self) -> list[RankStatus]: ...

    def load_draft(self) -> ModelRunner: ...

    def close(self) -> None:
        """Says that no step and no transfer follows."""


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        policy: Policy,
        runner: LoadedModel,
        store: StoreCluster | None,
        other_ranks: Sequence[RankTransfer] = (),
    ) -> None:
        self._role, self._batch_invariant = policy.role, config.batch_invariant
        self._speed = WorkerSpeed(
            weights_seconds=policy.weights_s,
            prompt_token_seconds=policy.prompt_token_s,
            held_token_seconds=policy.held_token_s,
            prefill_tokens_beside_decode=policy.prefill_tokens_beside_decode,
        )
        self._runner = runner
        self._store = store
        self._transfers = (
            TransferAgent(runner.group_pages, store, other_ranks, not policy.hands_over) if store else None
        )
        files = GrammarFiles.read(resolve_model(config.model, config.revision, weights=False))
        self._vocabulary_digest = vocabulary_digest(files.tokenizer)
        grammars = Grammars(files, runner.vocab_size)
        if config.device is Device.CUDA:  # its start is long anyway, and its many sequences have short steps
            grammars.prepare()
        speculator = _load_speculator(config, policy, runner)
        self._embeddings = embeddings = StoredEmbeddings(store) if store else None
        self.engine = Engine(runner, policy, config.max_num_seqs, self._transfers, grammars, speculator, embeddings)

    def run(self) -> None:
        """Steps until the engine is stopped, and leaves no transfer running."""
        self.engine.run()
        if self._transfers:
            self._transfers.close()
        if self._embeddings:
            self._embeddings.flush()
        if self._store:
            self._store.close()
        self._runner.close()

    async def reset_cache(self) -> None:
        """Drops the prefix cache. Pages that finished jobs are still publishing are waited for, and dropped too."""
        manager = self.engine.manager
        pinned = await self._on_engine(manager.draining_pages)
        while pinned:
            await asyncio.sleep(_RESET_POLL_S)
            pinned &= await self._on_engine(manager.draining_pages)
        if self._embeddings:
            await asyncio.to_thread(self._embeddings.flush)
        await self._on_engine(self.engine.drop_cached)

    async def receive_adapter(self, pieces: AsyncIterator[bytes]) -> None:
        """Gives an adapter to the jobs that wait for it. Raises RequestError if it does not fit the model."""
        modules, max_rank = self._runner.lora_modules, self._runner.lora.rank
        received, room_bytes = list[bytes](), most_bytes(modules, max_rank)
        async for piece in pieces:
            if (room_bytes := room_bytes - len(piece)) < 0:
                raise RequestError(f"it is too large for this model with --max-lora-rank {max_rank}")
            received.append(piece)

        def check() -> Adapter:
            adapter = Adapter.of_data(b"".join(received))
            check_factors(read_factors(adapter.data), modules, max_rank)
            return adapter

        try:
            adapter = await asyncio.to_thread(check)
        except CheckpointError as error:
            raise RequestError(str(error)) from None
        self.engine.post(lambda: self.engine.add_adapter(adapter.digest, adapter.data))

    async def _on_engine(self, action: Callable[[], T]) -> T:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self.engine.post(lambda: result.set_result(action()))
        return await asyncio.wrap_future(result)

    def describe(self) -> DescribeResponse:
        runner, engine = self._runner, self.engine
        block_bytes = [BLOCK_TOKENS * each.block_units * each.token_bytes for each in runner.group_pages]
        windows = {group: size for group, size in zip(engine.manager.groups, block_bytes, strict=True) if group.window}
        return DescribeResponse(
            role=self._role,
            speed=self._speed if self._speed.prompt_token_seconds else None,
            cache_root=engine.cache_root,
            weights_digest=runner.weights_digest,
            config_digest=runner.config_digest,
            vocabulary_digest=self._vocabulary_digest,
            kv_dtype=runner.kv_dtype,
            kernels=runner.kernels_name,
            batch_dependent=not self._batch_invariant,
            tower_digest=runner.image_encoder.vision.digest if runner.image_encoder else "",
            text_only_reason=runner.text_only_reason,
            max_lora_rank=runner.lora.rank,
            vocab_size=runner.vocab_size,
            max_model_len=runner.max_model_len,
            kv_capacity_tokens=engine.limits.kv_capacity_tokens,
            state_bytes=sum(each.block_units * each.state_bytes for each in runner.group_pages),
            max_num_seqs=engine.scheduler.max_num_seqs,
            kv_block_bytes=sum(block_bytes),
            window_block_bytes=sum(windows.values()),
            window_blocks=max((group.pages_for(runner.max_model_len) for group in windows), default=0),
        )

    def status(self) -> ServiceStatus:
        runner, engine, transfers = self._runner, self.engine, self._transfers
        own = ServiceStatus(
            blocks_in_use=engine.manager.pages_in_use,
            blocks_cached=engine.manager.pages_cached,
            blocks_total=sum(runner.pool_pages),
            prompt_tokens_computed=engine.counters.prompt_tokens_computed,
            tokens_generated=engine.counters.tokens_generated,
            kv_tokens_received=transfers.tokens_received if transfers else 0,
            kv_tokens_sent=transfers.tokens_sent if transfers else 0,
            tokens_recomputed=engine.counters.tokens_recomputed,
            preemptions=engine.counters.preemptions,
            draft_tokens=engine.counters.draft_tokens,
            draft_tokens_accepted=engine.counters.draft_tokens_accepted,
            images_encoded=engine.images.images_encoded if engine.images else 0,
            adapter_loads=engine.adapters.loads,
            takes_images=bool(engine.images),
            kernels=runner.kernels_name,
            batch_invariant=self._batch_invariant,
            transport=self._store.transport if self._store else "",
            reductions=runner.reductions,
        )
        return ready_status(self._role, engine, runner.rank_statuses(), own)


def _load_speculator(config: WorkerConfig, policy: Policy, runner: LoadedModel) -> Speculator | None:
    if config.speculate == SPECULATE_OFF:
        return None
    proposer = _load_draft_model(runner) if config.draft_model else NgramProposer()
    costs = StepCosts(GPU_WEIGHTS_ROWS if config.device is Device.CUDA else CPU_WEIGHTS_ROWS)
    return Speculator(proposer, costs, min(config.max_outputs, policy.step_tokens))


def _load_draft_model(runner: LoadedModel) -> Proposer:
    """Loads the draft model, and returns its proposer.

    Until their steps have been timed, the two models are compared by the weights that this rank reads for each.
    """
    own_bytes = runner.rank_statuses()[0].weight_bytes
    draft = runner.load_draft()
    draft_bytes = runner.rank_statuses()[0].weight_bytes - own_bytes
    return DraftModel(draft, runner.vocab_size, draft_bytes / own_bytes / runner.stages)
