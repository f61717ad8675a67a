"""The step loop: jobs in, tokens out."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import SimpleQueue

import structlog

from splitfire.engine.copies import Copies
from splitfire.engine.interfaces import BlockMover, ModelRunner
from splitfire.engine.jobs import Failure, Job, Limits, Token, Update
from splitfire.engine.reply import Counters, Reply
from splitfire.errors import RequestError
from splitfire.kernels.draws import Drawn
from splitfire.scheduling.policy import Policy
from splitfire.scheduling.pool import BlockPool
from splitfire.scheduling.scheduler import Scheduler
from splitfire.scheduling.sequence import Sequence
from splitfire.scheduling.step import Step
from splitfire.spec.keys import BLOCK_TOKENS, cache_root, chain_start
from splitfire.spec.kv_groups import capacity_tokens

log = structlog.get_logger()


@dataclass(eq=False)
class Client:
    """One gateway. `deliver` gets the news of a step; it may be called from any thread, and must not block."""

    deliver: Callable[[list[Update]], None]
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by job id; the engine's own


class Engine:
    """One thread owns all of this. Others may read the counters, and get everything else done through `post`."""

    def __init__(self, runner: ModelRunner, policy: Policy, max_num_seqs: int, mover: BlockMover | None) -> None:
        self.cache_root = cache_root(runner.weights_digest, runner.config_digest, runner.kv_dtype)
        capacity = capacity_tokens(runner.kv_groups, runner.num_pages, runner.max_model_len)
        self.limits = Limits(runner.vocab_size, runner.max_model_len, capacity, policy.hands_over)
        self.pool = BlockPool(runner.num_pages)
        self.scheduler = Scheduler(self.pool, runner.kv_groups, policy, max_num_seqs, runner.stages)
        self.counters = Counters()
        self._runner = runner
        self._residents = self.scheduler.residents
        self._copies = Copies(self._residents, mover, self.post, policy.hands_over)
        self._flights: deque[tuple[Step, Future[list[Drawn]]]] = deque()
        self._replies: dict[Sequence, Reply] = {}
        self._clients: dict[Sequence, Client] = {}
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
        except RequestError as error:
            log.warning("job refused", request_id=job.request_id, reason=str(error))
            client.deliver([Failure(job.id, error)])
            return
        stored_tokens = job.stored_tokens if self._copies.has_store else 0
        start = chain_start(self.cache_root, job.cache_namespace)
        max_kv_tokens, stored_blocks = self.limits.max_kv_tokens(job), stored_tokens // BLOCK_TOKENS
        sequence = Sequence(list(job.token_ids), start, max_kv_tokens, stored_tokens, stored_blocks, job.alone)
        self._replies[sequence] = reply = Reply(job, sequence, self.limits, self.counters)
        self._clients[sequence] = client
        client.sequences[job.id] = sequence
        self._residents.add(sequence)
        reply.log.debug("job accepted", tokens=len(job.token_ids), stored_tokens=stored_tokens)

    def pause(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            self._residents.pause(sequence)

    def resume(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            self._residents.resume(sequence)

    def cancel(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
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
        for fetch in step.fetches:
            self._copies.fetch(self._replies[fetch.sequence], fetch)
        if not step.sequences:
            return False
        for sequence in step.sequences:
            if not (trace := self._replies[sequence].trace).computing:
                trace.compute()
        future = self._runner.submit(step.plan, [self._replies[sequence].sampler.draw() for sequence in step.sampled])
        if not self._flights and future.done():
            self._conclude(step, future.result())
        else:
            self._flights.append((step, future))
            future.add_done_callback(lambda _: self.post(self._collect))
        return True

    def _collect(self) -> None:
        while self._flights and self._flights[0][1].done():
            step, future = self._flights.popleft()
            self._conclude(step, future.result())

    def _conclude(self, step: Step, drawn: list[Drawn]) -> None:
        """A sequence that has lost its pages since the step began gets nothing from it, and draws the same again."""
        self._turns += 1
        self.scheduler.commit(step)
        news: defaultdict[Client, list[Update]] = defaultdict(list)
        outcomes: list[tuple[Reply, Token | Failure | None]] = []
        choices = dict(zip(step.sampled, drawn, strict=True))
        for sequence, start in zip(step.sequences, step.plan.starts, strict=True):
            if not sequence.tables:
                continue
            reply, update = self._replies[sequence], None
            reply.count_run(start)
            if sequence in choices:
                update = reply.accept(choices[sequence])
                news[self._clients[sequence]].append(update)
            outcomes.append((reply, update))
        # Tokens go out before any copy starts: they are what users wait for, and a handover must not overtake them.
        for client, updates in news.items():
            client.deliver(updates)
        for reply, update in outcomes:
            if isinstance(update, Failure):
                self._end(reply.sequence, "failed")
            elif update and update.finish:
                self._copies.publish_full(reply)
                self._end(reply.sequence, "finished")
            elif update and self.limits.hands_over:
                self._copies.hand_over(reply, self._clients[reply.sequence].deliver)
                self._end(reply.sequence, "handed over")
            else:
                self._copies.publish_new(reply)

    def _end(self, sequence: Sequence, outcome: str) -> None:
        self._residents.remove(sequence)
        reply = self._replies.pop(sequence)
        del self._clients.pop(sequence).sequences[reply.job.id]
        reply.end(outcome)
