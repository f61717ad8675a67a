"""One reply, from worker to worker and from tokens to text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import structlog

from splitfire.errors import Code, RequestError
from splitfire.services.gateway.fleet import Fleet
from splitfire.services.gateway.link import WorkerLink
from splitfire.services.gateway.request import Delta
from splitfire.spec.keys import blocks_for
from splitfire.text.detokenizer import Detokenizer
from splitfire.text.stops import StopMatcher
from splitfire.v1.sampling_pb2 import FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, FinishReason, Sampling
from splitfire.v1.worker_pb2 import Job, JobUpdate, TokenScores

log = structlog.get_logger()

# Bounded, or a job that kills its worker would go on to kill them all.
MAX_MOVES = 2
_CODES = {code.value: code for code in Code}


class Sink(Protocol):
    request_id: str
    paused: bool

    def put(self, delta: Delta) -> None: ...

    def fail(self, error: Exception) -> None: ...


@dataclass(frozen=True)
class ReplyPlan:
    choice: int
    prompt_ids: Sequence[int]
    sampling: Sampling
    stops: Sequence[str]
    cache_namespace: bytes
    stored_tokens: int


class Reply:
    """Holds the reply's whole state, so that any worker can take it up at any token."""

    def __init__(self, plan: ReplyPlan, detokenizer: Detokenizer, fleet: Fleet, sink: Sink) -> None:
        self.request_id = sink.request_id
        self.token_ids: list[int] = []
        self.cached_tokens = 0
        self._plan = plan
        self._detokenizer = detokenizer
        self._stops = StopMatcher(plan.stops) if plan.stops else None
        self._fleet = fleet
        self._sink = sink
        self._stored_tokens = plan.stored_tokens
        self._chars = 0
        self._moves = 0
        self._link: WorkerLink | None = None
        self._job_id = 0
        self._in_backlog = False
        self._ended = False

    def submit(self) -> None:
        prompt_tokens = len(self._plan.prompt_ids)
        # Once it has a token, a job belongs on a decode worker.
        uncached_tokens = 0 if self.token_ids else prompt_tokens - self._stored_tokens
        link = self._fleet.choose(prompt_tokens, prompt_tokens + self._plan.sampling.max_tokens, uncached_tokens)
        if link.role == "prefill":
            self._in_backlog = True
            if not self._fleet.backlog.enter(self, blocks_for(prompt_tokens)):
                return
        self._link, self._job_id = link, link.submit(self)
        if self._sink.paused:
            self.set_paused(True)

    def on_room(self) -> None:
        self._resubmit()

    def set_paused(self, paused: bool) -> None:
        if self._link:
            self._link.set_paused(self._job_id, paused)
            if paused:  # or a client that does not read would hold up everyone's prompts
                self._leave_backlog()

    def end(self) -> None:
        """Cancels the job, if it is still running."""
        self._ended = True
        if self._link:
            self._link.cancel(self._job_id)
        self._leave_backlog()

    def fail(self, error: RequestError) -> None:
        self._sink.fail(error)

    def write_job(self, job: Job) -> None:
        job.request_id = self.request_id
        job.token_ids.extend(self._plan.prompt_ids)
        job.token_ids.extend(self.token_ids)
        job.prompt_tokens = len(self._plan.prompt_ids)
        job.sampling.CopyFrom(self._plan.sampling)
        job.cache_namespace = self._plan.cache_namespace
        job.stored_tokens = self._stored_tokens

    def on_update(self, update: JobUpdate) -> None:
        if self._in_backlog and self._link and self._link.role == "decode":
            self._leave_backlog()
        if not self.token_ids:
            self.cached_tokens = update.cached_tokens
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
            self._stored_tokens = update.handover.stored_tokens
            self._resubmit()
        elif update.HasField("error"):
            self.fail(RequestError(update.error.message, _CODES.get(update.error.code, Code.INTERNAL)))

    def on_lost(self) -> None:
        self._link = None
        self._leave_backlog()
        if self._ended:  # another reply of the request has just failed it
            return
        self._moves += 1
        if self._moves > MAX_MOVES:
            self.fail(RequestError(f"{self._moves} workers were lost while they ran this request", Code.UNAVAILABLE))
            return
        log.warning("worker lost under a request", request_id=self.request_id, tokens=len(self.token_ids))
        self._resubmit()

    def _leave_backlog(self) -> None:
        if self._in_backlog:
            self._in_backlog = False
            self._fleet.backlog.leave(self)

    def _resubmit(self) -> None:
        try:
            self.submit()
        except RequestError as error:
            self.fail(error)

    def _emit(self, token_id: int | None, scores: TokenScores | None, reason: FinishReason.ValueType) -> None:
        text = ""
        if token_id is not None:
            self.token_ids.append(token_id)
            if reason != FINISH_REASON_STOP:  # an end token counts, but is no part of the text
                text = self._detokenizer.push(token_id)
        if reason:
            text += self._detokenizer.flush()
        offset = self._chars
        self._chars += len(text)
        if stops := self._stops:
            text = stops.push(text)
            if stops.stopped:
                reason = FINISH_REASON_STOP
            elif reason:
                text += stops.flush()
        if reason:
            self.end()
        self._sink.put(Delta(self._plan.choice, token_id, text, offset, scores, reason))
