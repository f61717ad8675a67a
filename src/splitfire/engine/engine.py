"""The step loop: jobs in, tokens out."""

from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import SimpleQueue

import structlog

from splitfire.engine.copies import Copies
from splitfire.engine.interfaces import BlockMover, ModelRunner
from splitfire.engine.jobs import Failure, Finish, Handover, Job, Limits, Token, Update
from splitfire.engine.sampling import Sampler
from splitfire.errors import Code, RequestError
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


@dataclass(slots=True)
class _Reply:
    client: Client
    job: Job
    sampler: Sampler
    final_length: int
    seen_tokens: int  # how many leading tokens have had their KV computed, here or elsewhere
    prompt_tokens_computed: int = 0

    def announce_handover(self, stored_tokens: int) -> None:
        self.client.deliver([Handover(self.job.id, stored_tokens)])


@dataclass
class Counters:
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    tokens_recomputed: int = 0  # whose KV had been computed before, here or elsewhere
    preemptions: int = 0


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
        self._replies: dict[Sequence, _Reply] = {}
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
        sampler = Sampler(job.sampling, job.token_ids, job.prompt_tokens, self.limits.vocab_size)
        final_length = self.limits.final_length(job)
        last = len(job.token_ids) - 1
        seen = last if last >= job.prompt_tokens else min(job.stored_tokens, last)
        self._replies[sequence] = _Reply(client, job, sampler, final_length, seen)
        client.sequences[job.id] = sequence
        self._residents.add(sequence)
        log.debug("job accepted", request_id=job.request_id, tokens=len(job.token_ids), stored_tokens=stored_tokens)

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
            self.counters.preemptions += 1
            log.debug("job preempted", request_id=self._replies[sequence].job.request_id)
        for fetch in step.fetches:
            self._copies.fetch(fetch, self._replies[fetch.sequence].job.request_id)
        if not step.sequences:
            return False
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
        running = []
        for sequence, start in zip(step.sequences, step.plan.starts, strict=True):
            if sequence.tables:
                running.append(sequence)
                self._count(self._replies[sequence], start, sequence.computed)
        news: defaultdict[Client, list[Update]] = defaultdict(list)
        ending: dict[Sequence, Token | Failure] = {}
        for sequence, choice in zip(step.sampled, drawn, strict=True):
            if sequence.tables:
                reply = self._replies[sequence]
                update = self._accept(sequence, reply, choice)
                news[reply.client].append(update)
                if isinstance(update, Failure) or update.finish or self.limits.hands_over:
                    ending[sequence] = update
        # Tokens go out before any copy starts: they are what users wait for, and a handover must not overtake them.
        for client, updates in news.items():
            client.deliver(updates)
        for sequence in running:
            last = ending.get(sequence)
            if last is None:
                self._copies.publish_new(sequence)
            elif isinstance(last, Failure):
                self._end(sequence, "failed")
            elif last.finish:
                self._copies.publish_full(sequence)
                self._end(sequence, "finished")
            else:
                self._copies.hand_over(sequence, self._replies[sequence].announce_handover)
                self._end(sequence, "handed over")

    def _count(self, reply: _Reply, start: int, end: int) -> None:
        if start < reply.seen_tokens:
            self.counters.tokens_recomputed += min(end, reply.seen_tokens) - start
        if end > reply.seen_tokens:
            reply.seen_tokens = end
        if start < reply.job.prompt_tokens:
            tokens = min(end, reply.job.prompt_tokens) - start
            reply.prompt_tokens_computed += tokens
            self.counters.prompt_tokens_computed += tokens

    def _accept(self, sequence: Sequence, reply: _Reply, drawn: Drawn) -> Token | Failure:
        job = reply.job
        if drawn.token_id < 0:
            log.error("logits are not finite", request_id=job.request_id, position=len(sequence.token_ids))
            return Failure(job.id, RequestError("the model's logits are not finite", Code.INTERNAL))
        is_first = len(sequence.token_ids) == len(job.token_ids)
        cached_tokens = max(job.prompt_tokens - reply.prompt_tokens_computed, 0) if is_first else None
        sequence.token_ids.append(drawn.token_id)
        reply.sampler.accept(drawn.token_id)
        self.counters.tokens_generated += 1
        finish = None
        if drawn.token_id in job.stop_token_ids:
            finish = Finish.STOP
        elif len(sequence.token_ids) >= reply.final_length:
            finish = Finish.LENGTH
        return Token(job.id, drawn, job.sampling.logprobs is not None, cached_tokens, finish)

    def _end(self, sequence: Sequence, outcome: str) -> None:
        self._residents.remove(sequence)
        reply = self._replies.pop(sequence)
        del reply.client.sequences[reply.job.id]
        log.debug("job ended", request_id=reply.job.request_id, outcome=outcome, tokens=len(sequence.token_ids))
