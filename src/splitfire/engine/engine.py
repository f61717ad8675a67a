"""The step loop: jobs in, tokens out."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import structlog

from splitfire.engine.interfaces import BlockMover, ModelRunner
from splitfire.engine.jobs import Failure, Job, Limits, PromptScores, Token, Update
from splitfire.engine.policy import Policy
from splitfire.engine.reply import Counters, Reply
from splitfire.engine.scheduler import Scheduler
from splitfire.engine.sequence import Sequence
from splitfire.engine.spec_decode.speculator import Speculator
from splitfire.engine.step import Step
from splitfire.errors import RequestError
from splitfire.grammar.compiler import Grammars
from splitfire.kernels.sampling import Draw, Drawn
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.connector import Copies
from splitfire.kv.keys import BLOCK_TOKENS, cache_root, chain_start
from splitfire.kv.spec import capacity_tokens

if TYPE_CHECKING:
    from splitfire.grammar.matcher import Matcher

log = structlog.get_logger()


@dataclass(eq=False)
class Client:
    """One gateway. `deliver` gets the news of a step; it may be called from any thread, and must not block."""

    deliver: Callable[[list[Update]], None]
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by job id; the engine's own


@dataclass(eq=False)
class _Compiling:
    """Until its grammar is ready, a sequence is paused, whatever its client wants."""

    matcher: Future["Matcher"]
    paused: bool = False


class Engine:
    """One thread owns all of this. Others may read the counters, and get everything else done through `post`."""

    def __init__(
        self,
        runner: ModelRunner,
        policy: Policy,
        max_num_seqs: int,
        mover: BlockMover | None,
        grammars: Grammars | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.cache_root = cache_root(runner.weights_digest, runner.config_digest, runner.kv_dtype, runner.numerics)
        capacity = capacity_tokens(runner.cache_groups, [runner.num_pages], runner.max_model_len)
        self.limits = Limits(runner.vocab_size, runner.max_model_len, capacity, policy.hands_over)
        self.pool = BlockPool(runner.num_pages)
        max_outputs = speculator.max_outputs if speculator else 0
        self.scheduler = Scheduler(self.pool, runner.cache_groups, policy, max_num_seqs, runner.stages, max_outputs)
        self.counters = Counters()
        self._runner = runner
        self._residents = self.scheduler.residents
        self._copies = Copies(self._residents, mover, self.post, policy.hands_over)
        self._flights: deque[tuple[Step, Future[list[Drawn]]]] = deque()
        self._replies: dict[Sequence, Reply] = {}
        self._clients: dict[Sequence, Client] = {}
        self._grammars = grammars
        self._speculator = speculator
        self._compiling: dict[Sequence, _Compiling] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self._idle = False
        self._turns = 0

    @property
    def requests(self) -> int:
        return len(self._replies)

    @property
    def queued(self) -> int:
        """Of the requests, those that wait for room."""
        return len(self._residents.waiting)

    def progress(self) -> int | None:
        """Grows unless the loop or a step is stuck. None while there is nothing to do."""
        return None if self._idle else self._turns + self._runner.progress()

    def post(self, action: Callable[[], None]) -> None:
        """Has the engine's thread do something before its next step."""
        self._inbox.put(action)

    def run(self) -> None:
        """Steps until `stop` is posted."""
        while not self._stopping:
            if not self.step() and not self._stopping and self._inbox.empty():
                if not self._flights:
                    self._runner.rest()
                    self._idle = True
                action = self._inbox.get()
                self._idle = False
                action()
        wait([future for _, future in self._flights])  # or the caller might free memory under them

    def stop(self) -> None:
        self._stopping = True

    def submit(self, client: Client, job: Job) -> None:
        try:
            if job.id in client.sequences:
                self.cancel(client, job.id)  # the error is that id's last update, so neither job can go on
                raise RequestError(f"job id {job.id} is already in use on this stream")
            self.limits.check(job)
            if job.grammar and not self._grammars:
                raise RequestError("this worker takes no constraints")
        except RequestError as error:
            log.warning("job refused", request_id=job.request_id, reason=str(error))
            client.deliver([Failure(job.id, error)])
            return
        sequence = self._sequence_of(job)
        self._replies[sequence] = reply = Reply(job, sequence, self.limits, self.counters)
        self._clients[sequence] = client
        client.sequences[job.id] = sequence
        self._residents.add(sequence)
        reply.log.debug("job accepted", tokens=len(job.token_ids), stored_tokens=sequence.stored_tokens)
        if job.grammar and self._grammars:
            self._residents.pause(sequence)
            matcher = self._grammars.start(job.grammar, job.token_ids[job.prompt_tokens :])
            self._compiling[sequence] = _Compiling(matcher)
            matcher.add_done_callback(lambda _: self.post(partial(self._compiled, sequence)))

    def pause(self, client: Client, job_id: int) -> None:
        self._set_paused(client.sequences.get(job_id), True)

    def resume(self, client: Client, job_id: int) -> None:
        self._set_paused(client.sequences.get(job_id), False)

    def cancel(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            if sequence.tables:  # a stop string ends a reply this way, and its next turn will want the blocks
                self._copies.publish_full(self._replies[sequence])
            self._end(sequence, "cancelled")

    def disconnect(self, client: Client) -> None:
        for job_id in list(client.sequences):
            self.cancel(client, job_id)

    def step(self) -> bool:
        """Does what was posted, which includes concluding the steps that have ended. Then starts one, if it can."""
        while not self._inbox.empty():
            self._inbox.get()()
        if not self._flights:
            self._turns += 1
        elif len(self._flights) == self._runner.stages:
            return False
        step = self.scheduler.schedule()
        for sequence in step.preempted:
            self._replies[sequence].count_preemption()
            self._stop_drafting(sequence)
        for fetch in step.fetches:
            self._copies.fetch(self._replies[fetch.sequence], fetch)
        if not step.sequences:
            return False
        draws: list[Draw] = []
        for sequence, outputs in zip(step.sequences, step.outputs, strict=True):
            reply = self._replies[sequence]
            if not reply.trace.computing:
                reply.trace.compute()
            if outputs:
                draws += reply.draws(sequence.scheduled, outputs)
        busy_s = self._runner.busy_s
        future = self._runner.submit(step.plan, draws)
        if self._speculator:
            self._speculator.measure(step.plan, (self._runner.busy_s - busy_s) * self._runner.stages)
        if not self._flights and future.done():
            self._conclude(step, future.result())
        else:
            self._flights.append((step, future))
            future.add_done_callback(lambda _: self.post(self._collect))
        return True

    def _sequence_of(self, job: Job) -> Sequence:
        # Without a reply, the prompt's last token is only scored, by the logits of the one before it.
        token_ids = job.token_ids[:-1] if job.only_scores else list(job.token_ids)
        stored = job.stored_tokens if self._copies.has_store else 0
        scoring_from = job.score_from - 1 if job.score_from else None
        if scoring_from is not None:
            stored = min(stored, scoring_from - scoring_from % BLOCK_TOKENS)
        start, max_kv_tokens = chain_start(self.cache_root, job.cache_namespace), self.limits.max_kv_tokens(job)
        return Sequence(token_ids, start, max_kv_tokens, stored, stored // BLOCK_TOKENS, job.alone, scoring_from)

    def _set_paused(self, sequence: Sequence | None, paused: bool) -> None:
        if sequence is None:
            return
        if compiling := self._compiling.get(sequence):
            compiling.paused = paused
        elif paused:
            self._residents.pause(sequence)
            self._stop_drafting(sequence)
        else:
            self._residents.resume(sequence)

    def _compiled(self, sequence: Sequence) -> None:
        if not (compiling := self._compiling.pop(sequence, None)):  # it has been cancelled
            return
        reply = self._replies[sequence]
        try:
            reply.matcher = compiling.matcher.result()
        except RequestError as error:
            reply.log.warning("constraint failed")  # its cause may quote the request
            self._clients[sequence].deliver([Failure(reply.job.id, error)])
            self._end(sequence, "failed")
        else:
            self._set_paused(sequence, compiling.paused)

    def _collect(self) -> None:
        while self._flights and self._flights[0][1].done():
            step, future = self._flights.popleft()
            self._conclude(step, future.result())

    def _conclude(self, step: Step, drawn: list[Drawn]) -> None:
        """A sequence that has lost its pages since the step began gets nothing from it, and draws the same again."""
        self._turns += 1
        self.scheduler.commit(step)
        news: defaultdict[Client, list[Update]] = defaultdict(list)
        outcomes: list[tuple[Reply, PromptScores | Token | Failure | None]] = []
        row = 0
        runs = zip(step.sequences, step.plan.starts, step.outputs, step.plan.drafts, strict=True)
        for sequence, start, outputs, drafts in runs:
            row += outputs
            if not sequence.tables:
                continue
            reply, update = self._replies[sequence], None
            reply.count_run(start)
            if outputs:
                updates = reply.accept(drawn[row - outputs : row])
                news[self._clients[sequence]] += updates
                update = updates[-1]
                if drafts and isinstance(update, Token):
                    self._residents.confirm(sequence)
            outcomes.append((reply, update))
        # Tokens go out before any copy starts: they are what users wait for, and a handover must not overtake them.
        for client, own_news in news.items():
            client.deliver(own_news)
        for reply, update in outcomes:
            if isinstance(update, Failure):
                self._end(reply.sequence, "failed")
            elif update and update.finish:
                self._copies.publish_full(reply)
                self._end(reply.sequence, "finished")
            elif isinstance(update, Token) and self.limits.hands_over:
                self._copies.hand_over(reply, self._clients[reply.sequence].deliver)
                self._end(reply.sequence, "handed over")
            else:
                self._copies.publish_new(reply)
        if self._speculator:
            going = [reply for reply, update in outcomes if isinstance(update, Token) and reply.sequence.tables]
            self._speculator.draft(going)

    def _stop_drafting(self, sequence: Sequence) -> None:
        if self._speculator:
            self._speculator.forget(self._replies[sequence])

    def _end(self, sequence: Sequence, outcome: str) -> None:
        self._residents.remove(sequence)
        self._stop_drafting(sequence)
        if compiling := self._compiling.pop(sequence, None):
            compiling.matcher.cancel()
        reply = self._replies.pop(sequence)
        del self._clients.pop(sequence).sequences[reply.job.id]
        reply.end(outcome)
