"""The gate in front of the engine, for the jobs of all gateways: their number, their deadlines and their trials.

A job on trial is one that a gateway suspects of killing workers. So that a death can be laid on it and on no other, it
starts once every earlier job has had a token, and later jobs are held until it has had its own.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog

from splitfire.engine.engine import Client, Engine
from splitfire.engine.jobs import Failure, Job, PromptScores, Token, Update
from splitfire.errors import Code, RequestError
from splitfire.v1 import worker_pb2
from splitfire.worker.messages import Declined, read_job
from splitfire.worker.output_queue import Outbox

log = structlog.get_logger()

# A worker holds this many jobs for each that it can run, which is more than one gateway sends it by default.
_JOBS_PER_SEQ = 8
MIN_JOBS = 1024
# For the news of a trial to leave the process that the job may be about to kill.
_NOTICE_S = 0.02
_LOAD_REPORT_S = 0.25


@dataclass(eq=False, slots=True)
class _Ticket:
    caller: "Caller"
    job: Job
    paused: bool = False
    expiry: asyncio.TimerHandle | None = None


class Caller:
    """One gateway's stream."""

    def __init__(self, intake: "Intake") -> None:
        loop = asyncio.get_running_loop()

        def deliver(updates: list[Update]) -> None:
            with suppress(RuntimeError):  # the loop is closed: the process is on its way out
                loop.call_soon_threadsafe(intake.pass_on, self, updates)

        def give_up() -> None:
            log.warning("a gateway has stopped reading, so its jobs are dropped", jobs=len(self.tickets))
            intake.disconnect(self)

        self.client = Client(deliver)
        self.outbox = Outbox(give_up)
        self.tickets: dict[int, _Ticket] = {}  # by job id
        self.others = worker_pb2.WorkerLoad()  # as it was last told


class Intake:
    """It lives on the event loop."""

    def __init__(self, engine: Engine, max_num_seqs: int) -> None:
        self.draining = False
        self.jobs = 0
        self._engine = engine
        self._max_jobs = max(MIN_JOBS, _JOBS_PER_SEQ * max_num_seqs)
        self._loop = asyncio.get_running_loop()
        self._callers: set[Caller] = set()
        self._held: dict[_Ticket, None] = {}  # oldest first
        self._unproven: set[_Ticket] = set()  # in the engine, with no token yet
        self._trial: _Ticket | None = None
        self._actions: list[Callable[[], None]] = []
        self._reporting = False

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def in_use(self) -> bool:
        return bool(self._callers)

    def connect(self) -> Caller:
        self._callers.add(caller := Caller(self))
        if not self._reporting:
            self._report_loads()
        return caller

    def disconnect(self, caller: Caller) -> None:
        self._callers.discard(caller)
        caller.outbox.close()
        for ticket in list(caller.tickets.values()):
            self._cancel(ticket)
        self._advance()

    def start_draining(self) -> None:
        self.draining = True
        for caller in self._callers:
            caller.outbox.notify(worker_pb2.RunResponse(draining=True))

    def close(self, error: RequestError | None = None) -> None:
        self.draining = True
        for caller in list(self._callers):
            caller.outbox.close(error)
            self.disconnect(caller)

    def apply(self, caller: Caller, request: worker_pb2.RunRequest) -> None:
        if caller not in self._callers:
            return
        refusals: list[Update] = [refusal for job in request.submit if (refusal := self._accept(caller, job))]
        for job_ids, paused in ((request.pause, True), (request.resume, False)):
            for ticket in filter(None, map(caller.tickets.get, job_ids)):
                self._set_paused(ticket, paused)
        for ticket in filter(None, map(caller.tickets.get, request.cancel)):
            self._cancel(ticket)
        self._advance()
        if refusals:
            caller.outbox.put(refusals)

    def pass_on(self, caller: Caller, updates: list[Update]) -> None:
        """Takes the engine's news."""
        wanted, settled = [], False
        for update in updates:
            if (ticket := caller.tickets.get(update.job_id)) is None:  # cancelled or expired a moment ago
                continue
            wanted.append(update)
            if not isinstance(update, Token | PromptScores) or update.finish:
                self._forget(ticket)
                settled = True
            elif ticket in self._unproven and isinstance(update, Token):
                self._settle(ticket)
                settled = True
        if wanted:
            caller.outbox.put(wanted)
        if settled:
            self._advance()

    def _report_loads(self) -> None:
        """Tells each gateway of the others' jobs, for as long as there are others."""
        loads = {caller: self._load_of(caller) for caller in self._callers}
        totals = [sum(column) for column in zip(*loads.values(), strict=True)]
        for caller, load in loads.items():
            queued, replies, held = (total - own for total, own in zip(totals, load, strict=True))
            others = worker_pb2.WorkerLoad(queued_tokens=queued, replies=replies, held_tokens=held)
            if others != caller.others:
                caller.others = others
                caller.outbox.notify(worker_pb2.RunResponse(others=others))
        self._reporting = len(loads) > 1
        if self._reporting:
            self._loop.call_later(_LOAD_REPORT_S, self._report_loads)

    def _load_of(self, caller: Caller) -> tuple[int, int, int]:
        tickets = [ticket for ticket in caller.tickets.values() if not ticket.paused]
        waiting = [ticket.job for ticket in tickets if ticket in self._unproven or ticket in self._held]
        queued = sum(max(0, len(job.token_ids) - max(0, job.stored_tokens)) for job in waiting)
        if self._engine.limits.hands_over:
            return queued, 0, 0
        return queued, len(tickets), sum(len(ticket.job.token_ids) for ticket in tickets)

    def _accept(self, caller: Caller, message: worker_pb2.Job) -> Failure | None:
        if twin := caller.tickets.get(message.id):
            self._cancel(twin)  # the error is that id's last update, so neither job can go on
            return Failure(message.id, RequestError(f"job id {message.id} is already in use on this stream"))
        if self.draining:
            return Failure(message.id, Declined("the worker is draining", Code.UNAVAILABLE))
        if self.jobs >= self._max_jobs:
            return Failure(message.id, Declined(f"the worker is full, with {self.jobs} jobs", Code.RESOURCE_EXHAUSTED))
        has_deadline = message.HasField("timeout_seconds")
        if has_deadline and not message.timeout_seconds > 0:
            return _expired(message.id)
        ticket = caller.tickets[message.id] = _Ticket(caller, read_job(message))
        self._held[ticket] = None
        self.jobs += 1
        if has_deadline:
            ticket.expiry = self._loop.call_later(message.timeout_seconds, self._expire, ticket)
        return None

    def _set_paused(self, ticket: _Ticket, paused: bool) -> None:
        ticket.paused = paused
        if paused:  # it may stay so for long, and nobody should wait for it
            self._settle(ticket)
        if ticket not in self._held:
            action = self._engine.pause if paused else self._engine.resume
            self._actions.append(partial(action, ticket.caller.client, ticket.job.id))

    def _expire(self, ticket: _Ticket) -> None:
        self._cancel(ticket)
        self._advance()
        ticket.caller.outbox.put([_expired(ticket.job.id)])

    def _cancel(self, ticket: _Ticket) -> None:
        if ticket not in self._held:
            self._actions.append(partial(self._engine.cancel, ticket.caller.client, ticket.job.id))
        self._forget(ticket)

    def _forget(self, ticket: _Ticket) -> None:
        del ticket.caller.tickets[ticket.job.id]
        self.jobs -= 1
        self._held.pop(ticket, None)
        self._settle(ticket)
        if ticket.expiry:
            ticket.expiry.cancel()

    def _settle(self, ticket: _Ticket) -> None:
        self._unproven.discard(ticket)
        if ticket is self._trial:
            self._trial = None

    def _advance(self) -> None:
        """Lets in the jobs that may start. The engine gets all at once, so jobs sent together start together."""
        while self._held and not self._trial:
            ticket = next(iter(self._held))
            if ticket.paused or not ticket.job.alone:
                self._submit(ticket)
            elif self._unproven:
                break
            else:
                self._trial = ticket
                ticket.caller.outbox.notify(worker_pb2.RunResponse(running_alone=[ticket.job.id]))
                self._loop.call_later(_NOTICE_S, self._begin_trial, ticket)
        if self._actions:
            actions, self._actions = self._actions, []
            self._engine.post(partial(_run_all, actions))

    def _begin_trial(self, ticket: _Ticket) -> None:
        if ticket is self._trial and ticket in self._held:
            self._submit(ticket)
            self._advance()

    def _submit(self, ticket: _Ticket) -> None:
        del self._held[ticket]
        self._actions.append(partial(self._engine.submit, ticket.caller.client, ticket.job))
        self._unproven.add(ticket)
        if ticket.paused:
            self._set_paused(ticket, True)


def _run_all(actions: list[Callable[[], None]]) -> None:
    for action in actions:
        action()


def _expired(job_id: int) -> Failure:
    return Failure(job_id, RequestError("the request's deadline has passed", Code.DEADLINE_EXCEEDED))
