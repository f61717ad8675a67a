"""Decides what each step computes. There are no phases: a step spends its tokens on whatever lacks KV.

Three rules carry the rest:

- The older sequence comes first, in admission and in each step, and the youngest is the one preempted.
- A sequence is admitted with pages for all the tokens that it has, so that a prompt never stalls half way.
- A page has one writer at a time, and none once it is filled. Sequences with a common prefix hold the same pages
  from the start; whichever gets to a page first computes or fetches it, and the others step over it afterwards.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from splitfire.scheduling.plan import StepPlan
from splitfire.scheduling.policy import Policy
from splitfire.scheduling.pool import BlockPool
from splitfire.scheduling.sequence import Block, Sequence
from splitfire.spec.keys import BLOCK_TOKENS, blocks_for

_by_age = attrgetter("arrival")


@dataclass(frozen=True, slots=True)
class Fetch:
    """Blocks to read from the store. Their pages are pinned until `Scheduler.fetched`."""

    sequence: Sequence
    blocks: list[Block]


@dataclass(frozen=True, slots=True)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # those of the plan, in its order
    sampled: list[Sequence] = field(default_factory=list)  # one for each of the plan's output rows
    fetches: list[Fetch] = field(default_factory=list)  # to start beside the step
    preempted: list[Sequence] = field(default_factory=list)

    def add(self, sequence: Sequence, tokens: int) -> None:
        plan, start = self.plan, sequence.computed
        plan.token_ids.extend(sequence.token_ids[start : start + tokens])
        plan.starts.append(start)
        plan.lengths.append(tokens)
        pages = sequence.pages[: blocks_for(start + tokens)]
        plan.page_ids.extend(pages)
        plan.page_counts.append(len(pages))
        self.sequences.append(sequence)
        if tokens == sequence.pending:
            plan.output_rows.append(len(plan.token_ids) - 1)
            self.sampled.append(sequence)


class Scheduler:
    """Call `schedule`, run the plan, call `commit`, then give each sampled sequence its next token or remove it.

    An empty plan stays empty until a sequence is added, resumed or removed, or a copy ends.
    """

    def __init__(self, pool: BlockPool, policy: Policy, max_num_seqs: int) -> None:
        # With no more sequences than tokens, those that decode can never leave a prompt without any.
        self.max_num_seqs = min(max_num_seqs, policy.step_tokens)
        self._pool = pool
        self._policy = policy
        self._arrivals = count()
        self._waiting: list[Sequence] = []  # oldest first
        self._running: list[Sequence] = []  # oldest first
        self._paused: set[Sequence] = set()
        self._incoming: set[int] = set()  # pages that a fetch is writing to
        self._no_room_for: Sequence | None = None  # not worth another look until a page is released
        self._rested = True  # the last plan was empty

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the pool can hold its `max_kv_tokens`."""
        sequence.arrival = next(self._arrivals)
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self._stop(sequence)
        elif sequence in self._paused:
            self._paused.remove(sequence)
        else:
            self._waiting.remove(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Its full blocks go to the cache, where it finds them again unless others needed the room."""
        self.remove(sequence)
        self._paused.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self._paused:
            self._paused.remove(sequence)
            insort(self._waiting, sequence, key=_by_age)

    def schedule(self) -> Step:
        step = Step()
        self._grow(step)
        self._admit()
        prompts = []
        for sequence in self._running:
            if sequence.pending > 1:
                self._skip_filled(sequence)
            if sequence.pending > 1:
                self._start_fetch(sequence, step)
                prompts.append(sequence)
            elif len(sequence.pages) * BLOCK_TOKENS > sequence.computed:
                step.add(sequence, 1)
        if prompts:
            self._add_prompts(prompts, step)
        self._rested = not step.sequences
        return step

    def commit(self, step: Step) -> None:
        for sequence, tokens in zip(step.sequences, step.plan.lengths, strict=True):
            self._advance(sequence, sequence.computed + tokens)

    def fetched(self, fetch: Fetch, found: int) -> None:
        """The first `found` blocks are in their pages. The sequence computes the rest."""
        sequence = fetch.sequence
        if sequence.fetching is fetch.blocks:  # else it has lost its pages since
            sequence.fetching = None
            start = sequence.computed - sequence.computed % BLOCK_TOKENS
            end = start + sum(block.tokens for block in fetch.blocks[:found])
            self._advance(sequence, max(sequence.computed, min(end, len(sequence.token_ids) - 1)))
            if found < len(fetch.blocks):
                sequence.stored_tokens = 0
        self._incoming.difference_update(block.page for block in fetch.blocks)
        self.unpin(fetch.blocks)

    def pin(self, blocks: list[Block]) -> None:
        self._pool.pin([block.page for block in blocks])

    def unpin(self, blocks: list[Block]) -> None:
        self._pool.unpin([block.page for block in blocks])
        self._no_room_for = None

    def _grow(self, step: Step) -> None:
        """Finds a page for each token that starts a block. If a copy is about to free one, the token waits for it."""
        for sequence in self._running:  # preemption shortens the list, from the end that is still to come
            if len(sequence.pages) * BLOCK_TOKENS >= len(sequence.token_ids):
                continue
            while sequence.pages and not self._pool.free and not self._pool.draining:
                youngest = self._running[-1]
                self._stop(youngest)
                insort(self._waiting, youngest, key=_by_age)
                step.preempted.append(youngest)
            if sequence.pages and self._pool.free:
                sequence.pages.append(self._pool.allocate())

    def _admit(self) -> None:
        """Strictly in order, so that small sequences cannot starve a large one."""
        while self._waiting and len(self._running) < self.max_num_seqs and self._waiting[0] is not self._no_room_for:
            sequence = self._waiting[0]
            keys = [sequence.key(index) for index in range(sequence.shareable_blocks)]
            if self._pool.cost(keys) + 1 + self._headroom(sequence, len(keys) + 1) > self._pool.free:
                self._no_room_for = sequence
                return
            sequence.pages = [*self._pool.acquire(keys), self._pool.allocate()]
            insort(self._running, self._waiting.pop(0), key=_by_age)

    def _headroom(self, newcomer: Sequence, its_pages: int) -> int:
        """A spare page for each sequence that may want one, or the newcomer would be preempted within a block."""
        growing = sum(blocks_for(sequence.max_kv_tokens) > len(sequence.pages) for sequence in self._running)
        return growing + (blocks_for(newcomer.max_kv_tokens) > its_pages) if self._running else 0

    def _skip_filled(self, sequence: Sequence) -> None:
        index = sequence.computed // BLOCK_TOKENS
        while self._pool.is_filled(sequence.pages[index]):  # ends at the last page, which is its own to fill
            index += 1
            sequence.computed = index * BLOCK_TOKENS

    def _start_fetch(self, sequence: Sequence, step: Step) -> None:
        if sequence.computed >= sequence.stored_tokens:
            return
        end = self._writable_end(sequence, sequence.stored_tokens, self._incoming)
        if end > sequence.computed:
            sequence.fetching = blocks = sequence.blocks(sequence.computed // BLOCK_TOKENS, end)
            self.pin(blocks)
            self._incoming.update(block.page for block in blocks)
            step.fetches.append(Fetch(sequence, blocks))

    def _add_prompts(self, prompts: list[Sequence], step: Step) -> None:
        policy = self._policy
        budget = policy.opening_tokens if self._rested else policy.step_tokens
        if step.sequences:
            budget = min(policy.step_tokens - len(step.sequences), policy.prompt_tokens_beside_decoding)
        taken = set(self._incoming)
        for sequence in prompts:
            start = sequence.computed
            end = self._writable_end(sequence, start + min(budget, policy.chunk_tokens, sequence.pending), taken)
            if end > start:
                step.add(sequence, end - start)
                taken.update(sequence.pages[start // BLOCK_TOKENS : blocks_for(end)])
                budget -= end - start
            if end - start == policy.chunk_tokens:
                return  # long prompts take turns: side by side, each would finish as late as the last

    def _writable_end(self, sequence: Sequence, end: int, taken: set[int]) -> int:
        """Cuts the run of tokens that ends at `end` short of the first page that is filled or has a writer."""
        for index in range(sequence.computed // BLOCK_TOKENS, blocks_for(end)):
            page = sequence.pages[index]
            if page in taken or self._pool.is_filled(page):
                return index * BLOCK_TOKENS
        return end

    def _advance(self, sequence: Sequence, computed: int) -> None:
        for index in range(sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS):
            self._pool.fill(sequence.pages[index], sequence.key(index))
        sequence.computed = computed

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.fetching = [], 0, None
        self._no_room_for = None
