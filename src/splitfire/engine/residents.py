"""Decides who has pages: admission, growth, preemption, and what to fetch into them.

- The older sequence comes first, and the youngest is the one preempted. The oldest can therefore always finish.
- A sequence is admitted with all the pages that its tokens need, so that a prompt never stalls half way.
- A page that a step or a copy in flight touches stays held, whatever becomes of its sequence.
"""

from bisect import insort
from collections import deque
from itertools import count
from operator import attrgetter

from splitfire.engine.sequence import Sequence
from splitfire.engine.step import Fetch, Step
from splitfire.kv.block_pool import BlockPool
from splitfire.kv.client.pages import Block
from splitfire.kv.keys import BLOCK_TOKENS
from splitfire.kv.manager import Pager, Slot
from splitfire.kv.spec import CacheGroup

_BLIND_FETCHES = 3

_by_age = attrgetter("arrival")


class Residents:
    def __init__(self, pool: BlockPool, groups: tuple[CacheGroup, ...], max_num_seqs: int) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: list[Sequence] = []  # oldest first
        self.flights: deque[Step] = deque()  # the steps that have not ended, oldest first
        self.windowed = any(group.window for group in groups)
        self._pool = pool
        self._pager = Pager(pool, groups)
        self._max_num_seqs = max_num_seqs
        self._arrivals = count()
        self._paused: set[Sequence] = set()
        self._incoming: set[int] = set()  # pages that a fetch is writing to
        self._short = False  # a running sequence waits for pages, so none that is younger may take any
        self._refused: tuple[Sequence, int] | None = None  # not worth another look until the pool's next release

    def add(self, sequence: Sequence) -> None:
        """The caller has checked that the pool can hold its `max_kv_tokens`."""
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.tables:
            self._stop(sequence)
        elif sequence in self._paused:
            self._paused.remove(sequence)
        else:
            self.waiting.remove(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Its full blocks go to the cache, where it finds them again unless others needed the room."""
        self.remove(sequence)
        self._paused.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self._paused:
            self._paused.remove(sequence)
            insort(self.waiting, sequence, key=_by_age)

    def provide(self, step: Step) -> None:
        """Gives out pages before a step, and notes in it whom that preempted and what to fetch."""
        if self.windowed:
            for sequence in self.running:
                self._pager.trim(sequence)
        self._short = not self._grow(step)
        if self.waiting and not self._short:
            self._admit(step)

    def lend(self, sequence: Sequence, index: int) -> bool:
        """Extends its tables over a block beyond their due, if no one else is about to need the pages."""
        slots = self._pager.lacking(sequence, index + 1)
        if self._short or self._pager.cost(sequence, slots) + self._headroom() > self._pool.free:
            return False
        self._pager.extend(sequence, slots)
        return True

    def writers(self) -> dict[int, Sequence | None]:
        """Who is writing to each page that others may hold too. None is a fetch, or a stopped sequence's step."""
        writers: dict[int, Sequence | None] = dict.fromkeys(self._incoming)
        for step in self.flights:
            writers.update(dict.fromkeys(page for page in step.pinned if not self._pool.is_filled(page)))
            writers.update(step.writers)
        return writers

    def commit(self, step: Step) -> None:
        """The oldest step in flight has ended. It counts only for the sequences that are still running."""
        self.flights.popleft()
        for sequence, tokens, drafts in zip(step.sequences, step.plan.lengths, step.plan.drafts, strict=True):
            sequence.steps -= 1
            if sequence.tables:
                self._advance(sequence, tokens - drafts)
        if step.pinned:
            self._pool.unpin(step.pinned)

    def confirm(self, sequence: Sequence) -> None:
        """After a step with drafts: of the tokens that it has been given, all but the last were among them."""
        self._advance(sequence, sequence.pending - 1)
        sequence.scheduled = sequence.computed
        if sequence.room >= len(sequence.token_ids) + BLOCK_TOKENS:
            self._pager.retract(sequence)

    def fetched(self, fetch: Fetch, missing: list[int]) -> None:
        """All blocks but those at these places are in their pages. The sequence will step over any beyond a hole."""
        sequence, blocks, holes = fetch.sequence, fetch.blocks, set(missing)
        for at, block in enumerate(blocks):
            if at not in holes and block.tokens == BLOCK_TOKENS and block.index < sequence.shareable_blocks:
                self._pool.fill(block.page, block.key)
        if sequence.fetching is blocks:  # else it has lost its pages since
            sequence.fetching = None
            if not missing:
                sequence.computed = sequence.scheduled = sequence.stored_position
            else:
                # To go on from the missing block takes the windows before it, which are worth another fetch.
                # If even the first is missing, the store may have nothing, so that is tried only a few times.
                sequence.blind_fetches += not missing[0]
                index = blocks[missing[0]].index
                skipped_ahead = index * BLOCK_TOKENS > sequence.computed
                goes_on = missing[0] or (skipped_ahead and sequence.blind_fetches <= _BLIND_FETCHES)
                sequence.published_blocks = index if goes_on else 0
                sequence.stored_tokens = sequence.published_blocks * BLOCK_TOKENS
        self._incoming.difference_update(block.page for block in blocks)
        self.unpin(blocks)

    def pin(self, blocks: list[Block]) -> None:
        self._pool.pin([block.page for block in blocks])

    def unpin(self, blocks: list[Block]) -> None:
        self._pool.unpin([block.page for block in blocks])

    def _advance(self, sequence: Sequence, tokens: int) -> None:
        sequence.computed += tokens
        if sequence.computed % BLOCK_TOKENS < tokens:
            self._pager.fill(sequence, sequence.computed - tokens)

    def _grow(self, step: Step) -> bool:
        """False if a sequence is left to wait for pages that a copy or a step is about to free."""
        for sequence in self.running:  # preemption shortens the list, from the end that is still to come
            if len(sequence.token_ids) - 1 <= sequence.scheduled < sequence.room or sequence.fetching:
                continue
            cached, slots = self._seek(sequence)
            while sequence.tables and self._pager.cost(sequence, slots) > self._pool.free:
                if self._pool.draining:
                    return False
                youngest = self.running[-1]
                self._stop(youngest)
                insort(self.waiting, youngest, key=_by_age)
                step.preempted.append(youngest)
            if sequence.tables:
                self._settle(sequence, cached, slots, step)
        return True

    def _admit(self, step: Step) -> None:
        """Strictly in order, so that small sequences cannot starve a large one."""
        while self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting[0]
            if sequence.steps or self._refused == (sequence, self._pool.releases):
                return
            self._pager.open(sequence)
            cached, slots = self._seek(sequence)
            headroom = self._headroom() + self._pager.growth(sequence) if self.running else 0
            if self._pager.cost(sequence, slots) + headroom > self._pool.free:
                self._pager.close(sequence)
                self._refused = (sequence, self._pool.releases)
                return
            insort(self.running, self.waiting.pop(0), key=_by_age)
            self._settle(sequence, cached, slots, step)

    def _headroom(self) -> int:
        """A spare page for each table that may want one, or whoever took it would be preempted within a block."""
        return sum(map(self._pager.growth, self.running))

    def _seek(self, sequence: Sequence) -> tuple[int, list[Slot]]:
        """Moves its windows as far as the pool or the store goes. Returns how far the pool does, and what it lacks."""
        cached = sequence.computed if sequence.steps else self._pager.cached_position(sequence)
        self._pager.slide(sequence, max(cached, sequence.stored_position))
        return cached, self._pager.lacking(sequence)

    def _settle(self, sequence: Sequence, cached: int, slots: list[Slot], step: Step) -> None:
        """Takes the pages that `_seek` asked for, steps over what they hold, and fetches what the store adds."""
        self._pager.extend(sequence, slots)
        if cached > sequence.computed and sequence.sees(cached):
            sequence.computed = sequence.scheduled = cached
        if sequence.computed >= sequence.stored_position:
            return
        stored = sequence.blocks(sequence.computed // BLOCK_TOKENS, sequence.stored_tokens)
        blocks = [block for block in stored if not self._pool.is_filled(block.page)]
        if not blocks:
            sequence.computed = sequence.scheduled = sequence.stored_position
        elif self.writers().keys().isdisjoint(block.page for block in blocks):
            sequence.fetching = blocks
            self.pin(blocks)
            self._incoming.update(block.page for block in blocks)
            step.fetches.append(Fetch(sequence, blocks))

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        pages = self._pager.close(sequence)
        if sequence.steps:
            self._pool.pin(pages)
            next(step for step in reversed(self.flights) if sequence in step.sequences).pinned += pages
        self._pool.release(pages)
