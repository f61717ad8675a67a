"""One reply, from worker to worker."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import structlog
from structlog.typing import FilteringBoundLogger

from splitfire.errors import Code, RequestError
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.services.gateway.blame import GUILTY_DEATHS, Blame
from splitfire.services.gateway.echo import Echo
from splitfire.services.gateway.link import Loss, WorkerLink
from splitfire.services.gateway.output import CompletionOutput, OutputProcessor
from splitfire.services.gateway.reply_plan import ReplyPlan
from splitfire.services.gateway.routing.estimate import Mark, marks_of
from splitfire.services.gateway.routing.router import Booking
from splitfire.services.gateway.traces import ReplyTrace
from splitfire.services.gateway.workers import WorkerPool
from splitfire.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED, FinishReason
from splitfire.v1.worker_pb2 import Job, JobUpdate, TokenScores

log: FilteringBoundLogger = structlog.get_logger()

_CODES = {code.value: code for code in Code}


class Sink(Protocol):
    request_id: str
    paused: bool

    def put(self, delta: CompletionOutput) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Completion:
    """Holds the reply's whole state, so that any worker can take it up at any token."""

    def __init__(
        self,
        plan: ReplyPlan,
        text: OutputProcessor,
        echo: Echo | None,
        fleet: WorkerPool,
        sink: Sink,
        trace: ReplyTrace,
    ) -> None:
        self.request_id = sink.request_id
        self.token_ids = array("i")
        self.cached_tokens = 0
        self._plan = plan
        self._text = text
        self._echo = echo
        self._fleet = fleet
        self._sink = sink
        self._trace = trace
        self._stored_tokens = plan.prefix.stored_tokens
        self._link: WorkerLink | None = None
        self._job_id = 0
        self._booking: Booking[WorkerLink] | None = None
        self._running = False  # the worker that has it has sent a token
        self._moved = False
        self._alone = False  # the worker has said that it runs it so
        self._blame: Blame | None = None
        self._looking_up: asyncio.Task[None] | None = None  # the loop keeps only a weak reference
        self._handover_keys: list[bytes] = []  # the prompt's, while it awaits a snapshot within its last block
        self._in_backlog = False
        self._ended = False

    @property
    def queued(self) -> bool:
        return not (self._running or self._ended)

    @property
    def _score_from(self) -> int:
        return self._echo.score_from if self._echo else 0

    def start(self) -> None:
        if self._echo:
            self._sink.put(self._echo.opening())
        if self._plan.sampling.max_tokens or self._score_from:
            self.submit()
        else:
            self._emit(None, None, FINISH_REASON_LENGTH)

    def submit(self) -> None:
        """Gives it to a worker, or has it wait for one."""
        fleet, prompt_tokens = self._fleet, len(self._plan.prompt_ids)
        total_tokens = prompt_tokens + self._plan.sampling.max_tokens
        self._leave_worker()
        demand = self._plan.demand(len(self.token_ids), self._likely_stored_tokens(), fleet.snapshot_tokens)
        # Once it has a token, a job belongs on a decode worker.
        link = fleet.choose(demand, total_tokens, may_prefill=not self.token_ids, scored=bool(self._score_from))
        if link is None:
            self._trace.wait()
            fleet.waiting.enter(self, has_worker=fleet.can_decode(total_tokens))
            self._leave_backlog()
            return
        fleet.waiting.leave(self)
        if link.role == "prefill":
            demand = replace(demand, held_tokens=0)
            self._in_backlog = True
            if not fleet.backlog.enter(self, fleet.transfer_bytes(prompt_tokens, self._plan.prefix)):
                self._trace.wait()
                return
        if self._blame:
            self._blame.acquit(fleet.living_workers())
        self._trace.send(link.role, link.address)
        self._booking = link.router.book(link, demand)
        self._link, self._job_id = link, link.submit(self)
        if self._sink.paused:
            self.set_paused(True)
        elif link.role == "decode" and not self.token_ids:
            self._leave_backlog()

    # What the backlog and the waiting room each call when it should be placed again.
    on_room = retry = submit

    def on_declined(self) -> None:
        if booking := self._booking:
            booking.router.retract(booking)
        self.submit()

    def set_paused(self, paused: bool) -> None:
        if self._link:
            self._link.set_paused(self._job_id, paused)
            if paused:
                self._alone = False
                self._leave_backlog()  # or a client that does not read would hold up everyone's prompts

    def end(self) -> None:
        """Cancels the job, if it is still running."""
        self._ended = True
        self._text.close()
        self._trace.end()
        if self._link:
            self._link.cancel(self._job_id)
        self._end_booking(self._leave_blocks() if self._running and self._booking else ())
        self._fleet.waiting.leave(self)
        self._leave_backlog()
        self._end_handover()

    def fail(self, error: RequestError) -> None:
        self._sink.fail(error)

    def write_job(self, job: Job) -> None:
        self._plan.write_job(job, self.token_ids)
        job.request_id, job.score_from = self.request_id, self._score_from
        job.stored_tokens = self._likely_stored_tokens()
        job.traceparent = self._trace.place.traceparent
        job.alone = self._blame is not None and self._blame.suspect

    def on_alone(self) -> None:
        self._alone = not self._sink.paused

    def on_token(self, token_id: int) -> None:
        self._emit(token_id, None, FINISH_REASON_UNSPECIFIED)

    def on_update(self, update: JobUpdate) -> None:
        if self._echo and update.prompt_scores:
            self._sink.put(self._echo.push(update.prompt_scores))
            if update.finish_reason:  # it has no first token to be counted at
                self._fleet.counters.prompt_tokens += len(self._plan.prompt_ids)
        if not self._running and update.token_ids:
            self._on_first_token(update)
        token_ids, scores, finish_reason = update.token_ids, update.scores, update.finish_reason
        last = len(token_ids) - 1
        for at in range(last + 1):
            reason = finish_reason if at == last else FINISH_REASON_UNSPECIFIED
            self._emit(token_ids[at], scores[at] if scores else None, reason)
            if self._ended:
                return
        if finish_reason:
            self._emit(None, None, finish_reason)
        elif update.HasField("handover"):
            self._hand_over(update.handover.stored_tokens)
        elif update.HasField("error"):
            self.fail(RequestError(update.error.message, _CODES.get(update.error.code, Code.INTERNAL)))

    def on_lost(self, loss: Loss | None) -> None:
        alone = self._alone
        self._leave_worker()
        self._leave_backlog()
        self._end_handover()
        if self._ended:  # another reply of the request has just failed it
            return
        self._moved = True
        self._fleet.counters.failovers += 1
        self._trace.lose(len(self.token_ids))
        self._log().warning("worker lost under a request", tokens=len(self.token_ids))
        if loss:
            blame = self._blame = self._blame or Blame()
            blame.acquit(self._fleet.living_workers())
            blame.record(loss, alone)
            if blame.suspect:
                self._looking_up = asyncio.create_task(self._judge(blame))
                return
        if self._fleet.snapshots:
            self._looking_up = asyncio.create_task(self._resume())
        else:
            self.submit()

    def _hand_over(self, stored_tokens: int) -> None:
        self._stored_tokens = stored_tokens
        if snapshots := self._fleet.snapshots:
            if not stored_tokens:  # an earlier snapshot may still spare decode most of the prompt
                self._leave_worker()
                self._looking_up = asyncio.create_task(self._resume())
                return
            if stored_tokens % BLOCK_TOKENS:
                self._handover_keys = self._plan.prefix.keys_with_partial(self._plan.prompt_ids)
                snapshots.begin_handover(self._handover_keys)
        self.submit()

    def _end_handover(self) -> None:
        if self._handover_keys and self._fleet.snapshots:
            self._fleet.snapshots.end_handover(self._handover_keys)
            self._handover_keys = []

    async def _resume(self) -> None:
        """Submits it again, from the last snapshot that the store has."""
        await self._look_up_again()
        self._looking_up = None
        if not self._ended:
            self.submit()

    async def _look_up_again(self) -> int:
        """Returns how many of its tokens so far the store has. With recurrent state, its next job starts there."""
        plan = self._plan
        if not self._fleet.snapshots:
            return (await self._fleet.look_up(plan.cache_namespace, [*plan.prompt_ids, *self.token_ids])).stored_tokens
        # The last token is always computed, and so is the one before the next to be scored.
        skippable = (self._score_from or len(plan.prompt_ids) + len(self.token_ids)) - 1
        chain = plan.prefix.keys_with(plan.prompt_ids, self.token_ids)[: skippable // BLOCK_TOKENS]
        self._stored_tokens = await self._fleet.prefixes.resume_position(chain)
        return self._stored_tokens

    async def _judge(self, blame: Blame) -> None:
        blame.note_stored(await self._look_up_again())
        self._looking_up = None
        if self._ended:
            return
        if not blame.guilty:
            self.submit()
            return
        self._log().error(
            "request blamed for the deaths of workers", tokens=len(self._plan.prompt_ids) + len(self.token_ids)
        )
        message = f"{GUILTY_DEATHS} workers crashed or hung while they ran only this request, so it is given up"
        self.fail(RequestError(message, Code.INTERNAL))

    def _on_first_token(self, update: JobUpdate) -> None:
        """From the worker that has it now."""
        self._running, self._alone, self._blame = True, False, None
        self._trace.first_token()
        if booking := self._booking:
            booking.router.start(booking)
        if not self.token_ids:
            self.cached_tokens = update.cached_tokens
            self._fleet.counters.prompt_tokens += len(self._plan.prompt_ids)
            self._fleet.counters.prompt_tokens_cached += update.cached_tokens
        if self._link and self._link.role == "decode":
            self._leave_backlog()
            self._end_handover()

    def _leave_blocks(self) -> list[Mark]:
        """Those that stay on its worker, which also publishes them. The last token has no KV."""
        keys = self._plan.prefix.keys_with(self._plan.prompt_ids, self.token_ids[:-1])
        known_tokens = self._stored_tokens
        if self._fleet.snapshots:  # the prompt's may follow its hand-over; none is taken within what was cached
            known_tokens = max(self._plan.prefix.stored_tokens, self.cached_tokens)
        for end in () if self._sink.paused else (*self._plan.prefix.snapshot_positions, len(keys) * BLOCK_TOKENS):
            if end > known_tokens:
                self._fleet.expect_stored(keys[: end // BLOCK_TOKENS])
        return marks_of(keys)

    def _end_booking(self, marks: Sequence[Mark] = ()) -> None:
        if booking := self._booking:
            self._booking = None
            booking.router.end(booking, marks)

    def _likely_stored_tokens(self) -> int:
        """After a move, any full block may be there. The worker's read finds out sooner than a look-up would.

        Snapshots of recurrent state are too few to be guessed at, so those are always looked up.
        """
        if not self._fleet.has_store():
            return 0
        if self._fleet.snapshots:
            return 0 if 0 < self._score_from <= self._stored_tokens else self._stored_tokens
        if self._score_from:  # what is yet to be scored is computed, stored or not
            return self._score_from - 1
        if not self._moved:
            return self._stored_tokens
        computed = len(self._plan.prompt_ids) + len(self.token_ids) - 1
        return max(self._stored_tokens, computed - computed % BLOCK_TOKENS)

    def _log(self) -> FilteringBoundLogger:
        return log.bind(request_id=self.request_id, trace_id=self._trace.trace_id)

    def _leave_worker(self) -> None:
        self._end_booking()
        self._link, self._running, self._alone = None, False, False

    def _leave_backlog(self) -> None:
        if self._in_backlog:
            self._in_backlog = False
            self._fleet.backlog.leave(self)

    def _emit(self, token_id: int | None, scores: TokenScores | None, reason: FinishReason.ValueType) -> None:
        if token_id is not None:
            self.token_ids.append(token_id)
        delta = self._text.push(token_id, scores, reason)
        if delta.finish_reason:
            if delta.finish_reason == FINISH_REASON_LENGTH and self._plan.may_fill_context:
                delta = delta._replace(context_full=True)
            self._trace.finish(delta.finish_reason, len(self.token_ids))
            self.end()
        self._sink.put(delta)
