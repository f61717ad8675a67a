"""One completion's state machine, from worker to worker. Failover is resubmission."""

import asyncio
from array import array
from collections.abc import Coroutine, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import structlog
from structlog.typing import FilteringBoundLogger

from splitfire.kv.keys import BLOCK_TOKENS, adapted_namespace
from splitfire.services.gateway.echo import Echo
from splitfire.services.gateway.images.inputs import PromptImages
from splitfire.services.gateway.link import WorkerLoss, job_error
from splitfire.services.gateway.observability import CompletionTrace
from splitfire.services.gateway.output import CompletionOutput, OutputProcessor, TextWriter
from splitfire.services.gateway.prefixes import Prefix
from splitfire.services.gateway.quarantine import CrashRecord
from splitfire.services.gateway.routing.costs import Demand
from splitfire.services.gateway.routing.estimate import Mark, marks_of
from splitfire.services.gateway.worker_job import CompletionStatus, ParentRequest, WorkerJob
from splitfire.services.gateway.workers import USUAL_COMPLETION_TOKENS, WorkerPool
from splitfire.telemetry import tracing
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED, FinishReason, Sampling
from splitfire.v1.worker_pb2 import Job, JobUpdate, TokenScores

if TYPE_CHECKING:
    from splitfire.lora.adapter import Adapter

log: FilteringBoundLogger = structlog.get_logger()


class Parent(ParentRequest, Protocol):
    """The request that a completion belongs to."""

    def put(self, outputs: Sequence[CompletionOutput]) -> None: ...

    def text_writer(self, choice: int) -> TextWriter | None: ...


@dataclass(frozen=True)
class CompletionSpec:
    """All that is fixed about a completion. With its tokens so far, that is all that a worker or the router needs."""

    prompt_ids: Sequence[int]
    sampling: Sampling
    cache_namespace: bytes
    prefix: Prefix
    session: int | None
    deadline_s: float | None  # on time.monotonic's clock
    grammar: str
    may_fill_context: bool  # its max_tokens is the rest of the context, for want of a lower limit
    images: PromptImages | None = None
    adapter: "Adapter | None" = None

    @property
    def adapter_digest(self) -> bytes:
        return self.adapter.digest if self.adapter else b""


class Completion(WorkerJob[Parent]):
    """One of a request's choices. It holds its whole state, so that any worker can take it up at any token."""

    def __init__(
        self,
        request: Parent,
        spec: CompletionSpec,
        output: OutputProcessor,
        echo: Echo | None,
        workers: WorkerPool,
        trace: CompletionTrace,
    ) -> None:
        super().__init__(request, workers, trace)
        self.token_ids = array("i")
        self.cached_tokens = 0
        self.output = output
        self._spec = spec
        self._echo = echo
        self._writer: TextWriter | None = None  # once its tokens can go straight to the client
        self._detokenizer = output.detokenizer
        self._stored_tokens = spec.prefix.stored_tokens
        self._paused = False
        self._look_up: asyncio.Task[None] | None = None  # the loop keeps only a weak reference
        self._uploads: dict[bytes, asyncio.Task[None]] = {}  # by digest: those that its worker has asked for
        self._handover_keys: list[bytes] = []  # the prompt's, while it awaits a snapshot within its last block
        self._in_transfer = False  # it holds a part of the KV transfer budget, or waits for one

    # What its request and the queues call.

    @property
    def expected_tokens(self) -> int:
        """How many tokens it may generate: its limit, or a usual number if only the context limits it."""
        most = self._spec.sampling.max_tokens
        return min(most, USUAL_COMPLETION_TOKENS) if self._spec.may_fill_context else most

    def start(self) -> None:
        if self._echo:
            self._request.put([self._echo.opening()])
        if self.status is CompletionStatus.FINISHED:  # the request has just failed
            return
        if self._spec.sampling.max_tokens or self._score_from:
            self._submit()
        else:
            self._emit((), (), FINISH_REASON_LENGTH)

    def retry(self) -> None:
        self._submit()

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._trace.set_paused(paused)
        if self._link:
            self._link.set_paused(self._job_id, paused)
            if paused:
                self._runs_alone = False
                self._leave_transfer_budget()  # or a client that does not read would hold up everyone's prompts

    def end(self) -> None:
        """Gives up all that it holds, and cancels its job if that is still running."""
        if self.status is CompletionStatus.FINISHED:
            return
        has_blocks = self.status is CompletionStatus.RUNNING and self._reservation
        self.status, self._writer = CompletionStatus.FINISHED, None
        self.output.close()
        self._trace.end()
        self._cancel_uploads()
        if self._link:
            self._link.cancel(self._job_id)
        self._release_reservation(self._leave_blocks() if has_blocks else ())
        self._workers.queue.leave(self)
        self._leave_transfer_budget()
        self._end_handover()

    # What its worker's link calls: see `JobOwner`.

    def write_job(self, job: Job) -> None:
        spec = self._spec
        job.token_ids.extend(spec.prompt_ids)
        job.token_ids.extend(self.token_ids)
        job.prompt_tokens = len(spec.prompt_ids)
        job.sampling.CopyFrom(spec.sampling)
        job.cache_namespace, job.grammar, job.adapter = spec.cache_namespace, spec.grammar, spec.adapter_digest
        job.snapshot_positions.extend(spec.prefix.snapshot_positions)
        for image in spec.prefix.images:
            job.images.add(**asdict(image))
        job.score_from = self._score_from
        job.stored_tokens = self._likely_stored_tokens()
        job.windows_from = self._workers.windows_from(len(spec.prompt_ids), spec.prefix)
        self._write_header(job, spec.deadline_s)

    def on_token(self, token_id: int, now_s: float) -> float | None:
        if not (writer := self._writer):
            return self.on_tokens((token_id,), now_s)
        self.token_ids.append(token_id)  # nearly every token of a plain stream takes this path
        writer.write_text(self._detokenizer.push(token_id))
        return self._trace.next_token(now_s)

    def on_tokens(self, token_ids: Sequence[int], now_s: float) -> float | None:
        itl_s = self._trace.next_token(now_s)
        if writer := self._writer:
            self.token_ids.extend(token_ids)
            writer.write_texts(map(self._detokenizer.push, token_ids))
        else:
            self._emit(token_ids)
        return itl_s

    def on_update(self, update: JobUpdate, now_s: float) -> None:
        if update.wants_adapter and self._link and self._spec.adapter:
            self._link.adapters.send(self._job_id, self._spec.adapter)
        for digest in update.wanted_images:
            if digest not in self._uploads:
                self._uploads[digest] = asyncio.create_task(self._upload(digest))
        if self._echo and update.prompt_scores:
            self._request.put([self._echo.push(update.prompt_scores)])
            if update.finish_reason:  # it has no first token to be counted at
                self._workers.counters.prompt_tokens += len(self._spec.prompt_ids)
        if token_ids := update.token_ids[:]:
            if self.status is CompletionStatus.SUBMITTED:
                self._on_first_token(update, now_s)
            self._trace.observe_tokens(now_s, len(token_ids))
        if token_ids or update.finish_reason:
            self._emit(token_ids, update.scores, update.finish_reason)
        if self.status is CompletionStatus.FINISHED:
            return
        if update.HasField("handover"):
            self._hand_over(update.handover.stored_tokens)
        elif update.HasField("error"):
            self.fail(job_error(update))

    def on_running_alone(self) -> None:
        self._runs_alone = not self._paused

    def on_lost(self, loss: WorkerLoss | None) -> None:
        if self.status is CompletionStatus.FINISHED:  # another of the request's completions has just failed it
            return
        crashes = self._lose_worker(loss, len(self.token_ids))
        self._leave_transfer_budget()
        self._end_handover()
        self._log().warning("worker lost under a request", tokens=len(self.token_ids))
        if crashes and crashes.needs_quarantine:
            self._start_look_up(self._resume_unless_poison(crashes))
        elif self._workers.snapshots:
            self._start_look_up(self._resume())
        else:
            self._submit()

    # Its way to a worker.

    def _submit(self) -> None:
        """Sends its job to the cheapest worker, or queues it."""
        if self.status is CompletionStatus.FINISHED:
            return
        workers, prompt_tokens = self._workers, len(self._spec.prompt_ids)
        total_tokens = prompt_tokens + self._spec.sampling.max_tokens
        self._leave_worker()
        demand = self._demand()
        link = workers.choose(
            demand,
            total_tokens,
            may_prefill=not self.token_ids,  # once it has a token, a job belongs on a decode worker
            scored=bool(self._score_from),
            kernels=self._lost_kernels,
        )
        if link is None:
            self._trace.queue()
            workers.queue.enter(self, workers.can_serve(total_tokens), demand.held_tokens)
            self._leave_transfer_budget()
            return
        workers.queue.leave(self)
        if link.role == "prefill":
            demand = replace(demand, held_tokens=0)
            self._in_transfer = True
            if not workers.transfer_budget.enter(self, workers.transfer_bytes(prompt_tokens, self._spec.prefix)):
                self._trace.queue()
                return
        self._send(link, demand)
        if self._paused:
            self.set_paused(True)
        elif link.role == "decode" and not self.token_ids:
            self._leave_transfer_budget()

    def _demand(self) -> Demand:
        spec, generated = self._spec, len(self.token_ids)
        tokens = len(spec.prompt_ids) + generated
        held_tokens = tokens + min(spec.sampling.max_tokens - generated, USUAL_COMPLETION_TOKENS)
        stored_tokens = max(self._likely_stored_tokens() - (0 if generated else spec.prefix.hole_tokens), 0)
        return Demand(
            spec.prefix.marks,
            tokens,
            stored_tokens,
            held_tokens,
            spec.session,
            self._workers.snapshot_tokens,
            spec.prefix.images,
        )

    def _likely_stored_tokens(self) -> int:
        """Estimates how many of its leading tokens the stores hold.

        After a failover any full block may be there, and the worker's read finds out sooner than a look-up would.
        Snapshots of recurrent state are too few to be guessed at, so those are always looked up.
        """
        if not self._workers.has_store():
            return 0
        if self._workers.snapshots:
            return 0 if 0 < self._score_from <= self._stored_tokens else self._stored_tokens
        if self._score_from:  # what is yet to be scored is computed, stored or not
            return self._score_from - 1
        if self._lost_kernels is None:
            return self._stored_tokens
        computed = len(self._spec.prompt_ids) + len(self.token_ids) - 1
        return max(self._stored_tokens, computed - computed % BLOCK_TOKENS)

    def _on_first_token(self, update: JobUpdate, now_s: float) -> None:
        """Notes that the worker that has it now has begun to answer."""
        self.status, self._runs_alone, self._crashes = CompletionStatus.RUNNING, False, None
        self._trace.first_token(now_s, update.queue_seconds)
        if reservation := self._reservation:
            reservation.router.start(reservation)
        if not self.token_ids:
            self.cached_tokens = update.cached_tokens
            self._workers.counters.prompt_tokens += len(self._spec.prompt_ids)
            self._workers.counters.prompt_tokens_cached += update.cached_tokens
        if self._link and self._link.role == "decode":
            self._leave_transfer_budget()
            self._end_handover()

    def _hand_over(self, stored_tokens: int) -> None:
        self._stored_tokens = stored_tokens
        if snapshots := self._workers.snapshots:
            if not stored_tokens:  # an earlier snapshot may still spare decode most of the prompt
                self._leave_worker()
                self._start_look_up(self._resume())
                return
            if stored_tokens % BLOCK_TOKENS:
                self._handover_keys = self._spec.prefix.keys_with_partial(self._spec.prompt_ids)
                snapshots.begin_handover(self._handover_keys)
        self._submit()

    def _start_look_up(self, work: Coroutine[Any, Any, None]) -> None:
        self.status = CompletionStatus.LOOKING_UP
        with tracing.use_span(self._trace.request_span):
            self._look_up = asyncio.create_task(work)

    async def _resume(self) -> None:
        """Submits it again, from the last snapshot that the stores have."""
        await self._look_up_again()
        self._submit()

    async def _resume_unless_poison(self, crashes: CrashRecord) -> None:
        crashes.note_stored(await self._look_up_again())
        if not crashes.is_poison:
            self._submit()
        elif self.status is not CompletionStatus.FINISHED:
            self._fail_as_poison(len(self._spec.prompt_ids) + len(self.token_ids))

    async def _look_up_again(self) -> int:
        """Returns how many of its tokens so far the stores have. With recurrent state, its next job starts there."""
        spec, workers = self._spec, self._workers
        if workers.snapshots:
            # The last token is always computed, and so is the one before the next to be scored.
            skippable = (self._score_from or len(spec.prompt_ids) + len(self.token_ids)) - 1
            chain = spec.prefix.keys_with(spec.prompt_ids, self.token_ids)[: skippable // BLOCK_TOKENS]
            stored_tokens = self._stored_tokens = await workers.prefixes.resume_position(chain)
        else:
            token_ids = [*spec.prompt_ids, *self.token_ids]
            namespace = adapted_namespace(spec.cache_namespace, spec.adapter_digest)
            prefix = await workers.look_up(namespace, token_ids, images=spec.prefix.images)
            stored_tokens = prefix.stored_tokens
        self._look_up = None
        return stored_tokens

    async def _upload(self, digest: bytes) -> None:
        """Sends its worker an image's pixels, which may first have to be made again."""
        try:
            assert self._spec.images and self._link, "it is cancelled when the job leaves its worker"
            self._link.send_pixels(self._job_id, digest, await self._spec.images.pixels(digest))
            del self._uploads[digest]
        except Exception as error:
            self._request.fail(error)

    # Its way from a worker.

    def _cancel_uploads(self) -> None:
        while self._uploads:
            self._uploads.popitem()[1].cancel()

    def _leave_worker(self) -> None:
        self._cancel_uploads()
        super()._leave_worker()

    def _leave_blocks(self) -> list[Mark]:
        """Returns the marks of the blocks that stay on its worker, and has look-ups expect those in the stores."""
        keys = self._spec.prefix.keys_with(self._spec.prompt_ids, self.token_ids[:-1])  # the last token has no KV
        known_tokens = self._stored_tokens
        if self._workers.snapshots:  # the prompt's may follow its hand-over; none is taken within what was cached
            known_tokens = max(self._spec.prefix.stored_tokens, self.cached_tokens)
        for end in () if self._paused else (*self._spec.prefix.snapshot_positions, len(keys) * BLOCK_TOKENS):
            if end > known_tokens:
                self._workers.expect_stored(keys[: end // BLOCK_TOKENS])
        return marks_of(keys)

    def _leave_transfer_budget(self) -> None:
        if self._in_transfer:
            self._in_transfer = False
            self._workers.transfer_budget.leave(self)

    def _end_handover(self) -> None:
        if self._handover_keys and self._workers.snapshots:
            self._workers.snapshots.end_handover(self._handover_keys)
            self._handover_keys = []

    def _emit(
        self,
        token_ids: Sequence[int],
        scores: Sequence[TokenScores] = (),
        reason: FinishReason.ValueType = FINISH_REASON_UNSPECIFIED,
    ) -> None:
        """Gives its request the outputs of these tokens, up to any that ends it. `reason` goes with the last."""
        outputs = [] if token_ids else [self.output.push(None, None, reason)]
        for at, token_id in enumerate(token_ids):
            self.token_ids.append(token_id)
            own_reason = reason if at == len(token_ids) - 1 else FINISH_REASON_UNSPECIFIED
            outputs.append(output := self.output.push(token_id, scores[at] if scores else None, own_reason))
            if output.finish_reason:
                break
        if reason := outputs[-1].finish_reason:
            if reason == FINISH_REASON_LENGTH and self._spec.may_fill_context:
                outputs[-1] = outputs[-1]._replace(context_full=True)
            self._trace.finish(reason, len(self.token_ids))
            self.end()
        self._request.put(outputs)
        if self.output.is_plain and not scores and self.status is CompletionStatus.RUNNING:
            self._writer = self._request.text_writer(self.output.choice)

    @property
    def _score_from(self) -> int:
        return self._echo.score_from if self._echo else 0

    def _log(self) -> FilteringBoundLogger:
        return log.bind(request_id=self.request_id, trace_id=tracing.trace_id(self._trace.request_span))
