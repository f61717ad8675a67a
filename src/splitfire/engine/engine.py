"""The step loop: jobs in, tokens out."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import structlog

from splitfire.engine.interfaces import BlockMover, ModelRunner
from splitfire.engine.jobs import Failure, Finish, Handover, Job, Limits, Token, Update
from splitfire.engine.sampling import Sampler
from splitfire.errors import Code, RequestError
from splitfire.kernels.draws import Drawn
from splitfire.scheduling.policy import Policy
from splitfire.scheduling.pool import BlockPool
from splitfire.scheduling.scheduler import Fetch, Scheduler, Step
from splitfire.scheduling.sequence import Block, Sequence
from splitfire.spec.keys import BLOCK_TOKENS, cache_root, chain_start
from splitfire.spec.kv_groups import capacity_tokens

log = structlog.get_logger()

# A call to the store costs more than copying a block, so blocks that nobody waits for leave several at a time.
PUBLISH_BLOCKS = 4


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
    published_blocks: int
    seen_tokens: int  # how many leading tokens have had their KV computed, here or elsewhere
    prompt_tokens_computed: int = 0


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
        self.scheduler = Scheduler(self.pool, policy, max_num_seqs)
        self.counters = Counters()
        self._runner = runner
        self._mover = mover
        self._replies: dict[Sequence, _Reply] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._stopping = False
        self._idle = True
        self._turns = 0

    @property
    def requests(self) -> int:
        return len(self._replies)

    @property
    def queued(self) -> int:
        """Of the requests, those that wait for room."""
        return self.scheduler.queued

    def progress(self) -> int | None:
        """Grows unless the loop or a step is stuck. None while there is nothing to do."""
        return None if self._idle else self._turns + self._runner.progress()

    def post(self, action: Callable[[], None]) -> None:
        """Has the engine's thread do something before its next step."""
        self._inbox.put(action)

    def run(self) -> None:
        """Steps until `stop` is posted."""
        self._idle = False
        while not self._stopping:
            if not self.step() and not self._stopping and self._inbox.empty():
                self._runner.rest()
                self._idle = True
                action = self._inbox.get()
                self._idle = False
                action()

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
        stored_tokens = job.stored_tokens if self._mover else 0
        start = chain_start(self.cache_root, job.cache_namespace)
        sequence = Sequence(list(job.token_ids), start, self.limits.max_kv_tokens(job), stored_tokens)
        sampler = Sampler(job.sampling, job.token_ids, job.prompt_tokens, self.limits.vocab_size)
        final_length = self.limits.final_length(job)
        last = len(job.token_ids) - 1
        seen = last if last >= job.prompt_tokens else min(job.stored_tokens, last)
        self._replies[sequence] = _Reply(client, job, sampler, final_length, stored_tokens // BLOCK_TOKENS, seen)
        client.sequences[job.id] = sequence
        self.scheduler.add(sequence)
        log.debug("job accepted", request_id=job.request_id, tokens=len(job.token_ids), stored_tokens=stored_tokens)

    def pause(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            self.scheduler.pause(sequence)

    def resume(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            self.scheduler.resume(sequence)

    def cancel(self, client: Client, job_id: int) -> None:
        if sequence := client.sequences.get(job_id):
            self._end(sequence, "cancelled")

    def disconnect(self, client: Client) -> None:
        for job_id in list(client.sequences):
            self.cancel(client, job_id)

    def step(self) -> bool:
        """Does what was posted, then one step. False if there was nothing to compute."""
        while not self._inbox.empty():
            self._inbox.get()()
        self._turns += 1
        step = self.scheduler.schedule()
        for sequence in step.preempted:
            self.counters.preemptions += 1
            log.debug("job preempted", request_id=self._replies[sequence].job.request_id)
        for fetch in step.fetches:
            self._fetch(fetch)
        if not step.sequences:
            return False
        draws = [self._replies[sequence].sampler.draw() for sequence in step.sampled]
        drawn = self._runner.submit(step.plan, draws).result()
        self.scheduler.commit(step)
        self._count_prompt_tokens(step)
        self._conclude(step, drawn)
        return True

    def _count_prompt_tokens(self, step: Step) -> None:
        for sequence, start in zip(step.sequences, step.plan.starts, strict=True):
            reply = self._replies[sequence]
            self.counters.tokens_recomputed += max(min(sequence.computed, reply.seen_tokens) - start, 0)
            reply.seen_tokens = max(reply.seen_tokens, sequence.computed)
            if start < reply.job.prompt_tokens:
                tokens = min(sequence.computed, reply.job.prompt_tokens) - start
                reply.prompt_tokens_computed += tokens
                self.counters.prompt_tokens_computed += tokens

    def _conclude(self, step: Step, drawn: list[Drawn]) -> None:
        news: defaultdict[Client, list[Update]] = defaultdict(list)
        ending: dict[Sequence, Token | Failure] = {}
        for sequence, choice in zip(step.sampled, drawn, strict=True):
            reply = self._replies[sequence]
            update = self._accept(sequence, reply, choice)
            news[reply.client].append(update)
            if isinstance(update, Failure) or update.finish or self.limits.hands_over:
                ending[sequence] = update
        # Tokens go out before any copy starts: they are what users wait for, and a handover must not overtake them.
        for client, updates in news.items():
            client.deliver(updates)
        for sequence in step.sequences:
            last = ending.get(sequence)
            if last is None:
                self._publish_new_blocks(sequence)
            elif isinstance(last, Failure):
                self._end(sequence, "failed")
            elif last.finish:
                self._finish(sequence)
            else:
                self._hand_over(sequence)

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

    def _publish_new_blocks(self, sequence: Sequence) -> None:
        reply, full_blocks = self._replies[sequence], sequence.computed // BLOCK_TOKENS
        if full_blocks >= reply.published_blocks + (1 if self.limits.hands_over else PUBLISH_BLOCKS):
            self._publish(sequence.blocks(reply.published_blocks, full_blocks * BLOCK_TOKENS))
            reply.published_blocks = full_blocks

    def _finish(self, sequence: Sequence) -> None:
        # The whole chain: the store takes only what it lacks, and learns that the head is as fresh as the tail.
        self._publish(sequence.blocks(0, sequence.computed - sequence.computed % BLOCK_TOKENS))
        self._end(sequence, "finished")

    def _hand_over(self, sequence: Sequence) -> None:
        reply = self._replies[sequence]
        blocks = sequence.blocks(0, sequence.computed)

        def announce(stored: int) -> None:
            # Straight from the mover's thread: ours may be half a second into the next prompt by now.
            reply.client.deliver([Handover(reply.job.id, sum(block.tokens for block in blocks[:stored]))])

        self._publish(blocks, announce)
        self._end(sequence, "handed over")

    def _end(self, sequence: Sequence, outcome: str) -> None:
        self.scheduler.remove(sequence)
        reply = self._replies.pop(sequence)
        del reply.client.sequences[reply.job.id]
        log.debug("job ended", request_id=reply.job.request_id, outcome=outcome, tokens=len(sequence.token_ids))

    def _publish(self, blocks: list[Block], then: Callable[[int], None] = lambda stored: None) -> None:
        if not (self._mover and blocks):
            then(0)
            return

        def done(stored: int) -> None:
            self.post(partial(self.scheduler.unpin, blocks))
            then(stored)

        self.scheduler.pin(blocks)
        self._mover.publish(blocks, done)

    def _fetch(self, fetch: Fetch) -> None:
        assert self._mover, "without a store, no sequence has stored tokens"
        request_id = self._replies[fetch.sequence].job.request_id

        def done(found: int) -> None:
            self.post(partial(self.scheduler.fetched, fetch, found))
            if found < len(fetch.blocks):
                log.info("computing what the store lacks", request_id=request_id, blocks=len(fetch.blocks) - found)

        self._mover.fetch(fetch.blocks, done)
